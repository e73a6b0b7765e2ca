"""The kernel registry, and the NumPy definition of each ONNX operator."""
