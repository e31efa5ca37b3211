"""The kernels beside the fastest of NumPy, PyTorch and ONNX Runtime: python -m benchmarks.kernels --help"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import opserve_kernels
from benchmarks.chart import draw
from benchmarks.kernel_cases import FAMILIES, SIZES, Case
from benchmarks.peers import with_numpy, with_ort, with_torch
from benchmarks.timing import median_seconds
from opserve_kernels._datatypes import HALVES, INEXACT
from opserve_kernels._machine import thread_count

PEERS: dict[str, Callable[..., list[Callable[[], Any]]]] = {
    "numpy": with_numpy.calls,
    "torch": with_torch.calls,
    "ort": with_ort.calls,
}
_PAUSES = {"opserve": 0.002, "torch": 0.02, "ort": 0.15}  # Their threads spin for a while after a call.
_HOPELESS = 4  # A peer's call that is this many times slower than the fastest is timed only once.


class Result(NamedTuple):
    family: str
    size: str
    case: str
    seconds: dict[str, float]  # of opserve, and of each peer whose answer was right

    def versus(self, *peers: str) -> float:
        return min(self.seconds[peer] for peer in peers or PEERS if peer in self.seconds) / self.seconds["opserve"]


def as_array(answer: Any) -> Any:
    answer = answer["values"] if isinstance(answer, dict) else answer
    if isinstance(answer, torch.Tensor):
        answer = (answer.float() if answer.dtype == torch.bfloat16 else answer).cpu().numpy()
    return np.asarray(answer).ravel()


def agrees(answer: Any, expected: Any, rough: bool) -> bool:
    answer = as_array(answer)
    if answer.shape != expected.shape or expected.dtype not in INEXACT:
        return np.array_equal(answer, expected)
    return np.array_equal(answer, expected) or np.allclose(
        answer.astype(np.float32), expected.astype(np.float32), *((1e-2, 2e-2) if rough else (1e-3, 1e-3))
    )


def _once(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def measure(case: Case) -> dict[str, float]:
    original = case.arguments["x"].copy() if case.op.endswith("_") else None

    def first_answer(run: Callable[[], Any]) -> Any:
        if original is not None:
            case.arguments["x"][...] = original
        return run()

    expected = as_array(first_answer(with_numpy.calls(case.op, case.arguments)[0])).copy()
    rough = "x" in case.arguments and case.arguments["x"].dtype in HALVES
    ours = partial(opserve_kernels.call, case.op, **case.arguments)
    if not agrees(first_answer(ours), expected, rough):
        raise SystemExit(f"{case.op} {case.label}: opserve's answer is not NumPy's")
    best: dict[str, tuple[float, Callable[[], Any]]] = {}
    for peer, calls in PEERS.items():
        right = [run for run in calls(case.op, case.arguments) if agrees(first_answer(run), expected, rough)]
        if right:
            best[peer] = min(((_once(run), run) for run in right), key=lambda timed: timed[0])
            time.sleep(_PAUSES.get(peer, 0))
    fastest = min(seconds for seconds, _ in best.values())
    close = {peer: run for peer, (seconds, run) in best.items() if seconds < max(_HOPELESS * fastest, 0.02)}
    return {peer: seconds for peer, (seconds, _) in best.items()} | median_seconds(
        {"opserve": ours, **close}, pauses=_PAUSES
    )


def streaming_share() -> float:
    """The slowest streaming FP32 reduction's bandwidth, over the best at which anything here reads the same bytes."""
    x = np.ones((1 << 16, 1024), np.float32)
    shared = torch.from_numpy(x)
    reads = {"torch": shared.sum, "torch bits": shared.view(torch.int32).amax, "blas": partial(np.dot, x, x[0])}
    ours = {
        f"{op} {dims}": partial(opserve_kernels.call, op, x=x, dims=dims)
        for op in ("sum", "max")
        for dims in (0, 1, None)
    }
    seconds = median_seconds({**ours, **reads}, 0.1, dict.fromkeys(reads, 0.15))
    print("\nReading 256 MB, in GB/s:", {name: round(x.nbytes / 1e9 / taken, 1) for name, taken in seconds.items()})
    return min(seconds.values()) / max(seconds[name] for name in ours)


