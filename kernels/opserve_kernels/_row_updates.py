"""Applies an op that declares a `RowUpdate` to its table in place, at a cost that follows the update."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from opserve_kernels._backends import NATIVE
from opserve_kernels._blocking import may_scan
from opserve_kernels._datatypes import HALVES, Array
from opserve_kernels._engine import BoundOp, run
from opserve_kernels._layout import as_rows
from opserve_kernels._native.gather import linear_rows

_UNIQUE_BYTES = 64  # `np.unique` takes about this many bytes of temporaries for each item.
_PREVIEW_COST = 4


class RowWrite:
    """A checked op on host tensors. `table` is the tensor that it mutates, as a matrix of the rows that it indexes."""

    def __init__(self, bound: BoundOp) -> None:
        assert bound.op.mutates
        assert bound.op.row_update
        self._bound, self._target, self._names = bound, bound.op.mutates, bound.op.row_update
        self.table = as_rows(bound.tensors[self._target], bound.tensors[self._names.coordinates].shape[-1])

    def rows(self) -> Array:
        """Return the row of `table` that each update goes to."""
        return linear_rows(self._bound.tensors[self._names.coordinates], self._bound.plan.out.shape)

    def apply(self) -> None:
        self._run(self._bound.tensors)

    @property
    def nbytes(self) -> int:
        """Return about how much memory `preview` takes for this write."""
        updates = self._bound.tensors[self._names.values]
        count = self._bound.tensors[self._names.coordinates].size
        return _UNIQUE_BYTES * count + 2 * updates.nbytes

    def _kind(self) -> tuple[object, ...]:
        """Return a key that is equal for writes whose updates can be applied as one list, with the same result."""
        is_exact = self.table.dtype not in HALVES and not self._bound.plan.settings  # Halves are rounded once a call.
        return (self._bound.op, self.table.shape) if is_exact else (self,)

    def _run(self, tensors: dict[str, Array]) -> None:
        target = tensors[self._target]
        # An operand that overlaps the target must be read as it was before the first write.
        operands = {
            name: tensor.copy() if name != self._target and np.may_share_memory(tensor, target) else tensor
            for name, tensor in tensors.items()
        }
        if target.size:
            run(self._bound.with_tensors(operands), NATIVE, target)


def preview(writes: Sequence[RowWrite]) -> tuple[Array, Array]:
    """Return the distinct rows that some writes would change, and the values that they would leave there in turn.

    They must all see their tensor as the same `table`, which stays as it is.
    """
    may_scan(_PREVIEW_COST * sum(write.nbytes for write in writes))
    table, rows = writes[0].table, [write.rows() for write in writes]
    distinct, positions = np.unique(_joined(rows), return_inverse=True)
    values, at = table[distinct], 0
    for _, alike in groupby(zip(writes, rows, strict=True), lambda pair: pair[0]._kind()):
        (first, _), *_ = pairs = list(alike)
        names = first._names
        updates = _joined([each._bound.tensors[names.values].reshape(len(n), table.shape[1]) for each, n in pairs])
        coordinates, at = positions[at : at + len(updates)].reshape(-1, 1), at + len(updates)
        first._run(
            first._bound.tensors | {first._target: values, names.coordinates: coordinates, names.values: updates}
        )
    return distinct, values


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
