"""Nothing pretends: without a GPU, whatever names one of its back ends is refused."""

import os
import sys
import tomllib

import numpy as np
import pytest

from opserve_kernels import UnsupportedError
from opserve_kernels._cuda import opening
from opserve_kernels._ort import cuda
from opserve_kernels._ort.graph import Graph, Value
from opserve_kernels._ort.runtime import Provider, onnxruntime, open_session
from tests.support import models
from tests.support.server import Server, run_cli, step
from tools.install_cuda import ROOT, pip_commands

NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1"}


@pytest.mark.parametrize("backend", ["cuda", "ort-cuda"])
@pytest.mark.parametrize("command", [["serve", "--port", 0], ["check"], ["check", "unique", "is_empty"]])
def test_the_commands_exit_with_a_plain_message(command, backend):
    done = run_cli(*command, "--backend", backend, env=os.environ | NO_GPU)
    assert (done.returncode, done.stdout) == (1, "")
    [message] = done.stderr.splitlines()
    assert "cannot use CUDA" in message
    assert "install" in message or "nvidia-smi" in message


@pytest.mark.parametrize("backend", ["Cuda", "ORT-CUDA"])
def test_requests_are_refused(tmp_path, backend):
    models.scale(tmp_path / "double.onnx", 2)
    x, named = np.ones(3, np.float32), {"backend": backend}
    with Server("--models", tmp_path, env=NO_GPU) as server:
        version = server.put("t", x).version
        for reply in (
            server.op("sum", x=x, **named),
            server.op("sum", x=x[:0], **named),
            server.op("equal_", x="@t", y=1, **named),
            server.infer("double", x=x, **named),
            server.pipeline([step("s", "sum", x="$x")], {"out": "$s"}, named, x=x),
            server.pipeline([step("s", "sum", x="$x", **named)], {"out": "$s"}, x=x),
        ):
            assert reply.is_error(400, "unsupported", "CUDA")
        assert server.get("/v2/tensors/t/metadata").json["version"] == version


@pytest.mark.parametrize(
    ("installed", "providers", "words"),
    [
        ({"onnxruntime"}, [], "CPU only.*install_cuda.py"),
        ({"onnxruntime", "onnxruntime-gpu"}, ["CUDAExecutionProvider"], "both installed"),
    ],
)
def test_a_wrong_install_is_named(installed, providers, words, monkeypatch):
    monkeypatch.setattr(cuda, "_is_installed", installed.__contains__)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    with pytest.raises(UnsupportedError, match=words):
        cuda.open_device()


def test_a_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(UnsupportedError, match=r"CuPy is not installed.*install_cuda\.py"):
        opening.open_device()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_missing_is_an_error_and_not_a_warning():
    model = Graph().serialise({"x": np.dtype("f4")}, Value("x", np.dtype("f4")))
    with pytest.raises(RuntimeError, match="could not start"):
        open_session(model, 1, Provider("OpenVINOExecutionProvider", "cpu"))


def test_the_install_has_cupy_and_ends_without_the_cpu_wheel():
    project, removal, gpu_wheel = pip_commands(["dev"])
    assert project[-1].endswith("[cuda,dev]")
    assert removal[0] == "uninstall"
    assert "onnxruntime" in removal
    assert gpu_wheel[-1] == "onnxruntime-gpu[cuda,cudnn]"
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert any(each.startswith("cupy") for each in extras["cuda"])
