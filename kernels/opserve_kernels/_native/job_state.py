"""The job state that the pool's threads share, and the steps that let compiled code use it without the GIL."""

from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from opserve_kernels._native.intrinsics import define

# These are the cells of JOB_STATE. Those that threads spin on have a cache line each.
BUSY = 0
UNCLAIMED = 8
UNFINISHED = 16
FUNCTION = 24
ARGUMENTS = 25
COUNT = 26
PIECES = 27
FAILED = 28
HELPERS = 32
STOPPING = 33
MAX_HELPERS = 255
ASLEEP = 40  # From here on, each helper thread has a cell that says whether it is asleep.
WAKE_LOCK = ASLEEP + MAX_HELPERS  # From here on, each has a cell for the lock that it sleeps on.
JOB_STATE = np.zeros(WAKE_LOCK + MAX_HELPERS, np.int64)

_SYMBOL = "opserve_job_state"  # Cached code finds the cells by name, since their address differs in each process.
llvmlite.binding.add_symbol(_SYMBOL, JOB_STATE.ctypes.data)
_WORD = ir.IntType(64)
_STATUS = ir.IntType(32)
_PIECE = ir.FunctionType(_WORD, [_WORD] * 3)  # It takes packed arguments, start and stop, and says whether it failed.


def _cell(builder: Any, index: Any) -> Any:
    cells = builder.module.globals.get(_SYMBOL)
    if cells is None:
        cells = ir.GlobalVariable(builder.module, _WORD, _SYMBOL)
    return builder.gep(cells, [index])


def _call_loop(context: Any, builder: Any, address: Any, types: Any, words: list[Any]) -> Any:
    """Call compiled code in Numba's convention, and return whether it raised an error."""
    kind = context.call_conv.get_function_type(numba.void, types)
    # Numba's convention starts with two pointers, for the return value and for an exception.
    results = [cgutils.alloca_once(builder, each.pointee) for each in kind.args[:2]]
    status = builder.call(builder.inttoptr(address, kind.as_pointer()), [*results, *words])
    return builder.zext(builder.icmp_signed(">", status, _STATUS(0)), _WORD)


@define
def call_in_pieces(typing: Any, dispatcher: Any, loop: Any, arguments: Any, count: Any, pieces: Any) -> Any:
    """Pack a loop's address and arguments, so that threads can run it without knowing the types, and dispatch it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = context.get_arg_packer(arguments).as_arguments(builder, cgutils.unpack_tuple(builder, values[2]))
        packed = cgutils.make_anonymous_struct(builder, [values[1], *words])
        piece = ir.Function(builder.module, _PIECE, builder.function.name + ".piece")
        inner = ir.IRBuilder(piece.append_basic_block())
        loaded = inner.load(inner.inttoptr(piece.args[0], packed.type.as_pointer()))
        address, *words = (inner.extract_value(loaded, at) for at in range(len(packed.type)))
        inner.ret(_call_loop(context, inner, address, (*arguments, count, count), [*words, *piece.args[1:]]))
        job = [builder.ptrtoint(each, _WORD) for each in (piece, cgutils.alloca_once_value(builder, packed))]
        return _call_loop(context, builder, values[0], [numba.int64] * 4, [*job, *values[3:]])

    return numba.int64(numba.int64, numba.int64, arguments, numba.int64, numba.int64), emit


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
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_cell(builder, values[0]), *values[1:], "seq_cst"), 1)

    return numba.boolean(*[numba.int64] * 3), emit


def _lock_call(name: str, result: Any, *flags: int) -> Any:
    """Return a step that calls one of Python's lock functions, which work on every system and need no GIL."""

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
    """Tell the CPU that this thread is spinning, so that it favours the core's other hardware thread."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if builder.module.triple.startswith("x86"):
            pause = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"
            )
            builder.call(pause, [])

    return numba.void(), emit
