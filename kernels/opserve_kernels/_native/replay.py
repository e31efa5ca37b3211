"""Runs a trace's passes in one compiled call. On a megabyte, the Python between them costs half as much as they do."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numba
import numpy as np

from opserve_kernels._datatypes import INT64, UINT8, Array
from opserve_kernels._machine import thread_count
from opserve_kernels._memory import allocator
from opserve_kernels._native.intrinsics import stack_array, word_at
from opserve_kernels._native.jit import INT, Loop, specialised
from opserve_kernels._native.job_state import piece_address, run_piece
from opserve_kernels._native.pool import dispatch, start_helpers
from opserve_kernels._native.tracing import SCRATCH, SCRATCH_ALIGNMENT, Pass, Traced, tracing

# Takes a list of tensors like those that were traced. False if a pass raised an error.
Replay: TypeAlias = Callable[[list[Array]], bool]

_MAX_WORDS = 128  # of one loop's arguments
_MAX_SLOTS = 16
_MAX_CONSTANT_BYTES = 1 << 14
_MAX_SCRATCH_BYTES = 1 << 24  # Work that needs more has nothing to gain.
_FIRST_FIELD = object.__basicsize__  # In the C interfaces of both, an ndarray's data; and a list's length, then items.
# A pass in a program: this head, the loop's arguments as words, and pairs of a word and the slot that it points into.
_FUNCTION, _EXTENT, _MOST_PIECES, _PER_THREAD, _FLAG, _WANTED, _WORDS, _POINTERS, _HEAD = range(9)


@specialised
def _player() -> Loop:
    new_words, new_bases = stack_array(INT64, _MAX_WORDS), stack_array(INT64, _MAX_SLOTS)

    def play(at: int, passes: int, tensors: int, threads: int) -> bool:
        words, bases = new_words(), new_bases()
        count, items = word_at(tensors + _FIRST_FIELD), word_at(tensors + _FIRST_FIELD + 8)
        for i in range(count):
            bases[i + 1] = word_at(word_at(items + 8 * i) + _FIRST_FIELD)
        # If there is any scratch, it comes last.
        bases[SCRATCH] = (bases[count] + SCRATCH_ALIGNMENT - 1) & -SCRATCH_ALIGNMENT
        for _ in range(passes):
            function, head, at = word_at(at + 8 * _FUNCTION), at, at + 8 * _HEAD
            for i in range(word_at(head + 8 * _WORDS)):
                words[i], at = word_at(at), at + 8
            for _ in range(word_at(head + 8 * _POINTERS)):
                words[word_at(at)] += bases[word_at(at + 8)]
                at += 16
            flag, extent = word_at(head + 8 * _FLAG), word_at(head + 8 * _EXTENT)
            if flag >= 0 and (word_at(bases[SCRATCH] + flag) != 0) != word_at(head + 8 * _WANTED):
                continue
            pieces = min(word_at(head + 8 * _MOST_PIECES), threads * word_at(head + 8 * _PER_THREAD))
            arguments = np.int64(words.ctypes.data)
            if threads > 1 and pieces > 1:
                if dispatch(function, arguments, extent, pieces):
                    return False
            elif run_piece(function, arguments, 0, extent):
                return False
        return True

    return Loop(play, (INT,) * 4)


def _flattened(kind: Any, value: Any, constants: list[Array]) -> Iterator[int | Traced]:
    """An argument as Numba passes it. A `Traced` stands for its address."""
    if isinstance(kind, numba.types.UniTuple):
        for item in value:
            yield from _flattened(kind.dtype, item, constants)
    elif not isinstance(kind, numba.types.Array):
        yield struct.unpack("q", struct.pack("q" if kind == INT else "d", value))[0]
    else:
        assert (numba.from_dtype(value.dtype), value.ndim) == (kind.dtype, kind.ndim)
        if not isinstance(value, Traced):
            if kind.mutable or value.nbytes > _MAX_CONSTANT_BYTES:
                raise TypeError("only a small input can be kept as a constant")
            constants.append(value := value.copy())
        data = value if isinstance(value, Traced) else value.ctypes.data
        strides = (int(np.prod(value.shape[axis + 1 :])) * value.itemsize for axis in range(value.ndim))
        yield from (0, 0, value.size, value.itemsize, data, *value.shape, *strides)


def _encoded(one: Pass, constants: list[Array]) -> list[int]:
    typed = zip(one.loop.signatures[0][:-2], one.arguments, strict=True)
    words = [word for kind, value in typed for word in _flattened(kind, value, constants)]
    assert len(words) <= _MAX_WORDS
    pointers = [(at, word.slot) for at, word in enumerate(words) if isinstance(word, Traced)]
    flag, wanted = (one.condition[0].offset, one.condition[1]) if one.condition else (-1, False)
    return [
        *(piece_address(one.loop), one.extent, one.most_pieces, one.per_thread, flag, wanted),
        *(len(words), len(pointers)),
        *(word.offset if isinstance(word, Traced) else word for word in words),
        *(number for pair in pointers for number in pair),
    ]


def recorded(work: Callable[..., None], tensors: Sequence[Any]) -> Replay | None:
    """`work(*tensors)` for any contiguous tensors of these types and shapes. None if its Python needs their values."""
    assert len(tensors) < _MAX_SLOTS - 1
    constants: list[Array] = []
    try:
        with tracing() as trace:
            work(*(Traced(each.dtype, each.shape, slot, 0) for slot, each in enumerate(tensors, SCRATCH + 1)))
        constants.append(np.array([word for one in trace.passes for word in _encoded(one, constants)], INT64))
    except TypeError:
        return None
    if trace.scratch_bytes > _MAX_SCRATCH_BYTES:
        return None
    player: Any = _player()
    play, program = player.get_overload(player.signatures[0]), constants[-1].ctypes.data
    new_scratch = allocator((trace.scratch_bytes + SCRATCH_ALIGNMENT,), UINT8) if trace.scratch_bytes else None
    passes, most_pieces = len(trace.passes), max((one.most_pieces for one in trace.passes), default=1)

    def replay(tensors: list[Array], _alive: object = constants) -> bool:
        threads = 1
        if most_pieces > 1 and (threads := thread_count()) > 1:
            start_helpers(min(threads, most_pieces) - 1)
        if new_scratch:
            tensors.append(new_scratch())
        succeeded: bool = play(program, passes, id(tensors), threads)
        return succeeded

    return replay
