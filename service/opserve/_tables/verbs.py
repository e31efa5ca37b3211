"""Declares the verbs, which are the operations on a table, and checks what can be checked without the table."""

import json
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from opserve._runtime.errors import NotFoundError
from opserve._storage.formats.table_schema import MAX_COLUMNS
from opserve._tables.filters import FILTER
from opserve_kernels._api import OPS, InvalidArgumentError, Kind, Parameter, show, suggest, word_among

COLUMN_PREFIX = "columns."


@dataclass(frozen=True)
class Verb:
    name: str
    doc: str
    tensors: tuple[str, ...]  # Only the first is required.
    parameters: tuple[Parameter, ...] = ()
    outputs: tuple[str, ...] = ()
    takes_columns: bool = False
    gives_columns: bool = False

    @property
    def writes(self) -> bool:
        return not self.outputs

    def is_tensor(self, name: str) -> bool:
        return name in self.tensors or (self.takes_columns and name.startswith(COLUMN_PREFIX))

    def read_parameters(self, arguments: Mapping[str, Any], pending: Container[str] = ()) -> dict[str, Any]:
        """Check the names, and read the parameters that are not `pending`. A filter's tensors are named $ or @."""
        known = [*self.tensors, *(parameter.name for parameter in self.parameters)]
        for name in arguments:
            if not (name in known or self.is_tensor(name) or name.startswith(("$", "@"))):
                takes = ", ".join(known)
                if self.takes_columns:
                    takes += f", {COLUMN_PREFIX}NAME"
                raise InvalidArgumentError(
                    f"{self.name} has no argument {show(name)} (it takes {takes}){suggest(name, known)}"
                )
        if arguments.get(self.tensors[0]) is None and self.tensors[0] not in pending:
            raise InvalidArgumentError(f"{self.name} needs the tensor {self.tensors[0]!r}")
        values = {}
        for parameter in self.parameters:
            if parameter.name not in pending:
                given = arguments.get(parameter.name)
                values[parameter.name] = parameter.default if given is None else parameter.read(given)
        return values


def _read_name(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(value)
    return value.strip()


def _read_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        if "[" not in value:
            value = [name for name in value.split(",", MAX_COLUMNS) if name.strip()]
        elif value.count("[") == 1:
            value = json.loads(value)
    if not isinstance(value, list | tuple) or len(value) > MAX_COLUMNS:
        raise TypeError(value)
    return tuple(map(_read_name, value))


def _parameter_of(op: str, name: str) -> Parameter:
    return next(parameter for parameter in OPS[op].parameters if parameter.name == name)


_NAME = Kind("name", "a column's name", "str", {"type": "string"}, _read_name)
_NAMES = Kind("names", "a list of columns' names", "", {"type": "array", "items": {"type": "string"}}, _read_names)
_COLUMN = Parameter("column", _NAME, None, "The column. It may be left out where only one fits.")
_COLUMNS = Parameter("columns", _NAMES, None, "The columns to return. Absent: all.")
VERBS = {
    verb.name: verb
    for verb in (
        Verb("upsert", "Set some columns of the keys. The last duplicate wins.", ("keys",), takes_columns=True),
        Verb("add", "Add to some columns of the keys. A new key starts at zero.", ("keys",), takes_columns=True),
        Verb("delete", "Remove the keys. An absent one is no error.", ("keys",)),
        Verb(
            "lookup",
            "The columns of the keys, and whether each was found.",
            ("keys",),
            (_COLUMNS, Parameter("missing", word_among("error", "zero"), "error", "What an absent key gives.")),
            ("found",),
            gives_columns=True,
        ),
        Verb(
            "bag",
            "`embedding_bag` by key.",
            ("keys", "offsets", "weights"),
            (
                _COLUMN,
                _parameter_of("embedding_bag", "mode"),
                Parameter("missing", word_among("error", "skip"), "error", "What an absent key gives."),
            ),
            ("out",),
        ),
        Verb(
            "search",
            "`nearest` over the rows that pass the filter.",
            ("queries",),
            (
                _COLUMN,
                *OPS["nearest"].parameters,
                FILTER,
                replace(_COLUMNS, default=(), doc="The columns to return. Absent: none."),
            ),
            ("keys", "scores"),
            gives_columns=True,
        ),
    )
}


def find_verb(name: str) -> Verb:
    if name not in VERBS:
        raise NotFoundError(f"a table has no verb {show(name)} (it has {', '.join(VERBS)}){suggest(name, VERBS)}")
    return VERBS[name]


def with_flat_columns(verb: Verb, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with a write's {"columns": {NAME: ...}} spelled as columns.NAME."""
    flat = dict(arguments)
    if verb.takes_columns and isinstance(flat.get("columns"), dict):
        for name, value in flat.pop("columns").items():
            if flat.setdefault(COLUMN_PREFIX + name, value) is not value:
                raise InvalidArgumentError(f"the column {show(name)} is given twice")
    return flat
