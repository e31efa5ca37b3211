"""Users' code over gRPC, with several workers and in a mounted app, and the OCR example."""

from contextlib import closing

import numpy as np
import pytest
import tritonclient.grpc as triton
from fastapi import FastAPI
from fastapi.testclient import TestClient
from rapidocr_onnxruntime import RapidOCR

import opserve
from examples import read_page
from opserve_client import Client
from tests.support import models
from tests.support.python_models import write_model
from tests.support.server import InProcess, Server, json_tensor
from tools.generate import ROOT

OPS = ROOT / "examples/moving_average.py"


@pytest.fixture
def folder(tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    body = """
        client.put("last", client.call("moving_average", x=x))
        return client.infer("double", {"x": client.tensor("last")})
    """
    write_model(tmp_path / "m", body, "x, client")
    return tmp_path


def test_with_workers_and_over_grpc(folder):
    with Server("--models", folder, "--allow-code", "--ops", OPS, "--workers=2", "--grpc-port=0") as server:
        for value in range(6):  # Each has a new connection, and those go to the workers in turn.
            with Client(server.url) as client:
                assert client.predict("m", [value, value + 2]) == [2 * value, 2 * value + 2]
                assert client.call("moving_average", x=client.tensor("last"), alpha=1).tolist() == [value, value + 1]
        x = triton.InferInput("x", [2], "FP32").set_data_from_numpy(np.float32([2, 4]))
        with closing(triton.InferenceServerClient(server.grpc_address)) as stock:
            assert stock.infer("m", [x]).as_numpy("y").tolist() == [4, 6]
            assert stock.infer("ops.moving_average", [x], parameters={"alpha": "0.25"}).as_numpy("out").tolist() == [
                2,
                2.5,
            ]
            assert stock.get_model_metadata("m").platform == "opserve_python"


def test_in_a_mounted_app(folder):
    ml = opserve.create_app(models=folder, allow_code=True, ops=[OPS], ephemeral=True, no_auth=True)
    app = FastAPI(lifespan=ml.router.lifespan_context)
    app.mount("/ml", ml)
    with TestClient(app) as client:
        assert client.post("/ml/v1/models/m:predict", json={"instances": [2, 4]}).json() == {"predictions": [4, 6]}
        reply = client.post("/ml/v2/ops/moving_average", json={"inputs": [json_tensor("x", [0, 2])]})
        assert reply.json()["outputs"][0]["data"] == [0, 1]


@pytest.mark.thorough
def test_the_ocr_example_reads_what_its_models_own_package_does(tmp_path):
    read_page.fill_folder(tmp_path)
    other_lines = ["Meeting notes, 3 March", "Budget: 1,250 (approved)", "Next steps: order two desks"]
    pages = [
        read_page.draw_page(read_page.LINES),
        read_page.draw_page(other_lines, (640, 300), 26).rotate(2, resample=3, fillcolor="white"),
        read_page.draw_page([], (300, 200)),
    ]
    files = [read_page.as_png(page) for page in pages]
    package = RapidOCR()
    expected = [[text for _, text, _ in package(file)[0] or []] for file in files]
    assert [len(lines) for lines in expected] == [5, 3, 0]
    with InProcess(models=tmp_path, allow_code=True) as server:
        assert server.client.predict("ocr", files) == expected
