"""JSON Lines: an object on each line. A member of a nested object becomes a column such as `meta.source`.

Python's reader is used, since PyArrow's rounds integers past INT64, and fixes the types by a file's first lines.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from opserve._cli.table_files.batches import BATCH_BYTES, MAX_BATCH_ROWS, Batch, open_text
from opserve._cli.table_files.rows import Choice
from opserve._cli.table_files.spellings import DATES
from opserve._storage.formats.table_schema import MAX_COLUMNS
from opserve_kernels._api import show

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # JSON has these numbers only as strings.
_MAX_NAMES = 16 * MAX_COLUMNS
_REFUSALS = (pa.ArrowException, OverflowError, UnicodeError)


def _flat_members(record: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flat_members(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _without_repeats(members: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    record = {}
    for name, value in members:
        if name in record:
            raise ValueError(f"it has {show(name)} twice")
        record[name] = value
    return record


def _with_floats(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_with_floats, value)]
    return float(value) if value in _NOT_FINITE else value


def _kinds_in(value: Any) -> set[type]:
    if isinstance(value, list):
        return set().union(*map(_kinds_in, value))
    return {type(value)}


def _as_array(name: str, values: list[Any], choice: Choice | None) -> Any:
    wants_numbers = choice is not None and choice.datatype != "BYTES"
    with suppress(*_REFUSALS):
        array = pa.array(values)
        if not (wants_numbers and pa.types.is_list(array.type) and pa.types.is_string(array.type.value_type)):
            return array
    if float not in _kinds_in(values):  # A cast would cut a fraction off.
        with suppress(*_REFUSALS):
            return pa.array(values, pa.uint64())
    if choice is None or wants_numbers:
        with suppress(*_REFUSALS):
            return pa.array(_with_floats(values))
    if choice is not None and not any(isinstance(value, list) for value in values):
        with suppress(*_REFUSALS):
            return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])
    examples = {frozenset(_kinds_in(value)): value for value in values if value is not None}
    raise ValueError(
        f"the column {name!r} has values that no one type holds, such as {' and '.join(map(show, examples.values()))};"
        f" pick a type, as with --column {name}=BYTES, or --skip it"
    )


class JsonLinesFile:
    nullable = ()
    guessed_kinds = (DATES,)
    may_group_by_points = False

    def __init__(self, path: Path) -> None:
        self._path = path
        has_value: dict[str, bool] = {}
        for line, _, record in self._records():
            for name, value in record.items():
                has_value[name] = has_value.get(name) or value is not None
            if len(has_value) > _MAX_NAMES:
                raise ValueError(
                    f"by line {line} it has over {_MAX_NAMES} names, and a table has {MAX_COLUMNS} columns"
                )
        # A null in place of a nested object is no column of its own.
        parents = {name.rpartition(".")[0] for name in has_value}
        self.names = [name for name in has_value if has_value[name] or name not in parents]
        if not self.names:
            raise ValueError("it is empty")

    def _records(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Yield each line's number, its length and its record."""
        with open_text(self._path) as file:
            for line, text in enumerate(file, 1):
                if text.isspace():
                    continue
                try:
                    record = json.loads(text, object_pairs_hook=_without_repeats)
                    if not isinstance(record, dict):
                        raise ValueError(f"it is {show(record)}")
                    flat = _without_repeats(_flat_members(record))
                except (ValueError, RecursionError) as error:
                    is_syntax = isinstance(error, json.JSONDecodeError)
                    problem = str(error).replace("line 1 column", "column") if is_syntax else error
                    raise ValueError(f"each line must be one JSON object, and line {line} is not: {problem}") from None
                yield line, len(text), flat

    def batches(self, choices: Mapping[str, Choice | None]) -> Iterator[Batch]:
        remaining = self._records()
        while True:
            lines = []
            records = []
            size = 0
            for line, length, record in remaining:
                lines.append(line)
                records.append(record)
                size += length
                if size > BATCH_BYTES or len(lines) == MAX_BATCH_ROWS:
                    break
            if not records:
                return
            columns = {name: [record.get(name) for record in records] for name in choices}
            yield Batch({name: _as_array(name, each, choices[name]) for name, each in columns.items()}, "line", lines)
