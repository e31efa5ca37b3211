"""The few steps that Numba cannot express in Python, written in LLVM IR."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from opserve_kernels._datatypes import DType
from opserve_kernels._native.cpus import this_cpu
from opserve_kernels._native.jit import Compiled, inline_jit, writes

_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)


def define(typing: Callable[..., Any]) -> Compiled:
    """Apply Numba's `intrinsic` decorator, with a result type that mypy can check."""
    compiled: Compiled = intrinsic(typing)
    return compiled


def values_of(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """Return a step's arguments, with each array as a structure that has its `data` and its `shape`."""
    return [
        context.make_array(kind)(context, builder, value) if isinstance(kind, numba.types.Array) else value
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def reinterpret_as(dtype: DType) -> Compiled:
    """Return a step that reads a value's bits as another type of the same width."""
    target = numba.from_dtype(dtype)

    def reinterpret(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(value), emit

    return define(reinterpret)


@cache
def has_fp16_conversion() -> bool:
    """Return whether the CPU converts FP16 in hardware. If not, LLVM would call a routine that Numba does not link."""
    return this_cpu().triple.startswith(("aarch64", "arm64")) or this_cpu().has("+f16c,+avx")


@define
def widen_fp16(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return numba.float32(numba.int16), emit


@define
def narrow_to_fp16(typing: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))

    return numba.int16(numba.float32), emit


@define
def use_widest_vectors(typing: Any) -> Any:
    """Let the calling loop use all of AVX-512. On Intel's CPUs, LLVM would use half, which suits only light work."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` does not know it.

    return numba.void(), emit


def call_llvm(builder: Any, name: str, result_type: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.{a.type.intrinsic_name}", a.type, a, b, c)


@define
def lowest_set_bit(typing: Any, bits: Any) -> Any:
    return bits(bits), lambda context, builder, signature, arguments: builder.cttz(arguments[0], cgutils.true_bit)


@define
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c, in one fused step if the CPU has that."""
    return a(a, a, a), lambda context, builder, signature, arguments: _multiply_add(builder, *arguments)


def polynomial(dtype: DType, *coefficients: float) -> Compiled:
    """Return a step that evaluates a polynomial, highest power first."""
    real = numba.from_dtype(dtype)

    def evaluate(typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = context.get_value_type(real)
            total = kind(coefficients[0])
            for coefficient in coefficients[1:]:
                total = _multiply_add(builder, total, arguments[0], kind(coefficient))
            return total

        return real(real), emit

    return define(evaluate)


def stack_array(dtype: DType, count: int) -> Compiled:
    """Return a step that allocates an array of `count` items on the loop's stack."""
    array_type = writes(dtype)

    def allocate(typing: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            memory = cgutils.alloca_once(builder, context.get_data_type(array_type.dtype), size=count)
            memory.align = 64
            array = context.make_array(array_type)(context, builder)
            size = context.get_constant(numba.intp, count)
            step = context.get_constant(numba.intp, dtype.itemsize)
            context.populate_array(array, data=memory, shape=[size], strides=[step], itemsize=step, meminfo=None)
            return array._getvalue()

        return array_type(), emit

    return define(allocate)


def address(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    return builder.bitcast(context.make_array(array_type)(context, builder, array).data, _BYTES)


@define
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy bytes between two arrays with `memcpy`. A constant count compiles to a few moves."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target_address = address(context, builder, target, arguments[0])
        source_address = address(context, builder, source, arguments[1])
        cgutils.raw_memcpy(builder, target_address, source_address, arguments[2], 1)

    return numba.void(target, source, numba.int64), emit


def emit_prefetch(builder: Any, start: Any, offset: Any) -> None:
    line = builder.gep(builder.bitcast(start, _BYTES), [offset])
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, _INT32(0), _INT32(3), _INT32(1))


@define
def prefetch(typing: Any, row: Any, offset: Any) -> Any:
    """Start loading the cache line at a byte offset into an array. It cannot fault."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, address(context, builder, row, arguments[0]), arguments[1])

    return numba.void(row, numba.int64), emit


@inline_jit
def prefetch_ahead(run: Any, elements: int) -> None:
    """Start loading as much memory as `run` has, some elements further on, so that it arrives during the arithmetic."""
    for offset in range(elements * run.itemsize, (elements + run.size) * run.itemsize, 64):
        prefetch(run, offset)


@define
def flattened(typing: Any, matrix: Any) -> Any:
    """Return a 1-D view of a contiguous array. Numba's own `reshape` would call a C function."""
    assert matrix.layout == "C"
    row_type = matrix.copy(ndim=1)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        whole = context.make_array(matrix)(context, builder, arguments[0])
        row = context.make_array(row_type)(context, builder)
        step = whole.itemsize
        context.populate_array(row, data=whole.data, shape=[whole.nitems], strides=[step], itemsize=step, meminfo=None)
        return row._getvalue()

    return row_type(matrix), emit
