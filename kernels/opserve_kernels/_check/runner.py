"""Runs the cases on a back end, and checks its answers."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from opserve_kernels._backends import NATIVE, Backend
from opserve_kernels._catalogue.declaration import Op
from opserve_kernels._check import CASE_MAKERS
from opserve_kernels._check.case import Case, widened
from opserve_kernels._datatypes import COMPLEX, INEXACT, NAMES, Array, DType
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError

SMALL_AND_VECTOR_SIZES = (8,) * 16 + (300, 300, 5000, 5000, 40_000)
THREADED_BYTES = 3 << 20


class Verdict(NamedTuple):
    outcome: str  # This is "pass", "unsupported" or "wrong".
    detail: str = ""


def datatypes_of(op: Op) -> list[DType]:
    return [dtype for dtype in NAMES if dtype in op.datatypes]


def cases(op: Op, dtype: DType, sizes: Sequence[int], seed: int = 0, backend: Backend = NATIVE) -> Iterator[Case]:
    rng = np.random.default_rng([seed, zlib.crc32(f"{op.name} {NAMES[dtype]} {sizes}".encode())])
    for size in sizes:
        with np.errstate(all="ignore"):
            case = CASE_MAKERS[op.name](rng, dtype, size)
        yield case if backend.adds_in_order else case._replace(tolerance=case.tolerance + case.reordering)


def difference(got: Array, expected: Array, tolerance: Array | float = 0.0) -> str | None:
    """Describe how `got` differs from `expected`, or return None if they match."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"got {got.dtype} {got.shape}, expected {expected.dtype} {expected.shape}"
    with np.errstate(all="ignore"):
        right = got == expected
        if got.dtype in INEXACT or np.any(tolerance):
            a = widened(got)
            b = widened(expected)
            both_nan = np.isnan(a) & np.isnan(b)
            parts = [(a.real, b.real), (a.imag, b.imag)] if got.dtype in COMPLEX else [(a, b)]
            near = [(p == q) | (np.isfinite(q) & (np.abs(p - q) <= np.nan_to_num(tolerance))) for p, q in parts]
            right = both_nan | np.logical_and.reduce(near)
    if np.all(right):
        return None
    at = tuple(int(coordinate) for coordinate in np.unravel_index(np.argmin(right), got.shape))
    return f"got {got[at]} at {list(at)}, expected {expected[at]}"


def _fault(run: Callable[..., Any], case: Case) -> str | None:
    try:
        got = run(**case.arguments)
    except InvalidArgumentError as error:
        return None if case.expected is None else f"refused: {error}"
    if isinstance(case.expected, dict):
        for name, expected in case.expected.items():
            fault = difference(got[name], expected)
            if fault:
                return fault
        return None
    return "not refused" if case.expected is None else difference(got, case.expected, case.tolerance)


def judge(run: Callable[..., Any], all_cases: Iterator[Case]) -> Verdict:
    """Check that `run(**arguments)` answers every case correctly, and return the verdict."""
    verdict = Verdict("pass")
    for case in all_cases:
        try:
            fault = _fault(run, case)
        except UnsupportedError as error:
            verdict = Verdict("unsupported", str(error))
            continue
        if fault:
            described = (
                f"{name}={value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray) else f"{name}={value}"
                for name, value in case.arguments.items()
            )
            return Verdict("wrong", f"{', '.join(described)}: {fault}")
    return verdict
