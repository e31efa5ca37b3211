"""The `ort-cpu` back end: each op is a small generated ONNX graph. `kernels.py` lists them by op."""
