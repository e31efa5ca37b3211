import json

import numpy as np
import pytest

from tests.support import models
from tests.support.server import Server, model_step, step
from tests.support.triton import MODULES, Triton

ONNX_TYPES = {"float32": "float", "float64": "double", "object": "string"}
DTYPES = ["bool", "float16", "bfloat16", *ONNX_TYPES, *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))]


@pytest.fixture(scope="session")
def both(tmp_path_factory):
    """A server that speaks HTTP and gRPC."""
    folder = tmp_path_factory.mktemp("models")
    models.fill_folder(folder)
    models.counter(folder / "counter.onnx")
    for dtype in DTYPES:
        kind = ONNX_TYPES.get(dtype, dtype)
        models.save(folder / f"flip_{dtype}.onnx", f"g ({kind}[n, m] x) => ({kind}[m, n] y) {{ y = Transpose(x) }}")
    models.scale(folder / "fours.onnx", -1)
    models.settings(folder / "fours.onnx", max_batch_size=4, max_delay_ms=60_000)
    np.save(folder / "table.npy", np.float32([[1, 2], [3, 4]]))
    steps = [model_step("net", "double", x="$x"), step("total", "sum", x="$net.y")]
    saved = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}], "steps": steps, "outputs": {"out": "$total"}}
    (folder / "total.pipeline.json").write_text(json.dumps(saved))
    with Server("--models", folder, "--grpc-port", 0) as server:
        yield server


@pytest.fixture(params=MODULES)
def kind(request):
    return request.param


@pytest.fixture
def client(both, kind):
    with Triton(both, kind) as client:
        yield client
