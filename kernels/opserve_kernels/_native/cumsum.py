"""The `cumsum` kernel, which runs the fold of `sum` and writes out every state."""

from opserve_kernels._datatypes import FP64, Array, DType
from opserve_kernels._native.folds import fold_for
from opserve_kernels._native.intrinsics import stack_array
from opserve_kernels._native.jit import Loop, reads, specialised, stored, writes
from opserve_kernels._native.pool import parallel_for
from opserve_kernels._native.segment import real_rows

_TILE = 1024


@specialised
def _running_loop(dtype: DType, result_type: DType) -> Loop:
    fold_name = "compensated_sum" if dtype == FP64 else "sum"
    state, identity, lift, merge, finish, *_ = fold_for(fold_name, dtype, result_type)
    new_tile = stack_array(state, _TILE)

    def running_sums(x: Array, out: Array, start: int, stop: int) -> None:
        states = new_tile()
        _, length, inner = x.shape
        for tile in range(start, stop):
            outer, left = divmod(tile, -(-inner // _TILE))
            if inner == 1:
                total = identity
                for position in range(length):
                    total = merge(total, lift(x[outer, position, 0]))
                    out[outer, position, 0] = finish(total, 1)
                continue
            count = min(_TILE, inner - left * _TILE)
            for i in range(count):
                states[i] = identity
            for position in range(length):
                run = x[outer, position, left * _TILE :]
                results = out[outer, position, left * _TILE :]
                for i in range(count):
                    states[i] = merge(states[i], lift(run[i]))
                    results[i] = finish(states[i], 1)

    return Loop(running_sums, (reads(dtype, 3), writes(result_type, 3)))


def cumsum(out: Array, x: Array, layout: tuple[int, int, int]) -> None:
    outer, length, _ = layout
    x = real_rows(x.reshape(layout), 2).reshape(outer, length, -1)
    out = real_rows(out.reshape(layout), 2).reshape(outer, length, -1)
    tiles = len(x) * -(-x.shape[2] // _TILE)
    parallel_for(_running_loop(x.dtype, out.dtype), tiles, 32 * x.size, stored(x), stored(out))
