import os
import uuid

import pytest
from huggingface_hub import hf_hub_download

from examples import minilm

pytest.register_assert_rewrite("tests.support")

from tests.support import models  # noqa: E402
from tests.support.server import Server  # noqa: E402

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPSERVE_THREADS"] = "2"  # Reach the threaded paths on any machine.


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.fill_folder(folder)
    with Server("--models", folder) as running:
        yield running


@pytest.fixture(params=["native", "ort-cpu"])
def backend(request):
    return request.param


@pytest.fixture
def name():
    """A resident tensor's name that no other test uses."""
    return f"t{uuid.uuid4().hex}"


@pytest.fixture
def minilm_is_at_hand():
    try:
        hf_hub_download(minilm.REPOSITORY, "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"{minilm.REPOSITORY} cannot be downloaded: {type(error).__name__}")
