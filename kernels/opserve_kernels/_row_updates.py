"""Applies an op that declares a `RowUpdate` in place, so its cost depends on the update and not on the table's size."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from opserve_kernels._backends import NATIVE
from opserve_kernels._cost import Cost
from opserve_kernels._datatypes import HALVES, Array
from opserve_kernels._engine import BoundOp, run
from opserve_kernels._layout import as_rows
from opserve_kernels._native.gather import linear_rows

_UNIQUE_BYTES = 64  # `np.unique` takes about this many bytes of temporaries for each item.


class RowWrite:
    """A checked op on host tensors. `table` is the tensor that it mutates, as a matrix of the rows that it indexes."""

    def __init__(self, bound: BoundOp) -> None:
        assert bound.op.mutates
        assert bound.op.row_update
        self._bound = bound
        self._target = bound.op.mutates
        self._names = bound.op.row_update
        indexed_axes = bound.tensors[self._names.coordinates].shape[-1]
        self.table = as_rows(bound.tensors[self._target], indexed_axes)

    @property
    def cost(self) -> Cost:
        return self._bound.cost_in_place()

    @property
    def op_name(self) -> str:
        return self._bound.op.name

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
        if self.table.dtype in HALVES or self._bound.plan.settings:  # Halves are rounded once in each call.
            return (self,)
        return self._bound.op, self._bound.tensors[self._names.coordinates].shape[-1]

    def _joined_with(self, others: Sequence["RowWrite"]) -> tuple["RowWrite", Array, Array]:
        """Return this write, with its rows and updates followed by those of `others`, which have the same `_kind`."""
        names = self._names
        tensors = [each._bound.tensors for each in (self, *others)]
        coordinates = [as_rows(each[names.coordinates], each[names.coordinates].ndim - 1) for each in tensors]
        width = self.table.shape[1]
        updates = [each[names.values].reshape(len(at), width) for each, at in zip(tensors, coordinates, strict=True)]
        return self, linear_rows(_joined(coordinates), self._bound.plan.out.shape), _joined(updates)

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
    """Return the distinct rows that the writes would change, and those rows' values after all the writes, in order.

    All the writes must have the same `table`, which is not changed.
    """
    parts = [first._joined_with(others) for _, (first, *others) in groupby(writes, RowWrite._kind)]
    distinct, positions = np.unique(_joined([rows for _, rows, _ in parts]), return_inverse=True)
    values = writes[0].table[distinct]
    positions = positions.reshape(-1, 1)
    for write, rows, updates in parts:
        own_positions = positions[: len(rows)]
        positions = positions[len(rows) :]
        replaced = {write._target: values, write._names.coordinates: own_positions, write._names.values: updates}
        write._run(write._bound.tensors | replaced)
    return distinct, values


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
