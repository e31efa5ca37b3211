"""Finds each column's type and spelling from all of its values, and then reads the rows by those."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opserve._cli.table_files import spellings
from opserve._cli.table_files.arrow_values import MOMENTS, first_true, is_text, simplified, to_tensor, type_of
from opserve._cli.table_files.batches import BadValueError, Batch, BatchFile
from opserve._cli.table_files.rows import MICROSECONDS_IN, Choice, Piece
from opserve._cli.table_files.spellings import AS_IT_IS, BOOLEANS, DATES, LISTS, NUMBERS, SPELLINGS, Spelling
from opserve._storage.formats.table_schema import TIMESTAMP, ColumnType
from opserve_kernels._api import INEXACT, NAMES, Array, show

_MOST = 2 / 3
_INEXACT = {NAMES[dtype] for dtype in INEXACT}


def _is_number(column: ColumnType) -> bool:
    return not (column.is_text or column.is_timestamp or column.datatype == "BOOL")


def _merged(old: ColumnType, new: ColumnType) -> ColumnType:
    """Return a type that holds the values of both. A number that it would change is refused when it is written."""
    is_numeric = _is_number(old) and _is_number(new)
    if old.declared_shape != new.declared_shape or not (is_numeric or old.datatype == new.datatype):
        raise BadValueError(0, f"and those after it are {new}, but earlier ones are {old}")
    if old.datatype == new.datatype:
        return old
    is_integer = old.dtype.kind in "iu" and new.dtype.kind in "iu"
    promoted = np.promote_types(old.dtype, new.dtype)
    return old._replace(datatype="UINT64" if is_integer and promoted.kind == "f" else NAMES[promoted])


def _spellings_for(choice: Choice | None, file: BatchFile, is_key: bool) -> list[Spelling]:
    """Return the spellings that a column's text may have, the likeliest first."""
    if choice is None:
        guessed = [each for each in SPELLINGS if each.kind in file.guessed_kinds]
        return [*(each for each in guessed if each.kind == NUMBERS or not is_key), AS_IT_IS]
    if choice.existing and choice.existing.declared_shape:
        kinds = [LISTS]
    elif choice.datatype == "BYTES":
        return [AS_IT_IS]
    elif choice.datatype == TIMESTAMP:
        kinds = [NUMBERS] if choice.spelling in MICROSECONDS_IN else [DATES]
    else:
        kinds = [BOOLEANS if choice.datatype == "BOOL" else NUMBERS, *(() if choice.existing else [LISTS])]
    fitting = [each for each in (spellings.ANY_BOOLEANS, *SPELLINGS[1:]) if each.kind in kinds]
    return [each for each in fitting if choice.spelling and each.name == choice.spelling] or fitting


