"""The `cuda` back end beside PyTorch on the same GPU: make bench-cuda

With --emulated, it runs at a tiny size with no GPU. That shows that the benchmark works, and its figures mean nothing.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.embeddings import MAKERS_REPOSITORY, export_minilm, in_batches
from benchmarks.kernel_cases import FAMILIES, Case
from benchmarks.kernels import agrees, as_array
from benchmarks.peers import with_numpy, with_torch
from benchmarks.sentences import real_sentences
from benchmarks.timing import median_seconds
from examples.class_map import save_model
from examples.local_server import local_server
from opserve_client import Client
from opserve_kernels._backends import backend_named
from opserve_kernels._catalogue import find_op
from opserve_kernels._cuda.device import CudaDevice
from opserve_kernels._datatypes import FP16, HALVES, UINT8, Array
from opserve_kernels._engine import bind, check_values, run
from opserve_kernels._placement import on_host
from tools.emulated_cuda.driver import install

_WIDTH = 384
_K = 10
# Each op of these families reads its inputs once, from front to back, and writes its result once.
_ONE_PASS = ("sums", "extremes", "truths", "searches", "comparisons", "logic", "closeness", "arithmetic")


class Setting(NamedTuple):
    torch_device: str
    server_module: str
    case_bytes: int
    searched_rows: int
    written_bytes: tuple[int, int]
    image_side: int
    sentences: int


ON_A_GPU = Setting("cuda", "opserve", 256 << 20, 2_000_000, (30 * 10**6, 3 * 10**9), 512, 1024)
EMULATED = Setting("cpu", "tools.emulated_cuda", 16 << 10, 2000, (30 * 10**3, 3 * 10**6), 16, 8)


def _gpu() -> CudaDevice:
    device = backend_named("cuda").device
    assert isinstance(device, CudaDevice)
    return device


def _ours(op: str, arguments: Mapping[str, Any]) -> Callable[[], dict[str, Array]]:
    """Return a call as a server makes it on resident tensors, with its checks. Its results stay on the GPU."""
    backend = backend_named("cuda")
    gpu = _gpu()
    variant = find_op(op)
    resident = {name: gpu.upload(each) if isinstance(each, np.ndarray) else each for name, each in arguments.items()}

    def call() -> dict[str, Array]:
        bound = check_values(bind(variant, resident), gpu.total_bytes)
        outputs = run(bound, backend, keep_on_device=True)
        bound.settle()
        gpu.wait()
        return outputs

    return call


def _call_and_wait(call: Callable[[], Any]) -> Any:
    result = call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return result


def bandwidth(nbytes: int) -> float:
    """Return the bytes that the driver's own copy reads and writes in a second."""
    gpu = _gpu()
    source = gpu.filled(UINT8, (nbytes,), 0)
    target = gpu.filled(UINT8, (nbytes,), 0)

    def copy() -> None:
        gpu.copy(target, source)
        gpu.wait()

    return 2 * nbytes / median_seconds({"copy": copy})["copy"]


class Result(NamedTuple):
    ours: float
    theirs: float
    moved_bytes: int


def measure(case: Case, setting: Setting) -> Result:
    ours = _ours(case.op, case.arguments)
    tensors = [each for each in case.arguments.values() if isinstance(each, np.ndarray)]
    expected = as_array(with_numpy.calls(case.op, case.arguments)[0]())
    is_half = any(tensor.dtype in HALVES for tensor in tensors)
    outputs = list(ours().values())
    if not agrees(on_host(outputs[0]), expected, is_half):
        raise SystemExit(f"{case.op} {case.label}: opserve's answer is not NumPy's")
    calls = with_torch.calls(case.op, case.arguments, setting.torch_device)
    peers = {}
    for number, call in enumerate(calls):
        if agrees(call(), expected, is_half):
            peers[str(number)] = partial(_call_and_wait, call)
    seconds = median_seconds({"opserve": ours, **peers})
    theirs = min((seconds[name] for name in peers), default=np.nan)
    moved_bytes = sum(tensor.nbytes for tensor in (*tensors, *outputs))
    return Result(seconds["opserve"], theirs, moved_bytes)


def kernels(setting: Setting) -> None:
    peak = bandwidth(setting.case_bytes)
    print(f"A copy moves {peak / 1e9:.0f} GB/s. Times are in microseconds.")
    ratios = []
    shares = []
    for family, cases_of in FAMILIES.items():
        for case in cases_of(setting.case_bytes):
            name = f"{case.op} {case.label}"
            if case.op.endswith("_"):
                print(f"{name:<44} left out: a write of rows is made on the host")
                continue
            ours, theirs, moved_bytes = measure(case, setting)
            line = f"{name:<44} {theirs / ours:5.2f}x  opserve={ours * 1e6:.0f} torch={theirs * 1e6:.0f}"
            if not np.isnan(theirs):
                ratios.append(theirs / ours)
            if family in _ONE_PASS:
                shares.append(moved_bytes / ours / peak)
                line += f"  {shares[-1]:.0%} of the bandwidth"
            print(line, flush=True)
    mean = statistics.geometric_mean(ratios)
    slow = [ratio for ratio in ratios if ratio < 0.8]
    near_peak = [share for share in shares if share >= 0.8]
    print(f"Geometric mean of {len(ratios)} cases: {mean:.2f}x PyTorch; the target is 1.3x")
    print(f"Slowest case: {min(ratios):.2f}x, and {len(slow)} are under the target of 0.8x")
    print(f"One-pass cases that reach 80% of the bandwidth: {len(near_peak)} of {len(shares)}")


