"""What serving adds to users' own Python: python -m benchmarks.python_models"""

import io
import runpy
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
from PIL import Image

from benchmarks.light_client import Connection, infer_message
from benchmarks.process import wait_until_idle
from benchmarks.timing import median_seconds
from examples.local_server import local_server
from examples.read_page import LINES, as_png, draw_page, fill_folder
from opserve_client import Client
from opserve_kernels._datatypes import BYTES, Array
from opserve_kernels._machine import thread_count
from opserve_kernels._ort.runtime import onnxruntime

_NOTHING = """import opserve

@opserve.model(inputs={"x": ("FP32", [-1])}, outputs={"y": ("FP32", [-1])})
def nothing(x):
    return {"y": x}
"""


class InProcess:
    """Stands in for `client`, with Pillow and ONNX Runtime themselves."""

    def __init__(self, models: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count()
        options.add_session_config_entry("session.force_spinning_stop", "1")
        names = ("detector", "recogniser")
        self._sessions = {name: onnxruntime.InferenceSession(models / f"{name}.onnx", options) for name in names}

    def decode_image(self, files: Array) -> Array:
        return np.asarray(Image.open(io.BytesIO(files[0])).convert("RGB"))[None]

    def infer(self, model: str, inputs: Mapping[str, Array]) -> dict[str, Any]:
        return {"out": self._sessions[model].run(None, inputs)[0]}


def _row(label: str, seconds: Mapping[str, float]) -> None:
    ours, theirs = seconds.values()
    print(f"| {label} | {ours * 1e3:,.2f} ms | {theirs * 1e3:,.2f} ms | {ours / theirs:.2f}x the time |", flush=True)


def _save_models_that_do_nothing(models: Path) -> None:
    (models / "python").mkdir()
    (models / "python/model.py").write_text(_NOTHING)
    graph = '<ir_version: 10, opset_import: ["": 21]> nothing (float[n] x) => (float[n] y) { y = Identity(x) }'
    onnx.save(onnx.parser.parse_model(graph), models / "onnx.onnx")


def main() -> None:
    print("| Measure | opserve | Beside | Ratio |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        models = Path(folder)
        fill_folder(models)
        _save_models_that_do_nothing(models)
        with local_server("--models", models, "--allow-code") as server, Client(server.url) as client:
            wait_until_idle(server.pid)
            inputs = {"x": np.ones(16, np.float32)}
            names = ("python", "onnx")
            runs: dict[str, Any] = {name: partial(client.infer, name, inputs) for name in names}
            _row("A Python model that does nothing, beside an ONNX one, through the SDK", median_seconds(runs, 0.5))
            connection = Connection(int(server.url.rpartition(":")[2]))
            messages = {name: infer_message(f"/v2/models/{name}/infer", inputs) for name in names}
            runs = {name: partial(connection.exchange, message) for name, message in messages.items()}
            _row("The same, from a client of prepared bytes", median_seconds(runs, 0.5))

            image = np.array([as_png(draw_page(LINES * 2))], BYTES)
            ocr = runpy.run_path(str(models / "ocr/model.py"))["ocr"]
            runs = {
                "served": partial(client.infer, "ocr", {"image": image}),
                "in process": partial(ocr, image, client=InProcess(models)),
            }
            assert [line.decode() for line in runs["served"]()["lines"]] == runs["in process"]()["lines"]
            _row("The OCR example on a page of ten lines, beside the same work in process", median_seconds(runs, 3))


if __name__ == "__main__":
    main()
