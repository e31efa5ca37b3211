"""What `opserve get` and `opserve put` share: the kinds of file, read in pieces, and the progress bar."""

import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from opserve._storage.formats.safetensors import read_entries, span_of
from opserve_client._wire.tensors import from_bytes
from opserve_kernels._api import Array, TensorSpec

NPY = ".npy"
SAFETENSORS = ".safetensors"
PARQUET = (".parquet", ".parq", ".pq")
CSV = (".csv", ".tsv", ".txt")
JSON_LINES = (".jsonl", ".ndjson", ".json")
_PIECE_BYTES = 1 << 22
table_option = click.option("--table", "is_table", is_flag=True, help="NAME is a keyed table, and not a tensor.")


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], object]]:
    """Yield a function that takes how much is done, and of what total."""
    with click.progressbar(length=1000, label=label) as bar:
        yield lambda done, total: bar.update(1000 * done // max(total, 1) - bar.pos)


class SafetensorsFile:
    """A file's tensors, which are mapped and not read."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        entries, start = read_entries(self._data)
        self._spans = {name: span_of(entry, start) for name, entry in entries.items()}
        self.specs = {name: TensorSpec(span.dtype, span.shape) for name, span in self._spans.items()}
        for name, span in self._spans.items():
            if span.end > len(self._data) or span.end - span.start != self.specs[name].nbytes:
                raise ValueError(f"its tensor {name!r} is cut short, or has the wrong length")

    def tensor(self, name: str) -> Array:
        span = self._spans[name]
        return from_bytes(self._data[span.start : span.end], span.dtype, span.shape)

    def _rows(self, name: str, first: int, count: int) -> Array:
        span = self._spans[name]
        count = min(count, span.shape[0] - first)
        row_bytes = (span.end - span.start) // span.shape[0]
        start = span.start + first * row_bytes
        return from_bytes(self._data[start : start + count * row_bytes], span.dtype, (count, *span.shape[1:]))

    def pieces(self, names: Sequence[str]) -> Iterator[dict[str, Array]]:
        """Yield the same rows of some tensors. They must all have as many."""
        specs = [self.specs[name] for name in names]
        row_bytes = sum(TensorSpec(dtype, shape[1:]).nbytes for dtype, shape in specs)
        rows = max(_PIECE_BYTES // max(row_bytes, 128), 1)
        for first in range(0, specs[0].shape[0], rows):
            yield {name: self._rows(name, first, rows) for name in names}
