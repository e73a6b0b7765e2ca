"""Reading, checking and writing ONNX model files."""
