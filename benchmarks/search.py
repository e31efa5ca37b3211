"""Exact search beside FAISS and PyTorch, and what keyed tables cost: python -m benchmarks.search --help"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import faiss
import numpy as np
import torch

import opserve_kernels
from benchmarks import keyed_tables
from benchmarks.timing import median_seconds
from opserve_kernels._datatypes import Array
from opserve_kernels._machine import thread_count

ROWS = 500_000
WIDTHS = (128, 384, 768)
K = 10
QUERY_COUNTS = (1, 8, 32, 256)
BAG_WIDTHS = (16, 24, 32, 48, 64, 72, 80, 96, 100, 128, 160, 200, 256, 300, 384, 500, 512)
_PAUSES = {"opserve": 0.002, "faiss": 0.1, "torch": 0.02}  # Their threads spin for a while after a call.
_RETIME_WITHIN = 3  # A peer's searcher that is this many times slower than the fastest is timed only once.
_BLOCK_ROWS = 1 << 14
Searcher = Callable[[Array], Any]


def _random(rng: np.random.Generator, shape: tuple[int, int], dtype: str) -> Array:
    values = rng.standard_normal(shape, np.float32)
    if dtype == "int8":
        values = (values * 24).clip(-127, 127)
    return values.astype(dtype)


def _with_faiss(x: Array) -> Searcher:
    """Return FAISS's exact index that keeps the rows in their own type."""
    kinds = {"float16": faiss.ScalarQuantizer.QT_fp16, "int8": faiss.ScalarQuantizer.QT_8bit_direct_signed}
    if x.dtype == np.float32:
        index = faiss.IndexFlatIP(x.shape[1])
    else:
        index = faiss.IndexScalarQuantizer(x.shape[1], kinds[x.dtype.name], faiss.METRIC_INNER_PRODUCT)
    for start in range(0, len(x), _BLOCK_ROWS):
        index.add(x[start : start + _BLOCK_ROWS].astype(np.float32))
    return lambda queries: index.search(queries.astype(np.float32), K)[1]


def _with_torch(x: Array) -> list[Searcher]:
    """Return PyTorch's ways to search: all scores at once or in blocks of rows, in FP32 or in the rows' own type."""
    table = torch.from_numpy(x)
    products: list[Callable[[Any, Any], Any]] = [lambda queries, rows: queries.float() @ rows.float().T]
    if x.dtype == np.int8:
        products.append(lambda queries, rows: torch._int_mm(queries, rows.T))

    def search(product: Callable[[Any, Any], Any], block: int, queries: Array) -> Any:
        asked = torch.from_numpy(queries)
        starts = range(0, len(x), block)
        best = [product(asked, table[start : start + block]).topk(K) for start in starts]
        indices = torch.cat([each.indices + start for each, start in zip(best, starts, strict=True)], 1)
        scores = torch.cat([each.values for each in best], 1)
        return indices.gather(1, scores.topk(K).indices).numpy()

    searchers: list[Searcher] = [partial(search, product, _BLOCK_ROWS) for product in products]
    if x.dtype != np.float16:
        searchers.append(partial(search, products[-1], len(x)))
    return searchers


def _contenders(peers: dict[str, list[Searcher]], queries: Array, expected: Array) -> dict[str, Callable[[], object]]:
    """Check and time each searcher once. Return those that might be the fastest, named by peer and number."""
    runs = {}
    seconds = {}
    for peer, searchers in peers.items():
        for number, searcher in enumerate(searchers):
            name = f"{peer} {number}"
            runs[name] = partial(searcher, queries)
            started = time.perf_counter()
            found = searcher(queries)
            seconds[name] = time.perf_counter() - started
            agreement = (np.sort(found) == np.sort(expected)).mean()
            if agreement < 0.99:  # Rounding and ties may swap a few.
                raise SystemExit(f"{peer} found other rows")
    limit = _RETIME_WITHIN * min(seconds.values()) + 0.1
    return {name: run for name, run in runs.items() if seconds[name] < limit}