def searches(setting: Setting) -> None:
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((setting.searched_rows, _WIDTH), np.float32).astype(FP16)
    their_rows = torch.from_numpy(rows).to(setting.torch_device)

    def their_search(queries: Any) -> Any:
        return (queries @ their_rows.T).topk(_K)

    for count, target in ((1, 1.3), (32, 1.0)):
        queries = rng.standard_normal((count, _WIDTH), np.float32).astype(FP16)
        their_queries = torch.from_numpy(queries).to(setting.torch_device)
        ours = _ours("nearest", {"x": rows, "queries": queries, "k": _K})
        theirs = partial(_call_and_wait, partial(their_search, their_queries))
        # PyTorch rounds its scores to FP16, so it may order near ties differently.
        our_scores = on_host(ours()["scores"])
        their_scores = theirs().values.float().cpu().numpy()
        np.testing.assert_allclose(our_scores, their_scores, rtol=4e-3)
        seconds = median_seconds({"opserve": ours, "torch": theirs})
        ratio = seconds["torch"] / seconds["opserve"]
        print(f"Best {_K} of {len(rows)} x {_WIDTH} for {count}: {ratio:.2f}x PyTorch; the target is {target}x")


def _write_then_read(client: Client, name: str, nbytes: int) -> Callable[[], None]:
    rng = np.random.default_rng(0)
    rows = nbytes // (4 * _WIDTH)
    table = client.full([rows, _WIDTH], 0, datatype="FP32", out=f"@{name}")

    def call() -> None:
        row = rng.integers(rows, size=1)
        values = rng.random((1, _WIDTH), np.float32)
        client.scatter_nd_update_(table, row[None], values)
        if not np.array_equal(client.gather(table, row, backend="cuda"), values):
            raise SystemExit("a read did not see the write before it")

    call()  # The first read copies the whole tensor to the GPU.
    return call


def through_a_server(setting: Setting) -> None:
    image = np.random.default_rng(0).random((4, 3, setting.image_side, setting.image_side), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "segmenter.onnx"))
        flags = "--backend", "cuda", "--models", folder
        with local_server(*flags, module=setting.server_module) as server, Client(server.url) as client:
            small, large = setting.written_bytes
            runs: dict[str, Callable[[], Any]] = {
                "small": _write_then_read(client, "small", small),
                "large": _write_then_read(client, "large", large),
                "pipeline": lambda: client.lazy_infer("segmenter", {"image": image})["logits"].argmax(axis=1).numpy(),
                "fetching": lambda: client.infer("segmenter", {"image": image})["logits"],
            }
            np.testing.assert_array_equal(runs["pipeline"](), runs["fetching"]().argmax(axis=1))
            seconds = median_seconds(runs, 1)
    ratio = seconds["large"] / seconds["small"]
    print(f"A one-row write and a read take {ratio:.2f}x as long at {large} bytes as at {small}; the target is 1x")
    print(f"A model and argmax in one pipeline: {seconds['fetching'] / seconds['pipeline']:.2f}x fetching its output")


def embeddings(setting: Setting) -> None:
    """Time MiniLM in FP16, from text to vectors. Only opserve pays for a request."""
    texts = real_sentences(setting.sentences)
    library = SentenceTransformer(MAKERS_REPOSITORY, device=setting.torch_device).half()
    with tempfile.TemporaryDirectory() as folder:
        export_minilm(Path(folder), "--precision", "fp16")
        flags = "--backend", "cuda", "--models", folder
        with local_server(*flags, module=setting.server_module) as server, Client(server.url) as client:
            np.testing.assert_allclose(client.embed("minilm", texts), library.encode(texts), atol=5e-3)
            placement = client.model_metadata("minilm.model")["parameters"]
            print(f"{placement['cpu_nodes']} of MiniLM's {placement['nodes']} nodes run on the CPU")
            for size in (32, 1024):
                batches = in_batches(texts, size)
                runs = {"opserve": partial(_embed_all, partial(client.embed, "minilm"), batches)}
                for batch_size in {
                    32,
                    min(size, 256),
                }:  # The library's default is 32, and a GPU may do better with more.
                    runs[str(batch_size)] = partial(_embed_all, partial(library.encode, batch_size=batch_size), batches)
                seconds = median_seconds(runs, 1)
                ours = seconds.pop("opserve")
                ratio = min(seconds.values()) / ours
                print(f"MiniLM in FP16, {size} texts a call: {ratio:.2f}x sentence-transformers; the target is 2x")


def _embed_all(embed: Callable[[list[str]], Any], batches: list[list[str]]) -> None:
    for batch in batches:
        embed(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true")
    if parser.parse_args().emulated:
        install()
        print("An emulated GPU: these figures mean nothing.")
        setting = EMULATED
    else:
        print(torch.cuda.get_device_name())
        setting = ON_A_GPU
    kernels(setting)
    searches(setting)
    through_a_server(setting)
    embeddings(setting)


if __name__ == "__main__":
    main()
