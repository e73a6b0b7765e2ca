"""Bring a quantized model to QDQ form and list its quantizers."""
