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
_RETIME_WITHIN = 4  # A peer's call that is this many times slower than the fastest is timed only once.


class Result(NamedTuple):
    family: str
    size: str
    case: str
    seconds: dict[str, float]  # These are the times of opserve, and of each peer whose answer was right.

    def versus(self, *peers: str) -> float:
        """Return opserve's speed as a multiple of the fastest of these peers, or of all peers if none is named."""
        names = peers or PEERS
        fastest = min(self.seconds[name] for name in names if name in self.seconds)
        return fastest / self.seconds["opserve"]


def as_array(answer: Any) -> Any:
    """Return any contender's answer as a flat NumPy array."""
    if isinstance(answer, dict):
        answer = answer["values"]
    if isinstance(answer, torch.Tensor):
        if answer.dtype == torch.bfloat16:
            answer = answer.float()
        answer = answer.cpu().numpy()
    return np.asarray(answer).ravel()


def agrees(answer: Any, expected: Any, is_half: bool) -> bool:
    """Return whether an answer is right. Floats need only be close, and less so if the inputs had 16 bits."""
    answer = as_array(answer)
    if np.array_equal(answer, expected):
        return True
    if answer.shape != expected.shape or expected.dtype not in INEXACT:
        return False
    rtol = 1e-2 if is_half else 1e-3
    atol = 2e-2 if is_half else 1e-3
    return np.allclose(answer.astype(np.float32), expected.astype(np.float32), rtol, atol)


def _time_once(run: Callable[[], Any]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def measure(case: Case) -> dict[str, float]:
    original = case.arguments["x"].copy() if case.op.endswith("_") else None

    def first_answer(run: Callable[[], Any]) -> Any:
        if original is not None:  # An earlier call of an in-place op has changed x.
            case.arguments["x"][...] = original
        return run()

    reference = with_numpy.calls(case.op, case.arguments)[0]
    expected = as_array(first_answer(reference)).copy()
    is_half = "x" in case.arguments and case.arguments["x"].dtype in HALVES
    ours = partial(opserve_kernels.call, case.op, **case.arguments)
    if not agrees(first_answer(ours), expected, is_half):
        raise SystemExit(f"{case.op} {case.label}: opserve's answer is not NumPy's")
    best: dict[str, tuple[float, Callable[[], Any]]] = {}
    for peer, calls in PEERS.items():
        right = [run for run in calls(case.op, case.arguments) if agrees(first_answer(run), expected, is_half)]
        if right:
            timed = [(_time_once(run), run) for run in right]
            best[peer] = min(timed, key=lambda pair: pair[0])
            time.sleep(_PAUSES.get(peer, 0))
    fastest = min(seconds for seconds, _ in best.values())
    limit = max(_RETIME_WITHIN * fastest, 0.02)
    close = {peer: run for peer, (seconds, run) in best.items() if seconds < limit}
    single_times = {peer: seconds for peer, (seconds, _) in best.items()}
    medians = median_seconds({"opserve": ours, **close}, pauses=_PAUSES)
    return single_times | medians


def streaming_share() -> float:
    """Return the slowest large FP32 reduction's bandwidth, as a share of the fastest read of the same bytes."""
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
    """Compare a memory-bound op with the fastest copy of its bytes into memory that is already mapped."""
    x, target = np.ones((2, 1 << 14, 1024), np.float32)
    ours = partial(opserve_kernels.call, "multiply", x=x, y=2)
    copies = {
        "numpy": partial(np.copyto, target, x),
        "torch": partial(torch.from_numpy(target).copy_, torch.from_numpy(x)),
    }
    seconds = median_seconds({"opserve": ours, **copies}, 0.1, _PAUSES)
    copy = min(seconds[name] for name in copies)
    print(f"multiply of 64 MB by a number takes {seconds['opserve'] * 1e3:.3g} ms, and a bare copy {copy * 1e3:.3g} ms")


def _print_family_row(family: str, results: list[Result]) -> None:
    beside_fastest = [result.versus() for result in results]
    beside_numpy = [result.versus("numpy") for result in results]
    cells = [family, str(len(results))]
    for ratios in (beside_fastest, beside_numpy):
        cells.append(f"{statistics.geometric_mean(ratios):.2f}x")
        cells.append(f"{min(ratios):.2f}x")
    print(f"| {' | '.join(cells)} |")


def _print_family_table(results: list[Result]) -> None:
    print("\n| Family | Cases | Mean | Worst | Mean beside NumPy | Worst beside NumPy |")
    print("| --- " * 6 + "|")
    for family in dict.fromkeys(result.family for result in results):
        _print_family_row(family, [result for result in results if result.family == family])
    if results:
        _print_family_row("all", results)
    print()


def _print_by_size(results: list[Result]) -> None:
    for size in dict.fromkeys(result.size for result in results):
        of_size = [result for result in results if result.size == size]
        arithmetic = [result for result in of_size if result.family == "arithmetic"]
        for label, members in (("all", of_size), ("arithmetic", arithmetic)):
            if members:
                ratios = [result.versus() for result in members]
                print(f"At {size}, {label}: mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


def _print_notable_cases(results: list[Result]) -> None:
    losses = []
    bags = []
    for result in results:
        if result.versus() < 0.9:
            losses.append(f"{result.case} {result.size} {result.versus():.2f}x")
        if result.family == "bags":
            label = result.case.removeprefix("embedding_bag ")
            bags.append(f"{label} {result.size} {result.versus('torch'):.2f}x")
    print("Below 0.9x:", "; ".join(losses) if losses else "none")
    if bags:
        print("embedding_bag beside PyTorch:", "; ".join(bags))


def _print_call_overhead(results: list[Result]) -> None:
    extra = [(result.seconds["opserve"] - result.seconds["numpy"]) * 1e6 for result in results]
    within = [microseconds for microseconds in extra if microseconds <= 10]
    print(
        f"A 4 KB call takes NumPy's time {statistics.median(extra):+.1f} us at the median,"
        f" and {max(extra):+.1f} us at worst;"
        f" {len(within)} of {len(extra)} are within 10 us"
    )


def summarise(results: list[Result]) -> None:
    small = [result for result in results if result.size == "4KB"]
    large = [result for result in results if result.size != "4KB"]
    _print_family_table(large)
    _print_by_size(large)
    _print_notable_cases(large)
    if small:
        _print_call_overhead(small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--chart", type=Path, help="Draw the ratios in this SVG file.")
    options = parser.parse_args()
    torch.set_num_threads(thread_count())
    print(f"{thread_count()} threads. Times are in microseconds; a peer with a wrong answer or no kernel is left out.")
    results = []
    families = options.families or FAMILIES
    for family in families:
        for size in options.sizes:
            for case in FAMILIES[family](SIZES[size]):
                result = Result(family, size, f"{case.op} {case.label}", measure(case))
                results.append(result)
                names = [name for name in ("opserve", *PEERS) if name in result.seconds]
                times = " ".join(f"{name}={result.seconds[name] * 1e6:.0f}" for name in names)
                print(f"{result.case:<42} {size:>4} {result.versus():6.2f}x  {times}", flush=True)
    summarise(results)
    if not options.families:
        print(f"The slowest streaming FP32 reduction reaches {streaming_share():.0%} of the best")
    if "arithmetic" in families:
        beside_a_copy()
    if options.chart:
        points = [(result.family, result.size, result.versus()) for result in results if result.size != "4KB"]
        draw(options.chart, points)


if __name__ == "__main__":
    main()
