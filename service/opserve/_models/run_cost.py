"""What a run of a model costs on its device. That decides how rows of different lengths are grouped."""

from typing import NamedTuple

import numpy as np

from opserve_kernels._api import Array


class _Device(NamedTuple):
    reading_positions: int  # Reading the weights, which every run does, takes as long as computing this many positions.
    starting_bytes: float  # Starting a run takes as long as one position of a model with this many bytes of weights.
    max_overhead: int  # Weights say little about the work of a model that has hardly any.
    max_positions: int


_CPU = _Device(reading_positions=10, starting_bytes=1.5e8, max_overhead=64, max_positions=1024)
# These follow from a GPU's data sheet and the time to launch a kernel. They have not been measured.
_GPU = _Device(reading_positions=150, starting_bytes=1e11, max_overhead=4096, max_positions=32768)


class RunCost(NamedTuple):
    """A run costs its positions, which are its rows times its padded length, plus `overhead` more."""

    overhead: int
    max_positions: int  # A larger run is no faster for each position, but takes more memory and keeps others waiting.

    @classmethod
    def of(cls, weight_bytes: int, on_gpu: bool) -> "RunCost":
        device = _GPU if on_gpu else _CPU
        overhead = device.reading_positions + device.starting_bytes / max(weight_bytes, 1)
        return cls(min(round(overhead), device.max_overhead), device.max_positions)

    def cheapest_groups(self, lengths: Array, counts: Array) -> list[int]:
        """Group distinct, ascending lengths, of which there are `counts` rows each. Return where each group ends."""
        rows_before = np.concatenate([[0], np.cumsum(counts)])
        least = np.zeros(len(lengths) + 1)  # Item `end` is the least cost of all the lengths before `end`.
        last_start = [0]
        for end, length in enumerate(lengths.tolist(), 1):
            rows = rows_before[end] - rows_before[:end]
            costs = least[:end] + rows * length + self.overhead
            last_start.append(int(costs.argmin()))
            least[end] = costs[last_start[end]]
        ends = []
        end = len(lengths)
        while end:
            ends.append(end)
            end = last_start[end]
        return ends[::-1]
