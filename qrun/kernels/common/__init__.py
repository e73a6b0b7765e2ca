"""Validation, attribute handling and quantization helpers that operator families share."""
