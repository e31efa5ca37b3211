"""What loading asks of a file, and what the user may say about its columns."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from opserve._cli.files import SafetensorsFile
from opserve._storage.formats.table_schema import TIMESTAMP, ColumnType
from opserve_client._values import as_datatype
from opserve_kernels._api import INTEGERS, NAMES, Array, show

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
DECIMAL_POINT = "decimal-point"
DECIMAL_COMMA = "decimal-comma"
MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_NULLABLE = "nullable"


class Choice(NamedTuple):
    """The type that a column is to get. It comes from `--column`, or from a table that exists."""

    datatype: str
    spelling: str | None = None
    nullable: bool = False
    existing: ColumnType | None = None


def read_choice(text: str) -> Choice:
    """Read TYPE, which may be followed by :nullable and by a spelling, such as :day-first."""
    given, *words = (word.strip().lower() for word in text.split(":"))
    datatype = TIMESTAMP if given.upper() == TIMESTAMP else as_datatype(given)
    if datatype == TIMESTAMP:
        known = [DAY_FIRST, MONTH_FIRST, *MICROSECONDS_IN]
    else:
        known = [] if datatype in ("BYTES", "BOOL") else [DECIMAL_POINT, DECIMAL_COMMA]
    spellings = [word for word in words if word != _NULLABLE]
    if len(spellings) > 1 or not set(spellings) <= set(known):
        raise ValueError(f"{datatype} may be followed by :{', :'.join([_NULLABLE, *known])}, not {show(text)}")
    return Choice(datatype, spellings[0] if spellings else None, _NULLABLE in words)


class Piece(NamedTuple):
    """Some rows, by the file's names for its columns. A column that lacks values has a mask in `valid`."""

    values: dict[str, Array]
    valid: dict[str, Array]
    unit: str  # A message calls a row by this, "row" or "line", and by its number.
    numbers: Sequence[int]


class Rows(Protocol):
    names: Sequence[str]

    def survey(self, choices: Mapping[str, Choice | None], key: str) -> dict[str, ColumnType]:
        """Find the types of some columns. `pieces` then gives those."""

    def pieces(self) -> Iterator[Piece]: ...


class SafetensorsRows:
    def __init__(self, path: Path) -> None:
        self._file = SafetensorsFile(path)
        self.names: Sequence[str] = list(self._file.specs)
        self._wanted = self.names

    def survey(self, choices: Mapping[str, Choice | None], key: str) -> dict[str, ColumnType]:
        specs = self._file.specs
        key_type, key_shape = specs[key]
        if key_type not in INTEGERS or len(key_shape) != 1:
            raise ValueError(f"the keys must be a vector of integers, not {NAMES[key_type]} {list(key_shape)}")
        types = {}
        for name, choice in choices.items():
            dtype, shape = specs[name]
            if shape[:1] != key_shape:
                raise ValueError(f"there are {key_shape[0]} keys, but the column {name!r} has shape {list(shape)}")
            if choice and choice.spelling:
                raise ValueError(f"it holds numbers, to which :{choice.spelling} does not apply")
            types[name] = ColumnType(NAMES[dtype], shape[1:])
        self._wanted = list(choices)
        return types

    def pieces(self) -> Iterator[Piece]:
        done = 0
        for values in self._file.pieces(self._wanted):
            count = len(next(iter(values.values())))
            yield Piece(values, {}, "row", range(done + 1, done + count + 1))
            done += count
