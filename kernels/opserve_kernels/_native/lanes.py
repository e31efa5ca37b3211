"""A row of FP32 sums that a loop keeps in vector registers. Numba itself would keep it in memory."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.extending import models, register_model

from opserve_kernels._datatypes import BF16, FP16, DType
from opserve_kernels._native.intrinsics import address, define
from opserve_kernels._native.jit import Compiled

_INT32 = ir.IntType(32)


class _LanesType(numba.types.Type):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Lanes({count})")


class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: _LanesType) -> None:
        super().__init__(manager, lanes, ir.VectorType(ir.FloatType(), lanes.count))


register_model(_LanesType)(_LanesModel)


class Lanes(NamedTuple):
    zeros: Compiled  # () -> sums
    add: Compiled  # sums, array, weight -> sums + weight * the array's first elements
    store: Compiled  # FP32 array, sums


def _load_as_floats(builder: Any, start: Any, dtype: DType, count: int) -> Any:
    element = {FP16: ir.HalfType(), BF16: ir.IntType(16)}.get(dtype, ir.FloatType())
    values = builder.load(builder.bitcast(start, ir.VectorType(element, count).as_pointer()), align=dtype.itemsize)
    floats, words = ir.VectorType(ir.FloatType(), count), ir.VectorType(_INT32, count)
    if dtype == BF16:
        return builder.bitcast(builder.shl(builder.zext(values, words), words([16] * count)), floats)
    return builder.fpext(values, floats) if dtype == FP16 else values


def lanes(dtype: DType, count: int) -> Lanes:
    """Steps on `count` sums of FP32, FP16 or BF16 elements. Nothing checks that an array holds that many."""
    sums, floats = _LanesType(count), ir.VectorType(ir.FloatType(), count)

    def zeros(typing: Any) -> Any:
        return sums(), lambda context, builder, signature, arguments: floats([0.0] * count)

    def add(typing: Any, so_far: Any, row: Any, weight: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = _load_as_floats(builder, address(context, builder, row, arguments[1]), dtype, count)
            first_lane = builder.insert_element(floats(None), arguments[2], _INT32(0))
            weights = builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT32, count)(None))
            return builder.fadd(arguments[0], builder.fmul(values, weights))

        return sums(sums, row, numba.float32), emit

    def store(typing: Any, row: Any, totals: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            target = builder.bitcast(address(context, builder, row, arguments[0]), floats.as_pointer())
            builder.store(arguments[1], target, align=4)

        return numba.void(row, sums), emit

    return Lanes(define(zeros), define(add), define(store))
