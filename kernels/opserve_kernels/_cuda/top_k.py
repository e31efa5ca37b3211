"""`top_k`. Warps keep a small k in their registers, and a large one takes a sort."""

from opserve_kernels._cuda.card import Card, card_of
from opserve_kernels._cuda.geometry import ceil_div, clamp
from opserve_kernels._cuda.moving import transpose
from opserve_kernels._cuda.programs import C_TYPES, WARP
from opserve_kernels._cuda.sorting import order_within_rows, sort_keys
from opserve_kernels._datatypes import INT64, UINT64, Shape
from opserve_kernels._placement import DeviceTensor

MAX_LISTED = 8 * WARP  # A warp's list holds at most this many entries.
_FILE = "top_k.cu"
_BUSY_WARPS = 4096
_MIN_PART_LENGTH = 1024
_SHRINKAGE = 16  # Each pass leaves at most this share of its input.


def slots_for(k: int) -> int:
    """Return how many entries each lane holds."""
    return next(slots for slots in (1, 4, 8) if k <= slots * WARP)


def new_entries(card: Card, rows: int, length: int) -> DeviceTensor:
    """Return a matrix of `Entry`, whose two words are the last axis."""
    return card.empty(UINT64, (rows, length, 2))


def _best_of_parts(x: DeviceTensor, element: str, k: int, largest: bool) -> DeviceTensor:
    rows, length = x.shape[:2]
    parts = clamp(_BUSY_WARPS // rows, 1, length // max(_SHRINKAGE * k, _MIN_PART_LENGTH))
    part_length = ceil_div(length, parts)
    parts = ceil_div(length, part_length)
    card = card_of(x)
    entries = new_entries(card, rows, parts * k)
    kernel = f"BestOfParts<{element}, {slots_for(k)}>"
    flipped_bits = 0 if largest else -1
    card.launch(_FILE, kernel, rows * parts * WARP, entries, x, rows, length, parts, part_length, k, flipped_bits)
    return entries


def best_entries(entries: DeviceTensor, k: int) -> DeviceTensor:
    """Return the k best of each row, in order. A row is made of sorted lists of k entries."""
    while entries.shape[1] > k:
        entries = _best_of_parts(entries, "Entry", k, largest=True)
    return entries


def entries_by_sorting(
    x: DeviceTensor, k: int, largest: bool, keys: DeviceTensor | None = None, labels: DeviceTensor | None = None
) -> DeviceTensor:
    """Return entries for the k best of each row. `keys` has one for each element, and `labels` for each column."""
    card = card_of(x)
    rows, length = x.shape
    order = order_within_rows(sort_keys(x, is_descending=largest))
    entries = new_entries(card, rows, k)
    card.launch(_FILE, "EntriesInOrder", rows * k, entries, keys, labels, order, rows * k, k, length)
    return entries


def top_k(values: DeviceTensor, indices: DeviceTensor, x: DeviceTensor, layout: Shape, largest: bool) -> None:
    card = card_of(x)
    outer, length, inner = layout
    k = values.size // (outer * inner)
    if inner > 1:
        lines = card.empty(x.dtype, (outer, inner, length))
        transpose(lines, x.reshape(layout), (0, 2, 1))
        best_values = card.empty(x.dtype, (outer, inner, k))
        best_indices = card.empty(INT64, (outer, inner, k))
        top_k(best_values, best_indices, lines, (outer * inner, length, 1), largest)
        transpose(values.reshape(outer, k, inner), best_values, (0, 2, 1))
        transpose(indices.reshape(outer, k, inner), best_indices, (0, 2, 1))
        return
    x = x.reshape(outer, length)
    if k <= MAX_LISTED:
        entries = best_entries(_best_of_parts(x, C_TYPES[x.dtype], k, largest), k)
    else:
        entries = entries_by_sorting(x, k, largest)
    card.launch(_FILE, f"WriteBest<{x.itemsize}>", values.size, values, indices, entries, x, values.size, k, length)
