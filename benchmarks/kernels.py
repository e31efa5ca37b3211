"""Each kernel family beside NumPy: python -m benchmarks.kernels [FAMILY...]"""

import statistics
import sys
from functools import partial

import numpy as np

import opserve_kernels
from benchmarks.kernel_cases import FAMILIES, Case
from benchmarks.timing import median_seconds
from opserve_kernels._machine import thread_count

INPUT_BYTES = 32 << 20


def speedup(case: Case) -> float:
    ours = partial(opserve_kernels.call, case.op, **case.arguments)
    got, expected = ours(), np.asarray(case.numpy())
    got = got["values"] if isinstance(got, dict) else got
    np.testing.assert_allclose(got.astype(np.float64), expected.astype(np.float64), rtol=1e-2, atol=1e-2)
    seconds = median_seconds({"opserve": ours, "numpy": case.numpy})
    ratio = seconds["numpy"] / seconds["opserve"]
    print(f"  {case.op:<15} {case.label:<22} {seconds['opserve'] * 1e3:8.2f} ms {ratio:7.2f}x", flush=True)
    return ratio


def main() -> None:
    print(f"Speed as a multiple of NumPy's, on inputs of {INPUT_BYTES >> 20} MiB; {thread_count()} threads")
    ratios = {name: [speedup(case) for case in FAMILIES[name](INPUT_BYTES)] for name in sys.argv[1:] or FAMILIES}
    print("\n| Family | Cases | Geometric mean | Worst |\n| --- | --- | --- | --- |")
    for name, family in ratios.items():
        print(f"| {name} | {len(family)} | {statistics.geometric_mean(family):.1f}x | {min(family):.2f}x |")


if __name__ == "__main__":
    main()
