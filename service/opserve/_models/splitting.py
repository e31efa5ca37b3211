"""Cuts a large request into parts that each fit one run of a model, and joins their outputs again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opserve._models.batching import BatchRules, NotBatchedError, part_of, stack
from opserve_client._wire.tensors import BYTES
from opserve_kernels._api import SORT_COST, Array, Cost, charge_memory, device_of, on_host

_GROUPING_BYTES = 1 << 17  # Placing one length in its group takes as long as a pass over this much.
_MASK = "attention_mask"


class Part(NamedTuple):
    rows: slice | Array
    row_count: int
    length: int | None = None  # Its padded inputs are cut to this length.


def splitting_cost(rules: BatchRules, inputs: Mapping[str, Array]) -> Cost:
    """Estimate the making of a `Split`, which looks for the padding in each row."""
    padded = [inputs[name] for name in rules.pad if name in inputs and inputs[name].ndim]
    distinct_lengths = max((min(tensor.shape[:2]) for tensor in padded), default=0)
    nbytes = sum(4 * tensor.nbytes + SORT_COST * len(tensor) for tensor in padded)
    return Cost(nbytes + _GROUPING_BYTES * distinct_lengths)


class Split:
    """A request's inputs in parts. With no parts, it runs whole."""

    def __init__(self, rules: BatchRules, inputs: Mapping[str, Array], wanted: Sequence[str]) -> None:
        self._rules = rules
        self._inputs = inputs
        self._stacked = rules.stacked_inputs(inputs, wanted)
        self._padded = {name: each for name, each in self._stacked.items() if name in rules.pad and each.ndim > 1}
        self._rows = len(next(iter(self._stacked.values()), ()))
        self._length = max((each.shape[1] for each in self._padded.values()), default=0)
        self.parts: list[Part] = []
        if self._may_cut_padding(wanted) and not self._is_plainly_unpadded():
            # The longest go first, so that the short ones can fill the cores up to the end.
            parts = list(self._parts_by_length(self._real_lengths()))[::-1]
            positions = sum(part.row_count * (part.length or 0) for part in parts)
            if self._rows * self._length - positions > rules.cost.overhead:
                self.parts = parts
        step = rules.rows_per_run(self._length)
        if not self.parts and self._rows > step:
            self.parts = [Part(slice(at, at + step), min(step, self._rows - at)) for at in range(0, self._rows, step)]

    def _may_cut_padding(self, wanted: Sequence[str]) -> bool:
        if self._rows * self._length <= self._rules.cost.overhead or any(map(device_of, self._stacked.values())):
            return False
        for name, tensor in self._inputs.items():
            if name in self._padded and tensor.shape[1] != self._length:
                return False
            # Any other axis of this size may have to agree with the padded one.
            if name in self._padded:
                other_sizes = tensor.shape[2:]
            elif name in self._stacked:
                other_sizes = tensor.shape[1:]
            else:
                other_sizes = tensor.shape
            if self._length in other_sizes:
                return False
        # Values that merely look like padding may be real, and so may an output's values there. Only a mask tells.
        has_mask = _MASK in self._padded and self._rules.pad[_MASK] == 0
        return has_mask or not any(self._rules.trimmed_axes[name] for name in wanted)

    def _is_plainly_unpadded(self) -> bool:
        mask = self._padded.get(_MASK)
        return mask is not None and mask.ndim == 2 and bool((mask[:, -1] != self._rules.pad[_MASK]).all())

    def _real_lengths(self) -> Array:
        """Return each row's length without the positions at its end where every padded input has its padding."""
        charge_memory(3 * max(tensor.size for tensor in self._padded.values()))
        is_real = np.zeros((self._rows, self._length), bool)
        for name, tensor in self._padded.items():
            differs = tensor != np.asarray(self._rules.pad[name], tensor.dtype)
            is_real |= differs.any(tuple(range(2, tensor.ndim)))
        # A row of nothing but padding comes out at its full length, since a model may not take an empty one.
        lengths: Array = self._length - is_real[:, ::-1].argmax(1)
        return lengths

    def _parts_by_length(self, lengths: Array) -> Iterator[Part]:
        order = np.argsort(lengths, kind="stable")
        ascending = lengths[order]
        distinct, counts = np.unique(ascending, return_counts=True)
        first = 0
        for end in self._rules.cost.cheapest_groups(distinct, counts):
            longest = int(distinct[end - 1])
            stop = int(np.searchsorted(ascending, longest, "right"))
            step = self._rules.rows_per_run(longest)
            for at in range(first, stop, step):
                rows = order[at : min(at + step, stop)]
                yield Part(rows, len(rows), int(lengths[rows[-1]]))
            first = stop

    def waves(self, max_positions: int) -> Iterator[list[Part]]:
        """Yield the parts in order, in groups that are queued together. Each has at least one."""
        wave: list[Part] = []
        positions = 0
        for part in self.parts:
            own = part.row_count * (part.length or self._length or 1)
            if wave and positions + own > max_positions:
                yield wave
                wave = []
                positions = 0
            wave.append(part)
            positions += own
        yield wave

    def cutting_cost(self, part: Part) -> Cost:
        tensors = self._stacked.values()
        nbytes = sum(tensor.nbytes for tensor in tensors) // self._rows * part.row_count
        return Cost(2 * nbytes, may_wait=any(map(device_of, tensors)))

    def joining_cost(self, results: Sequence[Mapping[str, Array]]) -> Cost:
        longest = results[0].values()
        nbytes = sum(tensor.nbytes for tensor in longest) // self.parts[0].row_count * self._rows
        return Cost(2 * nbytes, may_wait=any(map(device_of, longest)))

    def inputs_of(self, part: Part) -> dict[str, Array]:
        inputs = dict(self._inputs)
        for name, tensor in self._stacked.items():
            if isinstance(part.rows, slice):
                inputs[name] = part_of(tensor, (part.rows, *[slice(None)] * (tensor.ndim - 1)))
            else:
                inputs[name] = (tensor[:, : part.length] if name in self._padded else tensor)[part.rows]
                charge_memory(inputs[name].nbytes)
        return inputs

    def _full_shape(self, name: str, part: Part, output: Array) -> tuple[int, ...]:
        cut_axes = [] if part.length is None else self._rules.trimmed_axes[name]
        sizes = [self._length if axis in cut_axes else size for axis, size in enumerate(output.shape)]
        return self._rows, *sizes[1:]

    def join(self, results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
        """Return the request's outputs. Those with the padded axis hold zeros where padding was cut out."""
        for part, outputs in zip(self.parts, results, strict=True):
            self._rules.check_outputs(outputs, part.row_count, part.length)
        return {name: self._joined(name, [outputs[name] for outputs in results]) for name in results[0]}

    def _joined(self, name: str, pieces: Sequence[Array]) -> Array:
        shapes = {self._full_shape(name, part, piece) for part, piece in zip(self.parts, pieces, strict=True)}
        if len(shapes) > 1:
            raise NotBatchedError
        shape = shapes.pop()
        dtype = pieces[0].dtype
        if not device_of(pieces[0]):
            charge_memory(math.prod(shape) * dtype.itemsize)
        if self.parts[0].length is None:
            return stack(pieces, shape, None)
        joined = np.full(shape, b"", dtype) if dtype == BYTES else np.zeros(shape, dtype)
        for part, piece in zip(self.parts, pieces, strict=True):
            joined[(part.rows, *map(slice, piece.shape[1:]))] = on_host(piece)
        return joined
