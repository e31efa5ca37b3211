"""The device's memory and its failures."""

import numpy as np
import pytest

from benchmarks.process import wait_until_idle
from opserve_kernels import InvalidArgumentError, OpError, TooLargeError, UnsupportedError, call
from opserve_kernels._backends import ORT_CUDA
from opserve_kernels._ort import cuda
from opserve_kernels._ort import device as device_module
from opserve_kernels._ort.cuda_graph import CudaGraph
from opserve_kernels._ort.graph import Value
from opserve_kernels._ort.runtime import CPU, onnxruntime, open_session
from opserve_kernels._placement import DeviceTensor, on_host
from tests.support import models
from tests.support.server import model_step, step
from tests.support.stand_in import FATAL_BYTES, StandIn

FP32 = np.dtype(np.float32)
ONES = np.ones(4, FP32)
PASSES_THROUGH = "through (float[n] x) => (float[n] x, float[n] y) { y = Neg(x) }"


@pytest.fixture
def fresh(monkeypatch):
    """A stand-in that a test may break."""
    monkeypatch.setattr(ORT_CUDA, "opened", device := StandIn())
    return device


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    models.save((folder := tmp_path_factory.mktemp("models")) / "through.onnx", PASSES_THROUGH)
    return folder


@pytest.fixture(params=["upload", "download", "session", "op", "model"])
def work(request, fresh, folder):
    """One kind of work that gives `ONES`, and the attribute that it calls on the way."""
    session, tensor = open_session(str(folder / "through.onnx"), 1), fresh.upload(ONES)

    def download():
        fresh.download(tensor, out := np.zeros_like(ONES))
        return out

    def op():
        return call("reshape", x=ONES, shape=[4], backend="ort-cuda")

    return {
        "upload": (lambda: on_host(fresh.upload(ONES)), fresh._copier, "allocate"),
        "download": (download, fresh._copier, "download"),
        "session": (op, device_module, "open_session"),
        "op": (op, fresh, "_run"),
        "model": (lambda: on_host(fresh.run_model(session, {"x": ONES}, {"x": FP32})["x"]), fresh, "_run"),
    }[request.param]


def raising(message):
    def fail(*arguments, **options):
        raise RuntimeError(message)

    return fail


@pytest.mark.parametrize("size", [4, 1 << 20])
def test_an_output_that_is_an_input_outlives_it(device_server, folder, size):
    steps = [
        step("first", "reshape", x="$ones", shape=[-1]),
        model_step("net", "through", x="$first"),
        *(step(name, "reshape", x="$sevens", shape=[-1]) for name in "abc"),
    ]
    outputs = {"out": "$net.x"} | {name: f"${name}" for name in "abc"}
    with device_server("--backend", "ort-cuda", "--models", folder) as server:
        reply = server.pipeline(steps, outputs, ones=np.ones(size, FP32), sevens=np.full(size, 7, FP32))
    assert np.unique(reply.out).tolist() == [1]


def test_an_output_does_not_share_the_memory_of_a_host_input(device, folder):
    session, x = open_session(str(folder / "through.onnx"), 1, device.provider), ONES.copy()
    output = device.run_model(session, {"x": x}, {"x": FP32})["x"]
    x[:] = 7
    assert on_host(output).tolist() == [1] * 4


@pytest.mark.parametrize(
    "message",
    ["Failed to allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"],
)
def test_work_that_fits_once_the_arena_shrinks(fresh, work, message, monkeypatch):
    do, owner, name = work
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, raising(message))
    with pytest.raises(TooLargeError, match=message):
        do()
    monkeypatch.setattr(fresh._copier, "shrink_arena", lambda: setattr(owner, name, real))
    assert do().tolist() == [1] * 4


@pytest.mark.parametrize("message", ["CUDA failure 716", "CUBLAS_STATUS_EXECUTION_FAILED", "Failed to allocate memory"])
def test_an_error_after_which_the_device_does_not_work_is_fatal(fresh, work, message, monkeypatch, caplog):
    do, owner, name = work
    monkeypatch.setattr(owner, name, raising(message))
    monkeypatch.setattr(fresh._copier, "probe", raising("CUDA failure 716: misaligned address"))
    for _ in range(2):
        with pytest.raises(OpError, match="misaligned address") as caught:
            do()
        assert caught.value.code == "overloaded"
    assert caplog.messages == [fresh.failure]


def test_an_error_that_only_sounds_fatal_is_not(fresh, work, monkeypatch):
    do, owner, name = work
    monkeypatch.setattr(owner, name, raising("no node is named 'CUDA failure 700'"))
    with pytest.raises((UnsupportedError, InvalidArgumentError)):
        do()
    assert fresh.failure is None


def test_a_server_whose_device_has_failed_is_not_live(stand_in_server, folder):
    def health():
        return [server.get(f"/v2/health/{kind}").status for kind in ("live", "ready")]

    with stand_in_server("--backend", "ort-cuda", "--models", folder) as server:
        wait_until_idle(server.process.pid)  # The warm-up would fail too.
        assert (server.put("t", ONES).status, health()) == (200, [200, 200])
        for reply in (
            server.op("full", shape=[FATAL_BYTES], value=1, datatype="UINT8"),
            server.op("sum", x=ONES),
            server.op("add", x="@t", y=1, out="@t"),
            server.infer("through", x="@t"),
            server.pipeline([step("s", "sum", x="$x")], {"out": "$s"}, x=ONES),
        ):
            assert reply.is_error(503, "overloaded", "illegal memory access")
        assert health() == [503, 503]
        assert server.op("sum", x="@t", backend="native").out == 4


def test_large_inputs_are_copied_before_they_are_bound(fresh, folder, monkeypatch):
    """Binding would copy them with the GIL held."""
    bound, bind_input = [], device_module.bind_input
    monkeypatch.setattr(device_module, "bind_input", lambda *each: (bound.append(type(each[2])), bind_input(*each)))
    session, x = open_session(str(folder / "through.onnx"), 1), np.arange(1 << 20, dtype=FP32)
    np.testing.assert_array_equal(on_host(fresh.run_model(session, {"x": x}, {"y": FP32})["y"]), -x)
    monkeypatch.setattr(device_module, "input_memories", lambda session: {"x": "elsewhere"})
    np.testing.assert_array_equal(on_host(fresh.run_model(session, {"x": fresh.upload(x)}, {"y": FP32})["y"]), -x)
    assert bound == [DeviceTensor, np.ndarray]


def test_only_graphs_that_reduce_get_cudnn():
    graph = CudaGraph()
    negated = graph("Neg", Value("x", FP32))
    assert graph.provider_options() == {"use_ep_level_unified_stream": "1", "enable_cudnn": "0"}
    graph("ReduceMax", negated)
    assert graph.provider_options() == {"use_ep_level_unified_stream": "1", "enable_cudnn": "1"}


def test_a_device_without_cudnn_does_not_open(monkeypatch):
    monkeypatch.setattr(cuda, "_PROVIDER", CPU)
    monkeypatch.setattr(cuda, "gpu_bytes", lambda: 1 << 30)
    monkeypatch.setattr(cuda, "gpu_problem", lambda: None)
    monkeypatch.setattr(cuda, "_share_one_arena", lambda: None)
    monkeypatch.setattr(onnxruntime, "set_default_logger_severity", lambda level: None)
    assert cuda.open_device().failure is None
    monkeypatch.setattr(device_module.OrtDevice, "_run", raising("a library is missing"))
    with pytest.raises(UnsupportedError, match="needs cuDNN"):
        cuda.open_device()
