"""Steps, in LLVM IR, that estimate the dot products of a block of rows with a few queries, all in vector registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba.core import cgutils

from opserve_kernels._datatypes import FP32, INT8, INT16, Array, DType
from opserve_kernels._native.cpus import this_cpu
from opserve_kernels._native.intrinsics import call_llvm, define, emit_prefetch, values_of
from opserve_kernels._native.jit import Compiled
from opserve_kernels._native.lanes import as_floats, load_first, vector_at

BLOCK_ROWS = 16
_TILE_ROWS = 4
_MAX_INTEGER_WIDTH = 1 << 15  # The squares of this many bytes add up to less than 2**31.
_PACE_BITS = 8
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)


class Tiling(NamedTuple):
    """How the queries are laid out. Any CPU's loop can read each layout, since an image has loops for several."""

    queries: int  # This is the number of queries in a tile.
    query_type: DType  # Rows of bytes multiply twice as fast as INT16 as they do as FP32, and twice again as bytes.

    @property
    def step(self) -> int:
        """Return how many elements of a query lie together, which is a cache line's worth."""
        return 64 // self.query_type.itemsize

    @property
    def extra_steps(self) -> int:
        """Return how many extra steps follow a query. A query of bytes has one, for the initial value of its sums."""
        return int(self.query_type.itemsize == 1)


def tiling_for(x: Array, queries: Array) -> Tiling:
    count = 1 if len(queries) == 1 else 4
    if x.itemsize > 1 or x.shape[1] > _MAX_INTEGER_WIDTH:
        return Tiling(count, FP32)
    if queries.dtype == x.dtype and count > 1 and _has_byte_products():
        return Tiling(count, x.dtype)
    return Tiling(count, INT16)


def _has_byte_products() -> bool:
    return this_cpu().has("+avx512bw,+avx512vnni")


def pace_of(dtype: DType, tiling: Tiling, tiles: int) -> int:
    """Return how fast to prefetch, so that the next rows arrive evenly during all the tiles of queries."""
    return -(-(tiling.step * dtype.itemsize << _PACE_BITS) // tiles)


def _lanes_of(builder: Any, first: Any, second: Any, picks: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(picks))(list(picks)))


def _add_neighbours(builder: Any, first: Any, second: Any, length: int) -> Any:
    """Join two vectors, and add each even lane to the next odd one, among the first `length` lanes."""
    evens = _lanes_of(builder, first, second, range(0, length, 2))
    odds = _lanes_of(builder, first, second, range(1, length, 2))
    add = builder.add if first.type.element == _INT32 else builder.fadd
    return add(evens, odds)


def _totals(builder: Any, sums: list[Any]) -> list[Any]:
    """Add up the lanes of each register, many at a time. Return them as FP32 vectors, one for each four registers."""
    count = len(sums)
    is_float = sums[0].type.element != _INT32
    while len(sums) > 1 or sums[0].type.count > count:
        length = sums[0].type.count * min(len(sums), 2)
        firsts = sums[::2]
        seconds = sums[1::2] if len(sums) > 1 else sums
        sums = [_add_neighbours(builder, first, second, length) for first, second in zip(firsts, seconds, strict=True)]
    totals = sums[0] if is_float else builder.sitofp(sums[0], ir.VectorType(ir.FloatType(), count))
    return [_lanes_of(builder, totals, totals, range(at, at + _TILE_ROWS)) for at in range(0, count, _TILE_ROWS)]


