"""Steps, in LLVM IR, that bound the scores of a block of rows from above.

With a query of length 1, a score is at most dot * gain * scale + offset. The gain belongs to the query, and the
scale and offset to the row. If a norm has overflowed or underflowed, the bound is NaN, which excludes no row.
"""

from typing import Any

import numba
from llvmlite import ir

from opserve_kernels._native.dot_tiles import BLOCK_ROWS
from opserve_kernels._native.intrinsics import call_llvm, define, values_of
from opserve_kernels._native.lanes import broadcast, vector_at

DOT, COSINE, L2 = range(3)
_TINY = 1e-30  # A squared norm below this may have lost its digits to underflow.
_INT64 = ir.IntType(64)
_FLOATS = ir.VectorType(ir.FloatType(), BLOCK_ROWS)


def _splat(number: float) -> Any:
    """Return a vector with `number` in every lane."""
    return _FLOATS([number] * BLOCK_ROWS)


@define
def set_row_terms(typing: Any, metric: Any, error: Any, squares: Any, scales: Any, offsets: Any) -> Any:
    """Work out the rows' terms from their squared norms. A dot product errs by at most `error` times the norms."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        metric, error, *arrays = values_of(context, builder, signature, arguments)
        source, *targets = (vector_at(builder, array.data, _INT64(0), BLOCK_ROWS) for array in arrays)
        squares = builder.load(source, align=4)
        errors = broadcast(builder, error, BLOCK_ROWS)
        nan_if_infinite = builder.fsub(squares, squares)

        def root(values: Any) -> Any:
            return call_llvm(builder, f"llvm.sqrt.v{BLOCK_ROWS}f32", _FLOATS, values)

        def store(scale: Any, offset: Any) -> None:
            for target, terms in zip(targets, (builder.fadd(scale, nan_if_infinite), offset), strict=True):
                builder.store(terms, target, align=4)

        with builder.if_then(builder.icmp_signed("==", metric, _INT64(DOT))):
            store(_splat(1), builder.fmul(errors, root(builder.fadd(squares, _splat(_TINY)))))
        with builder.if_then(builder.icmp_signed("==", metric, _INT64(COSINE))):
            is_sound = builder.fcmp_ordered(">", squares, _splat(_TINY))
            store(builder.fdiv(_splat(1), root(squares)), builder.select(is_sound, errors, _splat(float("nan"))))
        with builder.if_then(builder.icmp_signed("==", metric, _INT64(L2))):
            store(_splat(2), builder.fadd(builder.fmul(builder.fsub(errors, _splat(1)), squares), _splat(_TINY)))

    return numba.void(numba.int64, numba.float32, squares, scales, offsets), emit


@define
def not_below(typing: Any, dots: Any, query: Any, gain: Any, scales: Any, offsets: Any, limit: Any) -> Any:
    """Return a bit for each row of the block whose bound is not below the limit."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        dots, query, gain, scales, offsets, limit = values_of(context, builder, signature, arguments)

        def block(array: Any, offset: Any) -> Any:
            return builder.load(vector_at(builder, array.data, offset, BLOCK_ROWS), align=4)

        gains = broadcast(builder, gain, BLOCK_ROWS)
        limits = broadcast(builder, limit, BLOCK_ROWS)
        products = builder.fmul(block(dots, builder.mul(query, _INT64(BLOCK_ROWS))), gains)
        bounds = builder.fadd(builder.fmul(products, block(scales, _INT64(0))), block(offsets, _INT64(0)))
        bits = builder.bitcast(builder.fcmp_unordered(">=", bounds, limits), ir.IntType(BLOCK_ROWS))
        return builder.zext(bits, _INT64)

    return numba.int64(dots, numba.int64, numba.float32, scales, offsets, numba.float32), emit
