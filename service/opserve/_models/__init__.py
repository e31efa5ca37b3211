"""ONNX models and tokenizers: opening them, their settings and signatures, and queueing and batching their runs."""
