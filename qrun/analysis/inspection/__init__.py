"""`qrun inspect`: the interface, quantization scheme and overflow hazards of a model."""
