"""CSV, as programs and spreadsheets write it. The header is the first line that has the keys' name.

Python's reader is used, since PyArrow's takes all the lines after an unclosed quote for one value, without a word.
"""

import csv
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from opserve._cli.table_files.batches import BATCH_BYTES, MAX_BATCH_ROWS, Batch, open_text
from opserve._cli.table_files.rows import Choice
from opserve._cli.table_files.spellings import KINDS
from opserve._storage.formats.table_schema import MAX_ROW_BYTES
from opserve_kernels._api import show

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE = 100


def _split(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _filled(line: str, delimiter: str) -> int:
    return sum(map(bool, _split(line, delimiter)))


def _find_header(lines: list[str], key: str) -> tuple[int, str]:
    """Return the header's position and its delimiter. Lines above it must have fewer cells, as a title does."""
    for at, line in enumerate(lines):
        for delimiter in sorted(_DELIMITERS, key=lambda each: -len(_split(line, each))):
            names = [name.casefold() for name in _split(line, delimiter)]
            widest_above = max((_filled(above, delimiter) for above in lines[:at]), default=0)
            if key.casefold() in names and widest_above < _filled(line, delimiter):
                return at, delimiter
    widest = max((_split(line, each) for line in lines[:5] for each in _DELIMITERS), key=len, default=[])
    if not any(widest):
        raise ValueError("it is empty")
    raise ValueError(
        f"its header has no column {key!r}; say with --key which of {', '.join(widest)[:500]} has the keys"
    )


class CsvFile:
    nullable = ()
    guessed_kinds = KINDS

    def __init__(self, path: Path, key: str) -> None:
        csv.field_size_limit(MAX_ROW_BYTES)
        self._path = path
        with open_text(path) as file:
            lines = list(itertools.islice(file, _MAX_LINES_ABOVE))
        self._header_at, self._delimiter = _find_header(lines, key)
        header = lines[self._header_at]
        self._is_padded = self._delimiter + " " in header
        self._header = _split(header, self._delimiter)
        self.names = [name for name in self._header if name]
        self.may_group_by_points = self._delimiter == ";"

    def _check(self, cells: list[str], line: int) -> None:
        """Refuse a value that has no name. Only the first may lack one, as pandas' index does."""
        if len(cells) < len(self._header) and any(self._header[len(cells) :]):
            raise ValueError(f"line {line} has {len(cells)} values, but the header has {len(self._header)}")
        for cell, name in itertools.zip_longest(cells[1:], self._header[1:], fillvalue=""):
            if cell.strip() and not name:
                raise ValueError(
                    f"line {line} has the value {show(cell)} under no name;"
                    f" a value with a {self._delimiter!r} in it needs double quotes around it"
                )

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        is_all_named = all(self._header[1:])
        with open_text(self._path) as file:
            body = itertools.islice(file, self._header_at + 1, None)
            reader = csv.reader(body, delimiter=self._delimiter, skipinitialspace=self._is_padded, strict=True)
            line = self._header_at + 2
            try:
                for cells in reader:
                    if self._is_padded:
                        cells = [cell.strip() for cell in cells]
                    if cells != self._header and any(map(str.strip, cells)):  # Joined files repeat the header.
                        if not (is_all_named and len(cells) == len(self._header)):
                            self._check(cells, line)
                        yield line, cells
                    line = self._header_at + 2 + reader.line_num
            except csv.Error as error:
                raise ValueError(f"the quotes are wrong in the row that starts on line {line}: {error}") from None

    def batches(self, choices: Mapping[str, Choice | None]) -> Iterator[Batch]:
        positions = {name: self._header.index(name) for name in choices}
        remaining = self._rows()
        while True:
            lines = []
            rows = []
            size = 0
            for line, cells in itertools.islice(remaining, MAX_BATCH_ROWS):
                lines.append(line)
                rows.append(cells)
                size += sum(map(len, cells))
                if size > BATCH_BYTES:
                    break
            if not rows:
                return
            columns = {name: pa.array([row[at] or None for row in rows], pa.string()) for name, at in positions.items()}
            yield Batch(columns, "line", lines)
