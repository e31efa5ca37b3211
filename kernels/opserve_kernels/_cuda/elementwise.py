"""The comparison, logic and arithmetic kernels. Operands of mixed types are converted first, so few are compiled."""

from opserve_kernels._catalogue.axes import broadcast
from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.maps import Step, bits, cast, converted, map_elements, map_views, whole
from opserve_kernels._datatypes import BOOL, FLOATS, FP64, INT64, SIGNED, UINT64, exact_common_type, working_type
from opserve_kernels._placement import DeviceTensor


def _widest(x: DeviceTensor) -> DeviceTensor:
    if x.dtype in FLOATS:
        return converted(x, FP64)
    return converted(x, INT64 if x.dtype in SIGNED else UINT64)


def _comparable(x: DeviceTensor, y: DeviceTensor) -> tuple[DeviceTensor, DeviceTensor]:
    """Return the same values in one type, or else in 64-bit types that `Compare` takes together."""
    if x.dtype == y.dtype:
        return x, y
    common = exact_common_type(x.dtype, y.dtype)
    if common is None:
        return _widest(x), _widest(y)
    return converted(x, common), converted(y, common)


def _apply_predicate(step: Step, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    if not step.is_verdict:
        map_elements(step, out, x, y)
        return
    card_of(out).driver.fill(out.allocation.address, 1, 1)
    shape = broadcast(x.shape, y.shape)
    map_views(step, shape, *[whole(tensor, len(shape)) for tensor in (out, x, y)])


def compare(relation: str, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, is_verdict: bool = False) -> None:
    _apply_predicate(Step(f"Compare<{relation}>", is_verdict=is_verdict), out, *_comparable(x, y))


def compare_swapped(relation: str, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    compare(relation, out, y, x)


def closeness(
    is_verdict: bool, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, rtol: float, atol: float, equal_nan: bool
) -> None:
    if x.dtype != y.dtype:
        x = converted(x, FP64)
        y = converted(y, FP64)
    _apply_predicate(Step("IsClose", (float(rtol), float(atol), equal_nan), is_verdict=is_verdict), out, x, y)


def logical(connective: str, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    if x.dtype != y.dtype:
        x = converted(x, BOOL)
        y = converted(y, BOOL)
    map_elements(Step(f"Logical<{connective}>"), out, x, y)


def logical_not(out: DeviceTensor, x: DeviceTensor) -> None:
    map_elements(Step("LogicalNot"), out, x)


def bitwise(connective: str, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    if out.dtype == BOOL:
        logical(connective, out, x, y)
    else:
        map_elements(Step(f"On<{connective}>"), bits(out), bits(x), bits(y))


def bitwise_not(out: DeviceTensor, x: DeviceTensor) -> None:
    if out.dtype == BOOL:
        logical_not(out, x)
    else:
        map_elements(Step("BitwiseNot"), bits(out), bits(x))


def is_empty(out: DeviceTensor, x: DeviceTensor) -> None:
    card_of(out).driver.fill(out.allocation.address, int(not x.size), 1)


def _apply(function: str, out: DeviceTensor, *operands: DeviceTensor) -> None:
    working = working_type(out.dtype)
    alike = [each if each.dtype == out.dtype else converted(each, working) for each in operands]
    map_elements(Step(f"On<{function}>"), out, *alike)


def unary(function: str, out: DeviceTensor, x: DeviceTensor) -> None:
    _apply(function, out, x)


def binary(function: str, out: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    _apply(function, out, x, y)


def round_to_whole(out: DeviceTensor, x: DeviceTensor) -> None:
    if x.dtype in FLOATS:
        _apply("Round", out, x)
    else:
        cast(out, x)


def clip(out: DeviceTensor, x: DeviceTensor, **limits: DeviceTensor) -> None:
    if len(limits) == 2:
        _apply("Clip", out, x, limits["min"], limits["max"])
    elif "min" in limits:
        _apply("Maximum", out, x, limits["min"])
    elif "max" in limits:
        _apply("Minimum", out, x, limits["max"])
    else:
        cast(out, x)


def where(out: DeviceTensor, condition: DeviceTensor, x: DeviceTensor, y: DeviceTensor) -> None:
    choices = [bits(converted(each, out.dtype)) for each in (x, y)]
    map_elements(Step("Where"), bits(out), converted(condition, BOOL), *choices)
