"""`ort-cuda` beside PyTorch on the same card, and a pipeline beside fetching a model's output: make bench-cuda"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.kernel_cases import FAMILIES, SIZES, Case
from benchmarks.kernels import agrees, as_array
from benchmarks.peers import with_numpy, with_torch
from benchmarks.timing import median_seconds
from examples.class_map import save_model
from examples.local_server import local_server
from opserve_client import Client
from opserve_kernels import UnsupportedError
from opserve_kernels._backends import ORT_CUDA, cuda_device
from opserve_kernels._catalogue import find_op
from opserve_kernels._datatypes import HALVES
from opserve_kernels._engine import bind, check_values, run
from opserve_kernels._placement import on_host


def _finished(run: Callable[[], Any]) -> Any:
    result = run()
    torch.cuda.synchronize()
    return result


def beside_pytorch(case: Case) -> str:
    """Inputs and results lie on the card for both. opserve's time includes its checks, as for resident tensors."""
    variant, device = find_op(case.op), cuda_device()
    copies = {name: device.upload(each) for name, each in case.arguments.items() if isinstance(each, np.ndarray)}

    def ours() -> Any:
        bound = check_values(bind(variant, case.arguments), device.total_bytes)
        return run(bound.with_tensors(bound.tensors | copies), "ort-cuda", keep_on_device=True)["out"]

    expected, rough = as_array(with_numpy.calls(case.op, case.arguments)[0]()), case.arguments["x"].dtype in HALVES
    try:
        if not agrees(on_host(ours()), expected, rough):
            raise SystemExit(f"{case.op} {case.label}: opserve's answer is not NumPy's")
    except UnsupportedError:
        return "unsupported"
    calls = with_torch.calls(case.op, case.arguments, "cuda")
    peers = {str(n): partial(_finished, run) for n, run in enumerate(calls) if agrees(run(), expected, rough)}
    seconds = median_seconds({"opserve": ours, **peers})
    theirs = min((seconds[name] for name in peers), default=np.nan)
    return f"{theirs / seconds['opserve']:.2f}x  opserve={seconds['opserve'] * 1e6:.0f} torch={theirs * 1e6:.0f}"


def pipeline_beside_fetching() -> float:
    image = np.random.default_rng(0).random((4, 3, 512, 512), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "segmenter.onnx"))
        with local_server("--backend", ORT_CUDA, "--models", folder) as server, Client(server.url) as client:
            runs: dict[str, Callable[[], Any]] = {
                "pipeline": lambda: client.lazy_infer("segmenter", {"image": image})["logits"].argmax(axis=1).numpy(),
                "fetching": lambda: client.infer("segmenter", {"image": image})["logits"],
            }
            np.testing.assert_array_equal(runs["pipeline"](), runs["fetching"]().argmax(axis=1))
            seconds = median_seconds(runs, 1)
    return seconds["fetching"] / seconds["pipeline"]


def main() -> None:
    print(f"{torch.cuda.get_device_name()}, 64 MB. Times are in microseconds; the target is 0.8x.")
    for family in ("sums", "extremes", "searches", "gathers"):
        for case in FAMILIES[family](SIZES["64MB"]):
            print(f"{case.op + ' ' + case.label:<36} {beside_pytorch(case)}", flush=True)
    print(f"A model and argmax in one pipeline is {pipeline_beside_fetching():.2f}x as fast as fetching its output")


if __name__ == "__main__":
    main()
