"""A row of FP32 sums that a loop keeps in vector registers. Numba itself would keep it in memory."""

from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.extending import models, register_model

from opserve_kernels._datatypes import BF16, FP16, FP32, FP64, INT8, UINT8, DType
from opserve_kernels._native.intrinsics import call_llvm, define, has_fp16_conversion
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
    zeros: Compiled  # `zeros()` returns sums that are all zero.
    add: Compiled  # `add(sums, array, offset, weight)` returns sums + weight * array[offset : offset + count].
    total: Compiled  # `total(sums)` returns the sum of all the lanes.


def broadcast(builder: Any, value: Any, count: int) -> Any:
    first_lane = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INT32(0))
    return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_INT32, count)(None))


def vector_at(builder: Any, data: Any, offset: Any, count: int) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), ir.VectorType(data.type.pointee, count).as_pointer())


def load_first(builder: Any, source: Any, elements: Any) -> Any:
    """Load only the first elements of a vector, since what follows a row may not be memory. The rest are zero."""
    kind = source.type.pointee
    positions = ir.VectorType(_INT32, kind.count)(list(range(kind.count)))
    inside = builder.icmp_signed("<", positions, broadcast(builder, builder.trunc(elements, _INT32), kind.count))
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    return call_llvm(builder, name, kind, source, _INT32(1), inside, kind(None))


def as_floats(builder: Any, stored: Any, dtype: DType) -> Any:
    """Convert a vector of stored floats, INT8 or UINT8 elements to FP32."""
    count = stored.type.count
    floats = ir.VectorType(ir.FloatType(), count)
    words = ir.VectorType(_INT32, count)
    if dtype == FP32:
        return stored
    if dtype == FP64:
        return builder.fptrunc(stored, floats)
    if dtype in (INT8, UINT8):
        convert = builder.sitofp if dtype == INT8 else builder.uitofp
        return convert(stored, floats)
    if dtype == BF16:
        return builder.bitcast(builder.shl(builder.zext(stored, words), words([16] * count)), floats)
    if has_fp16_conversion():
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), count)), floats)
    # Without hardware support, move the FP16 fields to their FP32 positions, and fix the exponent by multiplying.
    shifted = builder.shl(builder.sext(stored, words), words([13] * count))
    bits = builder.and_(shifted, words([-0x70000001] * count))
    exponent = builder.and_(shifted, words([0x0F800000] * count))
    is_finite = builder.icmp_signed("!=", exponent, words([0x0F800000] * count))
    bits = builder.select(is_finite, bits, builder.or_(bits, words([0x7F800000] * count)))
    return builder.fmul(builder.bitcast(bits, floats), floats([2.0**112] * count))


def as_stored(builder: Any, floats: Any, dtype: DType) -> Any:
    """Round a vector of FP32 to the nearest FP32, FP16 or BF16, as stored elements."""
    count = floats.type.count
    words = ir.VectorType(_INT32, count)
    halves = ir.VectorType(ir.IntType(16), count)
    if dtype == FP32:
        return floats
    if dtype != BF16:
        return builder.bitcast(builder.fptrunc(floats, ir.VectorType(ir.HalfType(), count)), halves)
    bits = builder.bitcast(floats, words)
    is_odd = builder.and_(builder.lshr(bits, words([16] * count)), words([1] * count))
    nearest_even = builder.lshr(builder.add(builder.add(bits, words([0x7FFF] * count)), is_odd), words([16] * count))
    is_nan = builder.fcmp_unordered("uno", floats, floats)
    return builder.select(is_nan, halves([0x7FC0] * count), builder.trunc(nearest_even, halves))


def has_lanes(dtype: DType) -> bool:
    return dtype in (FP32, BF16) or (dtype == FP16 and has_fp16_conversion())


def lanes(dtype: DType, count: int) -> Lanes:
    """Return the steps for `count` sums of FP32, FP16 or BF16 elements. They do not check an array's length."""
    sums = _LanesType(count)
    floats = ir.VectorType(ir.FloatType(), count)

    def zeros(typing: Any) -> Any:
        return sums(), lambda context, builder, signature, arguments: floats([0.0] * count)

    def add(typing: Any, so_far: Any, row: Any, offset: Any, weight: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            array = context.make_array(row)(context, builder, arguments[1])
            source = vector_at(builder, array.data, arguments[2], count)
            values = as_floats(builder, builder.load(source, align=dtype.itemsize), dtype)
            return builder.fadd(arguments[0], builder.fmul(values, broadcast(builder, arguments[3], count)))

        return sums(sums, row, numba.int64, numba.float32), emit

    def total(typing: Any, totals: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = arguments[0]
            half = count // 2
            while half:
                picks = ir.VectorType(_INT32, half)
                lower = builder.shuffle_vector(vector, vector, picks(list(range(half))))
                upper = builder.shuffle_vector(vector, vector, picks(list(range(half, 2 * half))))
                vector = builder.fadd(lower, upper)
                half = half // 2
            return builder.extract_element(vector, _INT32(0))

        return numba.float32(sums), emit

    return Lanes(define(zeros), define(add), define(total))
