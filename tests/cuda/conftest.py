import sys
from functools import partial

import pytest

from opserve_kernels import UnsupportedError, _backends
from tests.support.server import Server
from tests.support.stand_in import StandIn
from tools.generate import ROOT


@pytest.fixture(scope="module", params=["stand-in", pytest.param("gpu", marks=pytest.mark.cuda)])
def device_kind(request):
    if request.param == "gpu":
        try:
            _backends.cuda_device()
        except UnsupportedError as error:
            pytest.skip(str(error))
    return request.param


@pytest.fixture(scope="session")
def stand_in():
    return StandIn()


@pytest.fixture
def device(device_kind, stand_in, monkeypatch):
    """What `ort-cuda` runs on in this process."""
    if device_kind == "stand-in":
        monkeypatch.setattr(_backends, "_cuda", stand_in)
    return _backends.cuda_device()


@pytest.fixture(scope="session")
def stand_in_server():
    return partial(Server, command=(sys.executable, "-m", "tests.support.stand_in"), cwd=ROOT)


@pytest.fixture(scope="module")
def device_server(device_kind, stand_in_server):
    return stand_in_server if device_kind == "stand-in" else Server
