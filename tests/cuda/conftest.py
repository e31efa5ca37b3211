import sys
from functools import partial

import pytest

from opserve_kernels._backends import CUDA, ORT_CUDA
from tests.support.gpus import open_cuda, skip_without
from tests.support.server import Server
from tests.support.stand_in import StandIn
from tools.generate import ROOT


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=pytest.mark.cuda)])
def device_kind(request):
    if request.param == "gpu":
        skip_without("ort-cuda")
    return request.param


@pytest.fixture(scope="session")
def stand_in():
    return StandIn()


@pytest.fixture
def device(device_kind, stand_in, monkeypatch):
    """What `ort-cuda` runs on in this process."""
    if device_kind == "stand-in":
        monkeypatch.setattr(ORT_CUDA, "opened", stand_in)
    return ORT_CUDA.device


@pytest.fixture(scope="session")
def stand_in_server():
    return partial(Server, command=(sys.executable, "-m", "tests.support.stand_in"), cwd=ROOT)


@pytest.fixture(scope="module")
def device_server(device_kind, stand_in_server):
    return stand_in_server if device_kind == "stand-in" else Server


@pytest.fixture(scope="module", params=["emulated", pytest.param("gpu", marks=pytest.mark.cuda)])
def card_kind(request):
    if request.param == "gpu":
        skip_without("cuda")
    return request.param


@pytest.fixture
def card(card_kind, monkeypatch):
    """What `cuda` runs on in this process."""
    open_cuda(card_kind, monkeypatch)
    return CUDA.device


@pytest.fixture(scope="session")
def watched_server():
    """A server on an emulated GPU, which logs its copies and waits."""
    command = (sys.executable, "-m", "tests.support.watched_gpu")
    return partial(Server, "--backend", "cuda", command=command, cwd=ROOT)


@pytest.fixture(scope="module")
def card_server(card_kind):
    emulated = {"command": (sys.executable, "-m", "tools.emulated_cuda"), "cwd": ROOT}
    return partial(Server, "--backend", "cuda", **(emulated if card_kind == "emulated" else {}))
