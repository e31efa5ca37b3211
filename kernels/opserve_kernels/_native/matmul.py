"""The `matmul` kernel, which calls BLAS through NumPy."""

import math
from collections.abc import Iterator

import numpy as np

from opserve_kernels._caller import check_wanted
from opserve_kernels._datatypes import Array, DType, working_type
from opserve_kernels._memory import charge_memory

_MATMUL_BLOCK = 1 << 20
# This many multiplications take under a second. BLAS does not handle integers, so they are far slower.
_FLOAT_PRODUCTS_AT_ONCE = 1 << 35
_INTEGER_PRODUCTS_AT_ONCE = 1 << 27


def _batch_slices(out: Array, x: Array, y: Array) -> Iterator[tuple[Array, Array, Array]]:
    """Cut a product of tensors of one rank into slices of whole matrices, each about a block large."""
    if out.ndim == 2:
        yield out, x, y
        return
    item_size = sum(each[0].size for each in (out, x, y) if len(each) == len(out))
    step = max(_MATMUL_BLOCK // item_size, 1)
    for at in range(0, len(out), step):
        part = [each[at : at + step] if len(each) > 1 else each for each in (out, x, y)]
        if step == 1:
            yield from _batch_slices(part[0][0], part[1][0], part[2][0])
        else:
            yield part[0], part[1], part[2]


def _matmul_converted(out: Array, x: Array, y: Array, dtype: DType, is_first: bool) -> None:
    """Convert a block at a time, since one operand may be a table that memory cannot hold twice."""
    rows = max(_MATMUL_BLOCK * x.shape[-2] // x.size, 1)
    columns = max(_MATMUL_BLOCK * y.shape[-1] // y.size, 1)
    rows = min(rows, x.shape[-2])
    columns = min(columns, y.shape[-1])
    if is_first:  # No later slice is larger.
        x_block = x.size // x.shape[-2] * rows
        y_block = y.size // y.shape[-1] * columns
        charge_memory((x_block + 2 * y_block + math.prod(out.shape[:-2]) * rows * columns) * dtype.itemsize)
    for left in range(0, y.shape[-1], columns):
        block = y[..., left : left + columns].astype(dtype)
        for top in range(0, x.shape[-2], rows):
            check_wanted()
            out[..., top : top + rows, left : left + columns] = x[..., top : top + rows, :].astype(dtype) @ block


def _matmul_in_tiles(out: Array, x: Array, y: Array, most_products: int) -> None:
    """Fill `out` a tile at a time, since one call of BLAS cannot be stopped. The tiles are as square as they can be."""
    cells = max(most_products // (x.shape[-1] * math.prod(out.shape[:-2])), 1)
    rows = min(max(math.isqrt(cells), cells // out.shape[-1]), out.shape[-2])
    columns = cells // rows
    for top in range(0, out.shape[-2], rows):
        for left in range(0, out.shape[-1], columns):
            check_wanted()
            tile = out[..., top : top + rows, left : left + columns]
            np.matmul(x[..., top : top + rows, :], y[..., left : left + columns], out=tile)


@np.errstate(all="ignore")
def matmul(out: Array, x: Array, y: Array, transpose_y: bool) -> None:
    dtype = working_type(out.dtype)
    products = out.size * x.shape[-1]
    if transpose_y:
        y = y.swapaxes(-1, -2)
    is_converted = not x.dtype == y.dtype == dtype
    most_products = _FLOAT_PRODUCTS_AT_ONCE if dtype.kind in "fc" else _INTEGER_PRODUCTS_AT_ONCE
    if not is_converted and products <= most_products:
        np.matmul(x, y, out=out)
        return
    x = x[None] if x.ndim == 1 else x
    y = y[:, None] if y.ndim == 1 else y
    out = out.reshape(*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1])
    # Give both operands the rank of `out`, by adding leading axes.
    x = x[(None,) * (out.ndim - x.ndim)]
    y = y[(None,) * (out.ndim - y.ndim)]
    for number, part in enumerate(_batch_slices(out, x, y)):
        if is_converted:
            _matmul_converted(*part, dtype, is_first=number == 0)
        else:
            _matmul_in_tiles(*part, most_products)
