"""What the server needs to run models. It is a separate module, since importing ONNX Runtime slows the start."""

from opserve_kernels._ort.arena import cpu_with_shared_arena, shrink_arena
from opserve_kernels._ort.device import model_provider
from opserve_kernels._ort.runtime import Provider, attempt_on_cpu, nodes_elsewhere, onnxruntime, open_session
