import pytest

from tests.support.gpus import open_cuda


@pytest.fixture(params=["native", "ort-cpu", "emulated", pytest.param("gpu", marks=pytest.mark.cuda)])
def backend(request, monkeypatch):
    """The name of a back end of this process. `cuda` comes twice: emulated, and on a GPU if there is one."""
    return open_cuda(request.param, monkeypatch) if request.param in ("emulated", "gpu") else request.param
