"""Some rows of a file as Arrow arrays. Each kind of file gives these, and `survey` finds their types."""

import io
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TextIO

import pyarrow as pa

from opserve._cli.table_files.rows import Choice

BATCH_BYTES = 1 << 22
MAX_BATCH_ROWS = 1 << 15


class Batch(NamedTuple):
    columns: dict[str, Any]  # A column that none of these rows has may be absent.
    unit: str
    numbers: Sequence[int]


class BatchFile(Protocol):
    names: Sequence[str]
    nullable: Collection[str]  # The file says that these columns are nullable, even if no value is missing.
    # Where a file has no types of its own, a string may stand for one of these kinds of value.
    guessed_kinds: Collection[str]
    # Numbers such as 1.234 are then ambiguous, since such files often come from where the comma is the decimal mark.
    may_group_by_points: bool

    def batches(self, choices: Mapping[str, Choice | None]) -> Iterator[Batch]: ...


class BadValueError(ValueError):
    """One value of an array cannot be read. The caller knows its column and its row."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


def open_text(path: Path) -> TextIO:
    """Open UTF-8 text. A suffix such as .gz is honoured."""
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="")
