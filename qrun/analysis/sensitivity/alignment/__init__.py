"""Match a quantized model with its float model."""
