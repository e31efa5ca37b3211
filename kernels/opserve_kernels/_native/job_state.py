"""How a loop shares its range with the pool's threads, without Python or the GIL in between.

A loop whose last two arguments are `start` and `stop` begins with `if shared_out(start, stop): return`. Called with a
negative `start`, it posts itself and its arguments on the board, and is called back for each of `-start` pieces.
"""

from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from opserve_kernels._native.intrinsics import define

# The board's cells. Those that threads spin on have a cache line each.
DISPATCHER, BUSY, UNCLAIMED, UNFINISHED, FUNCTION, ARGUMENTS, COUNT, PIECES, FAILED = 0, 8, 16, 24, 32, 33, 34, 35, 36
HELPERS, STOPPING, MAX_HELPERS = 40, 41, 255
ASLEEP, WAKE_LOCK = 48, 48 + MAX_HELPERS  # A cell for each helper: whether it waits on its lock, and that lock.
JOB_STATE = np.zeros(WAKE_LOCK + MAX_HELPERS, np.int64)

_SYMBOL = "opserve_board"  # Cached loops find the board by name, since its address differs in each process.
llvmlite.binding.add_symbol(_SYMBOL, JOB_STATE.ctypes.data)
_PIECE_SUFFIX = ".piece"
_WORD, _STATUS = ir.IntType(64), ir.IntType(32)
_PIECE = ir.FunctionType(_WORD, [_WORD] * 3)  # arguments, start, stop -> whether it failed
_DISPATCH = ir.FunctionType(_WORD, [_WORD] * 4)  # piece function, arguments, count, pieces -> whether any failed


def _cell(builder: Any, index: Any) -> Any:
    board = builder.module.globals.get(_SYMBOL) or ir.GlobalVariable(builder.module, _WORD, _SYMBOL)
    return builder.gep(board, [index])


def _piece_function(loop: Any, packed: Any) -> Any:
    """A function of a fixed type that unpacks the loop's arguments, and calls it."""
    function = ir.Function(loop.module, _PIECE, loop.name + _PIECE_SUFFIX)
    builder = ir.IRBuilder(function.append_basic_block())
    values = builder.load(builder.inttoptr(function.args[0], packed.as_pointer()))
    results = [builder.alloca(argument.type.pointee) for argument in loop.args[:2]]  # Numba's value and exception
    unpacked = [builder.extract_value(values, at) for at in range(len(packed))]
    status = builder.call(loop, [*results, *unpacked, *function.args[1:]], attrs=("noinline",))
    builder.ret(builder.zext(builder.icmp_signed(">", status, _STATUS(0)), _WORD))
    return function


def piece_address(loop: Any) -> int:
    """Of the function that `run_piece` takes for a compiled loop."""
    [result] = loop.overloads.values()
    address = int(result.library.get_pointer_to_function(result.fndesc.llvm_func_name + _PIECE_SUFFIX))
    assert address, "the loop must begin with shared_out"
    return address


@define
def shared_out(typing: Any, start: Any, stop: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_request = builder.icmp_signed("<", arguments[0], _WORD(0))
        with builder.if_then(is_request):
            packed = cgutils.make_anonymous_struct(builder, builder.function.args[2:-2])
            posted = _piece_function(builder.function, packed.type), cgutils.alloca_once_value(builder, packed)
            dispatch = builder.inttoptr(builder.load(_cell(builder, _WORD(DISPATCHER))), _DISPATCH.as_pointer())
            words = [*(builder.ptrtoint(each, _WORD) for each in posted), arguments[1], builder.neg(arguments[0])]
            with builder.if_then(builder.icmp_signed("!=", builder.call(dispatch, words), _WORD(0))):
                context.call_conv.return_user_exc(builder, RuntimeError, ("a piece of a kernel failed",))
        return is_request

    return numba.boolean(numba.int64, numba.int64), emit


@define
def run_piece(typing: Any, function: Any, arguments: Any, start: Any, stop: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], _PIECE.as_pointer()), values[1:])

    return numba.int64(*[numba.int64] * 4), emit


@define
def read(typing: Any, cell: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(_cell(builder, values[0]), "seq_cst", 8)

    return numba.int64(numba.int64), emit


@define
def write(typing: Any, cell: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], _cell(builder, values[0]), "release", 8)

    return numba.void(numba.int64, numba.int64), emit


@define
def compare_and_swap(typing: Any, cell: Any, old: Any, new: Any) -> Any:
    """Compare and swap."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_cell(builder, values[0]), *values[1:], "seq_cst"), 1)

    return numba.boolean(*[numba.int64] * 3), emit


def _lock_call(name: str, result: Any, *flags: int) -> Any:
    """Python's own locks work on every system, and need no GIL."""

    def call(typing: Any, lock: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            kind = ir.FunctionType(result, [_WORD, *(_STATUS for _ in flags)])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [*values, *map(_STATUS, flags)])

        return numba.void(numba.int64), emit

    return define(call)


acquire = _lock_call("PyThread_acquire_lock", _STATUS, 1)
release = _lock_call("PyThread_release_lock", ir.VoidType())


@define
def yield_cpu(typing: Any) -> Any:
    """Let another thread have this core, if one is waiting for it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(_STATUS, []), "sched_yield"), [])

    return numba.void(), emit


@define
def pause_cpu(typing: Any) -> Any:
    """Tell the CPU that this is a spin, so that it favours the core's other hardware thread."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if builder.module.triple.startswith("x86"):
            pause = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
            )
            builder.call(pause, [])

    return numba.void(), emit