def beside_a_copy() -> None:
    """Time one pass that memory bounds, beside the fastest copy of its bytes into memory that is already mapped."""
    x, target = np.ones((2, 1 << 14, 1024), np.float32)
    ours = partial(opserve_kernels.call, "multiply", x=x, y=2)
    copies = {
        "numpy": partial(np.copyto, target, x),
        "torch": partial(torch.from_numpy(target).copy_, torch.from_numpy(x)),
    }
    seconds = median_seconds({"opserve": ours, **copies}, 0.1, _PAUSES)
    copy = min(seconds[name] for name in copies)
    print(f"multiply of 64 MB by a number takes {seconds['opserve'] * 1e3:.3g} ms, and a bare copy {copy * 1e3:.3g} ms")


def summarise(results: list[Result]) -> None:
    large = [result for result in results if result.size != "4KB"]
    print("\n| Family | Cases | Mean | Worst | Mean beside NumPy | Worst beside NumPy |\n" + "| --- " * 6 + "|")
    for family in [*dict.fromkeys(result.family for result in large), "all"] if large else []:
        members = [result for result in large if family in (result.family, "all")]
        columns = [[result.versus(*peers) for result in members] for peers in ((), ("numpy",))]
        figures = " | ".join(f"{statistics.geometric_mean(ratios):.2f}x | {min(ratios):.2f}x" for ratios in columns)
        print(f"| {family} | {len(members)} | {figures} |")
    print()
    for size in dict.fromkeys(result.size for result in large):
        for family in dict.fromkeys(["all", *(result.family for result in large if result.family == "glue")]):
            ratios = [result.versus() for result in large if result.size == size and family in (result.family, "all")]
            print(f"At {size}, {family}: mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    print("Below 0.9x:", "; ".join(f"{r.case} {r.size} {r.versus():.2f}x" for r in large if r.versus() < 0.9) or "none")
    if bags := [f"{r.case[14:]} {r.size} {r.versus('torch'):.2f}x" for r in large if r.family == "bags"]:
        print("embedding_bag beside PyTorch:", "; ".join(bags))
    if extra := sorted((r.seconds["opserve"] - r.seconds["numpy"]) * 1e6 for r in results if r.size == "4KB"):
        within = sum(microseconds <= 10 for microseconds in extra)
        print(
            f"A 4 KB call takes NumPy's time {statistics.median(extra):+.1f} us at the median,"
            f" and {extra[-1]:+.1f} us at worst;"
            f" {within} of {len(extra)} are within 10 us"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--chart", type=Path, help="Draw the ratios in this SVG file.")
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    print(f"{thread_count()} threads. Times are in microseconds; a peer with a wrong answer or no kernel is left out.")
    results = []
    for family in options.families or FAMILIES:
        for size in options.sizes:
            for case in FAMILIES[family](SIZES[size]):
                results.append(result := Result(family, size, f"{case.op} {case.label}", measure(case)))
                times = " ".join(
                    f"{name}={result.seconds[name] * 1e6:.0f}" for name in ("opserve", *PEERS) if name in result.seconds
                )
                print(f"{result.case:<42} {size:>4} {result.versus():6.2f}x  {times}", flush=True)
    summarise(results)
    if not options.families:
        print(f"The slowest streaming FP32 reduction reaches {streaming_share():.0%} of the best")
    if "glue" in (options.families or FAMILIES):
        beside_a_copy()
    if options.chart:
        draw(options.chart, [(r.family, r.size, r.versus()) for r in results if r.size != "4KB"])


if __name__ == "__main__":
    main()
