"""The loops of a reduction: along rows, and down columns."""

from opserve_kernels._datatypes import Array, DType
from opserve_kernels._native.folds import FP64_TERMS, Fold, fold_for
from opserve_kernels._native.intrinsics import flattened, stack_array
from opserve_kernels._native.jit import INT, Compiled, Loop, inline_jit, reads, specialised, writes
from opserve_kernels._native.runs import run_folder, twin_folder
from opserve_kernels._native.values import loader, unchanged

_TILE_BYTES = 1 << 14  # The states of a tile of columns stay in the first-level cache while rows stream past.
_SHORT_ROW = 16
_MANY_ROWS = 4096
_STREAMS = 8  # Reading this many distant rows at once updates the states less often and uses the memory better.
_NARROW_STEPS = 16  # A sum of 128 rows fits its partial type.
_SPAN = 256  # Rows narrower than this are read several at a time, to fill SIMD vectors.


def tile_width(state: DType) -> int:
    return _TILE_BYTES // state.itemsize


def column_block(inner: int, itemsize: int) -> int:
    """Return the number of rows in a block.

    It is large enough that the block's states are small in comparison, and small enough to leave work for all threads.
    """
    return min(max((1 << 18) // (inner * itemsize), 64), FP64_TERMS // 2)


def fixed_length(rows: int, length: int) -> int:
    """Return `length` if there are many short rows, which get an unrolled loop for that length, and otherwise 0."""
    return length if length <= _SHORT_ROW and rows >= _MANY_ROWS else 0


def _stage(name: str, source: DType, result: DType, first: bool, last: bool) -> tuple[Fold, DType, DType]:
    """Return a stage's fold, input type and output type. Only the first stage lifts, and only the last finishes."""
    fold = fold_for(name, source, result)
    if not first:
        fold = fold._replace(lift=unchanged, partial_sum=None, scan=None)
        source = fold.state
    if not last:
        fold = fold._replace(finish=inline_jit(lambda state, count: state))
        result = fold.state
    return fold, source, result


def _few_terms(fold: Fold, source: DType) -> tuple[Compiled, Compiled, Compiled]:
    """Return steps that lift, merge and then widen a few elements, in a narrower type than the state if possible.

    They are never reordered, since a loop's vector body and its remainder must round alike wherever threads cut it.
    """
    if fold.partial_sum is None:
        return fold.lift, inline_jit(fold.merge.py_func), unchanged  # type: ignore[attr-defined]
    load = loader(source)
    narrow = fold.partial_sum.type
    wide = fold.state.type
    add = inline_jit(lambda a, b: narrow(a + b))
    return inline_jit(lambda element: narrow(load(element))), add, inline_jit(lambda few: wide(few))


@specialised
def row_loop(name: str, source: DType, result: DType, first: bool, last: bool, length: int) -> Loop:
    fold, source, result = _stage(name, source, result, first, last)
    fold_run = run_folder(fold, source)
    finish = fold.finish
    lift, merge, widen = _few_terms(fold, source)

    def fold_rows(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        blocks = out.shape[1]
        row, part = divmod(start, blocks)
        for _ in range(start, stop):
            out[row, part] = finish(fold_run(x[row, part * block : (part + 1) * block]), count)
            part += 1
            if part == blocks:
                row = row + 1
                part = 0

    def fold_short_rows(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        rows = x[start:stop].flat
        targets = out[start:stop].flat
        for row in range(stop - start):
            state = lift(rows[row * length])
            for i in range(1, length):
                state = merge(state, lift(rows[row * length + i]))
            targets[row] = finish(widen(state), count)

    return Loop(fold_short_rows if length else fold_rows, (reads(source, 2), writes(result, 2), INT, INT))


@specialised
def twin_row_loop(name: str, source: DType, result: DType, last: bool) -> Loop:
    """Build the row loop for a tensor too large for the cache. Each task folds one block from each half of it."""
    fold, source, result = _stage(name, source, result, True, last)
    fold_runs = twin_folder(fold, source)
    lift = fold.lift
    merge = fold.merge
    finish = fold.finish

    def fold_twin_rows(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        for task in range(start, stop):
            row, part = divmod(task, out.shape[1])
            twin_row, twin_part = divmod(min(task + (out.size + 1) // 2, out.size - 1), out.shape[1])
            run = x[row, part * block : (part + 1) * block]
            twin = x[twin_row, twin_part * block : (twin_part + 1) * block]
            shared = min(run.size, twin.size)
            state, twin_state = fold_runs(run[:shared], twin[:shared])
            for i in range(shared, run.size):
                state = merge(state, lift(run[i]))
            for i in range(shared, twin.size):
                twin_state = merge(twin_state, lift(twin[i]))
            out[row, part] = finish(state, count)
            out[twin_row, twin_part] = finish(twin_state, count)

    return Loop(fold_twin_rows, (reads(source, 2), writes(result, 2), INT, INT))


@specialised
def column_loop(name: str, source: DType, result: DType, first: bool, last: bool) -> Loop:
    fold, source, result = _stage(name, source, result, first, last)
    identity = fold.identity
    lift = fold.lift
    merge = fold.merge
    finish = fold.finish
    few, join, widen = _few_terms(fold, source)
    width = tile_width(fold.state)
    regroups = name != "prod"
    # Types under 4 bytes are summed in their partial type for several steps. For FP32, that would lose a digit.
    narrow = fold.partial_sum is not None and source.itemsize < 4
    partial_type = fold.partial_sum if fold.partial_sum is not None and narrow else fold.state
    new_states = stack_array(fold.state, width)
    new_partials = stack_array(partial_type, width)
    zero = partial_type.type(0)
    accumulate = join if narrow or fold.partial_sum is None else inline_jit(lambda total, few: total + widen(few))

    def fold_columns(x: Array, out: Array, block: int, count: int, start: int, stop: int) -> None:
        states = new_states()
        partials = new_partials() if narrow else states
        inner = x.shape[2]
        tiles = (inner + width - 1) // width
        for task in range(start, stop):
            rest, tile = divmod(task, tiles)
            outer, part = divmod(rest, out.shape[1])
            left = tile * width
            target = out[outer, part, left : left + width]
            rows = x[outer, part * block : (part + 1) * block]
            joined_rows = 1  # This many narrow rows are read as one wide row.
            while regroups and 2 * joined_rows * inner <= _SPAN and 16 * _STREAMS * joined_rows <= len(rows):
                joined_rows *= 2
            span = joined_rows * target.size
            steps = len(rows) // (_STREAMS * joined_rows) if regroups else 0
            for i in range(span):
                states[i] = identity
                if narrow:
                    partials[i] = zero
            elements = flattened(rows)
            gap = steps * joined_rows * inner
            for step in range(steps):
                a = elements[step * joined_rows * inner + left :]
                b = a[gap:]
                c = a[2 * gap :]
                d = a[3 * gap :]
                e = a[4 * gap :]
                f = a[5 * gap :]
                g = a[6 * gap :]
                h = a[7 * gap :]
                for i in range(span):
                    upper = join(join(few(a[i]), few(b[i])), join(few(c[i]), few(d[i])))
                    lower = join(join(few(e[i]), few(f[i])), join(few(g[i]), few(h[i])))
                    partials[i] = accumulate(partials[i], join(upper, lower))
                if narrow and (step % _NARROW_STEPS == _NARROW_STEPS - 1 or step == steps - 1):
                    for i in range(span):
                        states[i] = merge(states[i], widen(partials[i]))
                        partials[i] = zero
            for copy in range(1, joined_rows):
                further = states[copy * inner :]
                for i in range(inner):
                    states[i] = merge(states[i], further[i])
            for row in range(_STREAMS * steps * joined_rows, len(rows)):
                a = rows[row, left:]
                for i in range(target.size):
                    states[i] = merge(states[i], lift(a[i]))
            for i in range(target.size):
                target[i] = finish(states[i], count)

    return Loop(fold_columns, (reads(source, 3), writes(result, 3), INT, INT))
