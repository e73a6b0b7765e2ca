"""Generate text with a decoder language model."""
