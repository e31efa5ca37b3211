"""The ONNX Runtime back ends, in which each op is a small generated ONNX graph. `kernels.py` lists them by op."""
