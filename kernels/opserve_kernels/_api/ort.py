"""What the server needs to run models. It is apart, since importing ONNX Runtime slows the start."""

from opserve_kernels._ort.runtime import CPU, Provider, attempt_on_cpu, nodes_elsewhere, onnxruntime, open_session