def searches() -> None:
    print("| Rows | Width | " + " | ".join(f"{count} at once" for count in QUERY_COUNTS) + " | Share of bandwidth |")
    print("| --- " * (len(QUERY_COUNTS) + 3) + "|")
    rng = np.random.default_rng(0)
    ratios = []
    shares = []
    for dtype, name in (("float32", "FP32"), ("float16", "FP16"), ("int8", "INT8")):
        for width in WIDTHS:
            x = _random(rng, (ROWS, width), dtype)
            cells = []
            peers = {"faiss": [_with_faiss(x)], "torch": _with_torch(x)}
            for count in QUERY_COUNTS:
                queries = _random(rng, (count, width), dtype)
                ours = partial(opserve_kernels.call, "nearest", x=x, queries=queries, k=K)
                runs = _contenders(peers, queries, ours()["indices"])
                pauses = {name: _PAUSES[name.split()[0]] for name in runs}
                seconds = median_seconds({"opserve": ours, **runs}, turn_seconds=0.1, pauses=pauses)
                faster = min(runs, key=seconds.__getitem__)
                ratios.append(seconds[faster] / seconds["opserve"])
                cells.append(f"{seconds['opserve'] * 1e3:.1f} ms, {ratios[-1]:.1f}x {faster.split()[0]}")
                if count == 1:
                    read = partial(opserve_kernels.call, "max", x=x.view(np.int32))
                    seconds = median_seconds({"read": read, "search": ours}, turn_seconds=0.1, rounds=8)
                    shares.append(seconds["read"] / seconds["search"])
            print(f"| {name} | {width} | {' | '.join(cells)} | {shares[-1]:.0%} |", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"\nAgainst the faster peer: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")
    print(f"One query's share of the read bandwidth: mean {statistics.mean(shares):.0%}, worst {min(shares):.0%}\n")


def _bag_ratios(rng: np.random.Generator, width: int) -> tuple[float, float]:
    """Return two multiples of PyTorch's speed: that of `embedding_bag`, and that of reading as many bytes in order."""
    x = _random(rng, ((256 << 20) // (4 * width), width), "float32")
    table = torch.from_numpy(x)
    offsets = np.arange(0, 100_000, 20)
    id_sets = rng.integers(len(x), size=(64, 100_000))  # Each call gets other ids, so that its rows are not cached.

    def ours(ids: Array) -> Any:
        return opserve_kernels.call("embedding_bag", x=x, indices=ids, offsets=offsets)

    def theirs(ids: Array) -> Any:
        return torch.nn.functional.embedding_bag(torch.from_numpy(ids), table, torch.from_numpy(offsets), mode="sum")

    np.testing.assert_allclose(ours(id_sets[0]), theirs(id_sets[0]), atol=1e-4)
    runs: dict[str, Callable[[], object]] = {
        "opserve": lambda: ours(id_sets[rng.integers(len(id_sets))]),
        "torch": lambda: theirs(id_sets[rng.integers(len(id_sets))]),
        "read": partial(opserve_kernels.call, "max", x=x),
    }
    seconds = median_seconds(runs, turn_seconds=0.05, pauses=_PAUSES, rounds=10)
    sequential_seconds = seconds["read"] * id_sets.shape[1] / len(x)
    return seconds["torch"] / seconds["opserve"], seconds["torch"] / sequential_seconds


def bags() -> None:
    rng = np.random.default_rng(0)
    print("embedding_bag of 100,000 ids in bags of 20 on a 256 MB table, against PyTorch, by width:")
    for width in BAG_WIDTHS:
        ours, limit = _bag_ratios(rng, width)
        print(f"{width:>4}: {ours:.2f}x, where reading as many bytes in order is {limit:.2f}x", flush=True)
    print()


PARTS = {"searches": searches, "bags": bags, **keyed_tables.PARTS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    torch.set_num_threads(thread_count())
    faiss.omp_set_num_threads(thread_count())
    names = parser.parse_args().only or PARTS
    for name in names:
        PARTS[name]()


if __name__ == "__main__":
    main()
