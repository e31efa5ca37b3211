"""One loaded ONNX model, and its signature."""
