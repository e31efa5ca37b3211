"""The ops that reduce runs of rows: the segment ops, `embedding_bag`, and scatters that add.

Rows are brought into runs by a sort, not added by atomics, so that every run of an op gives the same bits.
"""

from typing import Any, NamedTuple

from opserve_kernels._cuda import elementwise
from opserve_kernels._cuda.card import Card, card_of
from opserve_kernels._cuda.geometry import Indices, as_indices, pack_length, power_of_two
from opserve_kernels._cuda.indexing import Coordinates, gathered
from opserve_kernels._cuda.maps import Step, converted, mapped
from opserve_kernels._cuda.programs import C_TYPES, WARP
from opserve_kernels._cuda.reduce import TOTAL_BYTES, fold_name
from opserve_kernels._cuda.sorting import Sorted, first_positions, sort
from opserve_kernels._datatypes import UINT8, working_type
from opserve_kernels._placement import DeviceTensor

_FILE = "runs.cu"
_FAN = 128  # These two are as in runs.cu.
_LONG_RUN = 2 * _FAN
_ROWS_PER_LANE = 4


class Runs(NamedTuple):
    """The fields of `Runs`."""

    in_order: Sorted
    starts: Indices
    start_count: int
    regular_length: int
    item_count: int


class Rows(NamedTuple):
    """The fields of `Rows`."""

    x: DeviceTensor
    weights: DeviceTensor | None
    indices: Indices
    row_count: int
    width: int
    positions: int = 1
    has_padding: bool = False
    padding: int = 0


class _Folder:
    """The fields of `Folder`. Making one starts the kernels that fill its levels of partial results."""

    def __init__(self, card: Card, fold: str, runs: Runs, rows: Rows) -> None:
        self._card = card
        self.pack_length = pack_length(rows.x, rows.width)
        self.packs = rows.positions * rows.width // self.pack_length
        self._kernel = f"FoldRuns<{fold}, {self.pack_length}>"
        block_counts = [runs.item_count]
        while block_counts[-1] > _LONG_RUN and not 0 < runs.regular_length <= _LONG_RUN:
            block_counts.append(block_counts[-1] // _FAN)
        partial_bytes = (self.pack_length + 1) * TOTAL_BYTES
        partials = card.empty(UINT8, (sum(block_counts[1:]), self.packs, partial_bytes))
        self.fields: tuple[Any, ...] = runs, rows, partials, len(block_counts) - 1
        for level, blocks in enumerate(block_counts[1:], 1):
            self.fold(None, level, blocks, _FAN)

    def fold(self, out: DeviceTensor | None, level: int, outputs: int, usual_length: int) -> None:
        # Several lanes share a run only where the rows are too narrow to give a warp neighbouring addresses.
        lanes = power_of_two(min(usual_length // _ROWS_PER_LANE, WARP // self.packs))
        self._card.launch(_FILE, self._kernel, outputs * self.packs * lanes, self.fields, out, level, outputs, lanes)


def _fold_runs(mode: str, out: DeviceTensor, runs: Runs, rows: Rows) -> None:
    folder = _Folder(card_of(out), fold_name(mode.title(), rows.x.dtype, out.dtype), runs, rows)
    folder.fold(out, 0, len(out), runs.item_count // len(out))


def _runs_of(ids: DeviceTensor, segments: int) -> Runs:
    in_order = sort(ids, segments)
    return Runs(in_order, as_indices(first_positions(ids, in_order, segments)), segments, 0, ids.size)


def _rows_of(data: DeviceTensor) -> Rows:
    return Rows(data, None, Indices(), len(data), data.size // len(data))


def segment(mode: str, out: DeviceTensor, data: DeviceTensor, segment_ids: DeviceTensor) -> None:
    _fold_runs(mode, out, _runs_of(segment_ids, len(out)), _rows_of(data))


def segment_softmax(out: DeviceTensor, data: DeviceTensor, segment_ids: DeviceTensor) -> None:
    # Ids may be of any size, so each is replaced by the number of the ids that are lower.
    ranks = first_positions(segment_ids, sort(segment_ids), segment_ids)
    runs = _runs_of(ranks, len(data))

    def of_own_segment(mode: str, values: DeviceTensor) -> DeviceTensor:
        folded = card_of(out).empty(values.dtype, values.shape)
        _fold_runs(mode, folded, runs, _rows_of(values))
        return gathered(folded, ranks)

    values = converted(data, working_type(data.dtype))
    shifted = mapped(Step("On<Subtract>"), values.dtype, values, of_own_segment("max", values))
    terms = mapped(Step("On<Exp>"), values.dtype, shifted)
    elementwise.binary("Divide", out, terms, of_own_segment("sum", terms))


def embedding_bag(
    out: DeviceTensor,
    x: DeviceTensor,
    indices: DeviceTensor,
    mode: str,
    padding_idx: int | None = None,
    segment_ids: DeviceTensor | None = None,
    offsets: DeviceTensor | None = None,
    weights: DeviceTensor | None = None,
) -> None:
    if segment_ids is not None:
        runs = _runs_of(segment_ids, len(out))
    elif offsets is not None:
        runs = Runs(Sorted(), as_indices(offsets), offsets.size, 0, len(indices))
    else:
        runs = Runs(Sorted(), Indices(), len(indices), indices.shape[1], indices.size)
    positions = indices.size // runs.item_count
    width = out.size // (len(out) * positions)
    rows = Rows(x, weights, as_indices(indices), len(x), width, positions, padding_idx is not None, padding_idx or 0)
    _fold_runs(mode, out, runs, rows)


def _add_updates(out: DeviceTensor, index: DeviceTensor, updates: DeviceTensor) -> None:
    card = card_of(out)
    coordinates = Coordinates(index, out.shape)
    count = coordinates.count
    if not count:
        return
    runs = Runs(sort(coordinates.row_numbers(), coordinates.rows), Indices(), 0, 0, count)
    rows = _rows_of(updates.reshape(count, coordinates.row_length))
    folder = _Folder(card, fold_name("Sum", out.dtype, out.dtype), runs, rows)
    kernel = f"AddRuns<{C_TYPES[out.dtype]}, {folder.pack_length}>"
    card.launch(_FILE, kernel, count * folder.packs, folder.fields, out)


def scatter_nd(out: DeviceTensor, index: DeviceTensor, updates: DeviceTensor) -> None:
    card_of(out).driver.fill(out.allocation.address, 0, out.nbytes)
    _add_updates(out, index, updates)


def scatter_nd_add(out: DeviceTensor, x: DeviceTensor, index: DeviceTensor, updates: DeviceTensor) -> None:
    card_of(out).copy(out, x)
    _add_updates(out, index, updates)
