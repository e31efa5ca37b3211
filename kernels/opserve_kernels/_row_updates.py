"""Applies an op that declares a `RowUpdate` to its table in place, at a cost that follows the update."""

import numpy as np

from opserve_kernels._backends import NATIVE
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import BoundOp, run
from opserve_kernels._layout import as_rows
from opserve_kernels._memory import charge_memory
from opserve_kernels._native.gather import linear_rows

_UNIQUE_BYTES = 64  # `np.unique` takes about this many bytes of temporaries for each item.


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

    def preview(self) -> tuple[Array, Array]:
        """Return the distinct rows that `apply` would change, and the values that it would leave there."""
        rows, width = self.rows(), self.table.shape[1]
        charge_memory(rows.size * (_UNIQUE_BYTES + 2 * width * self.table.itemsize))
        distinct, positions = np.unique(rows, return_inverse=True)
        values, updates = self.table[distinct], self._bound.tensors[self._names.values].reshape(rows.size, width)
        moved = {self._target: values, self._names.coordinates: positions.reshape(-1, 1), self._names.values: updates}
        self._run(self._bound.tensors | moved)
        return distinct, values

    def _run(self, tensors: dict[str, Array]) -> None:
        target = tensors[self._target]
        # An operand that overlaps the target must be read as it was before the first write.
        operands = {
            name: tensor.copy() if name != self._target and np.may_share_memory(tensor, target) else tensor
            for name, tensor in tensors.items()
        }
        if target.size:
            run(self._bound.with_tensors(operands), NATIVE, target)
