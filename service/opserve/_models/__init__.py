"""The model repository: which files are models, loading them, and running them on ONNX Runtime."""