class _Column:
    def __init__(self, name: str, choice: Choice | None, file: BatchFile, is_key: bool) -> None:
        self._name = name
        self._choice = choice
        self._is_key = is_key
        self._may_group_by_points = file.may_group_by_points
        self._is_nullable = name in file.nullable
        # Each spelling that has fitted so far has the type that it gave, and whether it met a missing value.
        self._fitting: dict[Spelling, ColumnType | None] = dict.fromkeys(_spellings_for(choice, file, is_key))
        self._has_gaps: set[Spelling] = set()
        self._failures: dict[str, tuple[int, str]] = {}  # Each kind has how far its best spelling got, and why.
        self._ambiguities: dict[str, str] = {}
        self._looks = Counter[str]()
        self._text_count = 0
        self._spelling = AS_IT_IS
        self._type = ColumnType("BYTES")

    def _problem(self, batch: Batch, position: int, problem: object) -> str:
        if not batch.numbers:
            return f"the column {self._name!r} {problem}"
        return f"in {batch.unit} {batch.numbers[position]}, {self._name!r} {problem}"

    def _values(self, batch: Batch) -> Any:
        values = batch.columns.get(self._name)
        if values is None:
            return pa.nulls(len(batch.numbers))
        if pa.types.is_decimal(values.type) and self._choice and self._choice.datatype == "BYTES":
            return values.cast(pa.string())
        return simplified(values, may_round=self._choice is not None)

    def _trimmed(self, texts: Any) -> Any:
        existing = self._choice and self._choice.existing
        takes_nan = bool(existing and existing.datatype in _INEXACT and not existing.nullable)
        return spellings.trimmed(texts.cast(pa.string()), takes_nan)

    def _with_chosen_kind(self, values: Any) -> Any:
        """Turn numbers into the dates or the text that the column is to hold."""
        choice = self._choice
        found = None if choice is None else type_of(values)
        if choice is None or found is None or found.declared_shape:
            return values
        if choice.datatype == "BYTES" and not found.is_text:
            return values.cast(pa.string())
        if found.is_timestamp and choice.datatype != TIMESTAMP:
            raise BadValueError(0, f"is a date, but the column is {choice.datatype}")
        if choice.datatype != TIMESTAMP or found.is_timestamp or values.null_count == len(values):
            return values
        if choice.spelling not in MICROSECONDS_IN:
            raise BadValueError(
                first_true(values.is_valid()),
                f"is a number; say what it counts, as with --column {self._name}=TIMESTAMP:s, :ms, :us or :ns",
            )
        factor = MICROSECONDS_IN[choice.spelling]
        if pa.types.is_floating(values.type):
            return pc.round(pc.multiply(values.cast(pa.float64()), factor)).cast(pa.int64()).cast(MOMENTS)
        return simplified(values.cast(pa.int64()).cast(pa.timestamp(choice.spelling)), may_round=True)

    def _note_looks(self, texts: Any) -> None:
        self._text_count += len(texts) - texts.null_count
        for kind, pattern in spellings.LOOKS.items():
            self._looks[kind] += pc.sum(pc.match_substring_regex(texts, pattern), min_count=0).as_py()
        if pc.any(pc.match_substring_regex(texts, spellings.IDENTIFIER)).as_py():
            self._fitting = {AS_IT_IS: self._fitting[AS_IT_IS]} if AS_IT_IS in self._fitting else self._fitting
            self._failures.pop(NUMBERS, None)

    def _note_ambiguity(self, batch: Batch, texts: Any, read: Mapping[Spelling, Any], kind: str) -> None:
        rivals = [each for each in read if each.kind == kind]
        if len(rivals) == 2 and kind not in self._ambiguities:
            first, second = (
                read[each].cast(pa.float64() if kind == NUMBERS else MOMENTS, safe=False) for each in rivals
            )
            differs = pc.and_(pc.not_equal(first, second), pc.equal(first, first))
            if kind == NUMBERS and not self._may_group_by_points:
                differs = pc.and_(differs, pc.match_substring(texts, ","))
            position = first_true(differs)
            if position >= 0:
                self._ambiguities[kind] = self._problem(batch, position, f"is {show(texts[position].as_py())}")

    def _see(self, batch: Batch) -> None:
        values = self._values(batch)
        texts = None
        if is_text(values.type) and any(each is not AS_IT_IS for each in self._fitting):
            texts = self._trimmed(values)
            if self._choice is None:
                self._note_looks(texts)
        elif is_text(values.type) and self._failures:  # Whether a value was a mistake depends on all the others.
            self._note_looks(self._trimmed(values))
        read = {}
        for spelling, old in list(self._fitting.items()):
            try:
                is_spelled = texts is not None and spelling is not AS_IT_IS
                read[spelling] = spelling.read(texts) if is_spelled else values
                new = type_of(self._with_chosen_kind(read[spelling]))
                self._fitting[spelling] = _merged(old, new) if old and new else old or new
                if read[spelling].null_count:
                    self._has_gaps.add(spelling)
            except (BadValueError, TypeError) as error:
                if len(self._fitting) == 1 and not self._failures:
                    raise
                self._note_failure(batch, spelling, error)
                read.pop(spelling, None)
        if not self._fitting:
            _, furthest = max(self._failures.values(), key=lambda failure: failure[0])
            raise ValueError(furthest + self._way_out())
        for kind in (NUMBERS, DATES) if texts is not None else ():
            self._note_ambiguity(batch, texts, read, kind)

    def _note_failure(self, batch: Batch, spelling: Spelling, error: Exception) -> None:
        del self._fitting[spelling]
        position = getattr(error, "position", 0)
        failure = batch.numbers[position], self._problem(batch, position, error)
        self._failures[spelling.kind] = max(failure, self._failures.get(spelling.kind, failure))

    def _way_out(self) -> str:
        return "" if self._choice or self._is_key else f"; --skip {self._name} leaves that column out"

    def see(self, batch: Batch) -> None:
        try:
            self._see(batch)
        except BadValueError as error:
            raise ValueError(self._problem(batch, error.position, error) + self._way_out()) from None
        except (TypeError, pa.ArrowException) as error:
            raise ValueError(f"the column {self._name!r} cannot be loaded: {error}{self._way_out()}") from None

    def _check_unambiguous(self, spelling: Spelling) -> None:
        rivals = [each.name for each in self._fitting if each.kind == spelling.kind]
        if len(rivals) > 1 and spelling.kind in self._ambiguities:
            datatype = self._choice.datatype if self._choice else TIMESTAMP if spelling.kind == DATES else "FP64"
            raise ValueError(
                f"{self._ambiguities[spelling.kind]}, which can be read in two ways;"
                f" add --column {self._name}={datatype}:{rivals[0]} or {self._name}={datatype}:{rivals[1]}"
            )

    def _check_meant_as_text(self) -> None:
        for kind, count in self._looks.items():
            if kind in self._failures and count >= _MOST * self._text_count:
                _, problem = self._failures[kind]
                raise ValueError(f"{problem}, as most of its values are; mend that, or add --column {self._name}=BYTES")

    def settle(self) -> ColumnType:
        """Choose the spelling, and return the type of what it gives."""
        spelling = next(iter(self._fitting))
        if AS_IT_IS in self._fitting and not self._text_count:
            spelling = AS_IT_IS
        found = self._fitting[spelling]
        if spelling is AS_IT_IS and self._text_count:
            self._check_meant_as_text()
        self._check_unambiguous(spelling)
        choice = self._choice
        found = found or (choice and choice.existing) or ColumnType(choice.datatype if choice else "BYTES")
        is_nullable = (self._is_nullable or spelling in self._has_gaps) and not found.declared_shape
        self._spelling = spelling
        self._type = found._replace(nullable=is_nullable)
        return self._type

    def read(self, batch: Batch) -> tuple[Array, Array | None]:
        try:
            values = self._values(batch)
            if is_text(values.type) and self._spelling is not AS_IT_IS:
                values = self._spelling.read(self._trimmed(values))
            return to_tensor(self._with_chosen_kind(values), self._type)
        except BadValueError as error:
            raise ValueError(self._problem(batch, error.position, error) + self._way_out()) from None


class SurveyedRows:
    def __init__(self, file: BatchFile) -> None:
        self.names = file.names
        self._file = file
        self._choices: Mapping[str, Choice | None] = {}
        self._columns: dict[str, _Column] = {}

    def survey(self, choices: Mapping[str, Choice | None], key: str) -> dict[str, ColumnType]:
        self._choices = choices
        self._columns = {name: _Column(name, choice, self._file, name == key) for name, choice in choices.items()}
        for batch in self._file.batches(choices):
            for column in self._columns.values():
                column.see(batch)
        return {name: column.settle() for name, column in self._columns.items()}

    def pieces(self) -> Iterator[Piece]:
        for batch in self._file.batches(self._choices):
            if not batch.numbers:
                continue
            piece = Piece({}, {}, batch.unit, batch.numbers)
            for name, column in self._columns.items():
                piece.values[name], valid = column.read(batch)
                if valid is not None:
                    piece.valid[name] = valid
            yield piece