def _pair_products(builder: Any, first: Any, second: Any) -> Any:
    """Multiply two vectors of INT16, and add each two neighbouring products."""
    count = first.type.count
    if this_cpu().has("+avx2"):
        name = "llvm.x86.avx512.pmaddw.d.512" if count == 32 else "llvm.x86.avx2.pmadd.wd"
        return call_llvm(builder, name, ir.VectorType(_INT32, count // 2), first, second)
    wide = ir.VectorType(_INT32, count)
    products = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
    return _add_neighbours(builder, products, products, count)


def _add_byte_products(builder: Any, sums: Any, first: Any, second: Any, signs: tuple[bool, bool]) -> Any:
    """Add the products of two vectors of bytes, each signed or not, to some of the sums' lanes."""
    if _has_byte_products() and signs[0] != signs[1]:
        unsigned, signed = (second, first) if signs[0] else (first, second)
        unsigned = builder.bitcast(unsigned, sums.type)
        signed = builder.bitcast(signed, sums.type)
        return call_llvm(builder, "llvm.x86.avx512.vpdpbusd.512", sums.type, sums, unsigned, signed)
    half = first.type.count // 2
    for picks in (range(half), range(half, 2 * half)):
        words = []
        for vector, is_signed in zip((first, second), signs, strict=True):
            extend = builder.sext if is_signed else builder.zext
            words.append(extend(_lanes_of(builder, vector, vector, picks), ir.VectorType(_INT16, half)))
        sums = builder.add(sums, _pair_products(builder, *words))
    return sums


def _lane_count() -> int:
    return 16 if this_cpu().has("+avx512bw") else 8


class _RunningSums:
    """Emits the dot products of four rows with some of a tile's queries and, with `with_squares`, with themselves."""

    def __init__(self, builder: Any, dtype: DType, tiling: Tiling, queries: range, with_squares: bool) -> None:
        self._builder = builder
        self._dtype = dtype
        self._tiling = tiling
        self._queries = queries
        kind = ir.VectorType(ir.FloatType() if tiling.query_type == FP32 else _INT32, _lane_count())
        count = _TILE_ROWS * len(queries)
        if with_squares:
            count += _TILE_ROWS
        self._sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(count)]

    def _widened(self, stored: Any) -> Any:
        if self._tiling.query_type == FP32:
            return as_floats(self._builder, stored, self._dtype)
        if self._tiling.query_type == INT16:
            extend = self._builder.sext if self._dtype == INT8 else self._builder.zext
            return extend(stored, ir.VectorType(_INT16, stored.type.count))
        return stored

    def _accumulate(self, slot: Any, first: Any, second: Any) -> None:
        builder = self._builder
        is_signed = self._dtype == INT8
        so_far = builder.load(slot)
        if self._tiling.query_type == FP32:
            total = call_llvm(builder, f"llvm.fmuladd.v{first.type.count}f32", first.type, first, second, so_far)
        elif self._tiling.query_type == INT16:
            total = builder.add(so_far, _pair_products(builder, first, second))
        elif first is second:
            total = _add_byte_products(builder, so_far, first, first, (is_signed, is_signed))
        else:  # The instruction needs one side signed and one not, so the row is shifted by 128.
            shifted = builder.xor(first, first.type([-128] * first.type.count))
            total = _add_byte_products(builder, so_far, shifted, second, (not is_signed, is_signed))
        builder.store(total, slot)

    def undo_the_shift(self, tile: Any, step: Any) -> None:
        """Start each sum from the value stored at `step`, which cancels the shift of 128 that `_accumulate` applies."""
        builder = self._builder
        tiling = self._tiling
        for number, query in enumerate(self._queries):
            position = builder.add(builder.mul(step, _INT64(tiling.queries)), _INT64(query))
            start = builder.gep(tile, [builder.mul(position, _INT64(tiling.step))])
            for slot in self._sums[number * _TILE_ROWS : (number + 1) * _TILE_ROWS]:
                builder.store(builder.load(builder.bitcast(start, slot.type), align=1), slot)

    def multiply(self, rows: list[Any], tile: Any, step: Any, elements: Any = None) -> None:
        """Add one step's products. The last step of a row may have fewer `elements`."""
        builder = self._builder
        tiling = self._tiling
        at = builder.mul(step, _INT64(tiling.step))
        size = tiling.step * _lane_count() // 16
        queries = builder.gep(tile, [builder.mul(at, _INT64(tiling.queries))])
        for half in range(0, tiling.step, size):
            sources = (vector_at(builder, queries, _INT64(each * tiling.step + half), size) for each in self._queries)
            factors = [builder.load(source, align=1) for source in sources]
            for number, row in enumerate(rows):
                source = vector_at(builder, row, builder.add(at, _INT64(half)), size)
                if elements is None:
                    values = self._widened(builder.load(source, align=1))
                else:
                    values = self._widened(load_first(builder, source, builder.sub(elements, _INT64(half))))
                for slot, factor in zip(self._sums[number::_TILE_ROWS], [*factors, values], strict=False):
                    self._accumulate(slot, values, factor)

    def totals(self) -> list[Any]:
        """Return a vector for each query, and then that of the squares."""
        sums = [self._builder.load(slot) for slot in self._sums]
        lanes = _lane_count()
        return [total for at in range(0, len(sums), lanes) for total in _totals(self._builder, sums[at : at + lanes])]


def block_scorer(dtype: DType, tiling: Tiling, with_squares: bool) -> Compiled:
    """Return a step that multiplies the block of x's rows at `rows[at:]` by one tile of the queries.

    The queries are [tiles, steps, queries * step], padded with zeros. Query q's products go to `dots[16 * q:]`, and
    the rows' squared norms to `squares`. Meanwhile it prefetches its share of the rows that lie `lead` further on.
    """

    def score_block(
        typing: Any, x: Any, rows: Any, at: Any, lead: Any, pace: Any, queries: Any, tile: Any, dots: Any, squares: Any
    ) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            x, rows, at, lead, pace, queries, tile, dots, squares = values_of(context, builder, signature, arguments)
            width = builder.extract_value(x.shape, 1)
            steps = builder.extract_value(queries.shape, 1)
            whole_steps = builder.udiv(width, _INT64(tiling.step))
            rest = builder.urem(width, _INT64(tiling.step))
            first_step = builder.mul(tile, builder.sub(steps, _INT64(tiling.extra_steps)))
            tile_offset = builder.mul(builder.mul(tile, steps), _INT64(tiling.queries * tiling.step))
            factors = builder.gep(queries.data, [tile_offset])
            results = builder.gep(dots.data, [builder.mul(tile, _INT64(tiling.queries * BLOCK_ROWS))])
            targets = [builder.gep(results, [_INT64(query * BLOCK_ROWS)]) for query in range(tiling.queries)]

            def starts_of(first: Any) -> list[Any]:
                numbers = (builder.gep(rows.data, [builder.add(first, _INT64(row))]) for row in range(_TILE_ROWS))
                return [builder.gep(x.data, [builder.mul(builder.load(number), width)]) for number in numbers]

            def prefetch(starts: list[Any], step: Any) -> None:
                offset = builder.lshr(builder.mul(builder.add(first_step, step), pace), _INT64(_PACE_BITS))
                for start in starts:
                    emit_prefetch(builder, start, offset)

            at_once = _lane_count() // 4  # The sums of more queries would not fit in the registers.
            with cgutils.for_range_slice(builder, _INT64(0), _INT64(BLOCK_ROWS), _INT64(_TILE_ROWS)) as (first, _):
                place = builder.add(at, first)
                current = starts_of(place)
                coming = starts_of(builder.add(place, lead))
                for query in range(0, tiling.queries, at_once):
                    some = range(tiling.queries)[query : query + at_once]
                    to_prefetch = coming if query == 0 else []
                    sums = _RunningSums(builder, dtype, tiling, some, with_squares and query == 0)
                    if tiling.extra_steps:
                        sums.undo_the_shift(factors, builder.sub(steps, _INT64(1)))
                    with cgutils.for_range(builder, whole_steps) as loop:
                        prefetch(to_prefetch, loop.index)
                        sums.multiply(current, factors, loop.index)
                    with builder.if_then(builder.icmp_unsigned("!=", rest, _INT64(0))):
                        prefetch(to_prefetch, whole_steps)
                        sums.multiply(current, factors, whole_steps, rest)
                    for total, target in zip(sums.totals(), [*targets[query : some.stop], squares.data], strict=False):
                        builder.store(total, vector_at(builder, target, first, _TILE_ROWS), align=4)

        int64 = numba.int64
        return numba.void(x, rows, int64, int64, int64, queries, int64, dots, squares), emit

    return define(score_block)
