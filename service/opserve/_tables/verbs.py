"""Declares the verbs, which are the operations on a table, and checks what can be checked without the table."""

import json
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from opserve._runtime.errors import NotFoundError
from opserve._storage.formats.table_schema import KEY, MAX_COLUMNS, Schema
from opserve._tables.filters import FILTER
from opserve._tables.references import SIGILS, Guesses, settled, unwrapped
from opserve_client._wire.table_values import COLUMN_PREFIX, GIVEN_PREFIX, VALID_PREFIX
from opserve_kernels._api import BOOLEAN, INTEGER, OPS, InvalidArgumentError, Kind, Parameter, show, suggest, word_among

KEY_ARGUMENTS = ("keys", "after")
_WRITTEN_PREFIXES = (COLUMN_PREFIX, VALID_PREFIX, GIVEN_PREFIX)


@dataclass(frozen=True)
class Verb:
    name: str
    doc: str
    tensors: tuple[str, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    outputs: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # Exactly one of these arguments must be given.
    takes_columns: bool = False
    gives_columns: bool = False

    @property
    def writes(self) -> bool:
        return not self.outputs

    def is_tensor(self, name: str) -> bool:
        return name in self.tensors or (self.takes_columns and name.startswith(_WRITTEN_PREFIXES))

    def _check_names(self, arguments: Mapping[str, Any]) -> None:
        known = [*self.tensors, *(parameter.name for parameter in self.parameters)]
        for name in arguments:
            if not (name in known or self.is_tensor(name) or name.startswith(SIGILS)):
                takes = ", ".join(known)
                if self.takes_columns:
                    takes += f", {COLUMN_PREFIX}NAME"
                raise InvalidArgumentError(
                    f"{self.name} has no argument {show(name)} (it takes {takes}){suggest(name, known)}"
                )

    def read_parameters(self, arguments: Mapping[str, Any], pending: Container[str] = ()) -> dict[str, Any]:
        """Check the names, and read the parameters that are not `pending`. A filter's tensors are named $ or @."""
        self._check_names(arguments)
        present = [name for name in self.needs if arguments.get(name) is not None or name in pending]
        if self.needs and len(present) != 1:
            first, *others = self.needs
            alternatives = "".join(f" or the parameter {name!r}, and only one of them" for name in others)
            raise InvalidArgumentError(f"{self.name} needs the tensor {first!r}{alternatives}")
        values = {}
        for parameter in self.parameters:
            if parameter.name not in pending:
                given = arguments.get(parameter.name)
                values[parameter.name] = parameter.default if given is None else parameter.read(given)
        return values

    def settle(self, arguments: Mapping[str, Any], guesses: Guesses, schema: Schema) -> dict[str, Any]:
        """Return the arguments with each bare string of a tensor taken as text or as a reference, by its column."""
        values = dict(arguments)
        for name, value in arguments.items():
            if (name in guesses or isinstance(value, str | dict)) and self.is_tensor(name):
                column = schema.get(KEY if name in KEY_ARGUMENTS else name.removeprefix(COLUMN_PREFIX))
                is_text = may_be_text(name) and column is not None and column.is_text
                values[name] = settled(value, guesses.get(name), is_text)
        return values


def may_be_text(argument: str) -> bool:
    return argument in KEY_ARGUMENTS or argument.startswith(COLUMN_PREFIX)


def _read_name(value: Any) -> str:
    name = unwrapped(value)
    if not isinstance(name, str):
        raise TypeError(value)
    return name


def _read_names(value: Any) -> tuple[str, ...]:
    if isinstance(value, str) and value.lstrip().startswith("[") and len(value) < _MAX_NAMES_LENGTH:
        with suppress(ValueError, RecursionError):  # A column's own name may start with a bracket.
            value = json.loads(value)
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",", MAX_COLUMNS) if name.strip()]
    if not isinstance(value, list | tuple) or len(value) > MAX_COLUMNS:
        raise TypeError(value)
    return tuple(map(_read_name, value))


def _read_limit(value: Any) -> int:
    limit: int = INTEGER.read(value)
    if limit < 1:
        raise ValueError(value)
    return limit


def _parameter_of(op: str, name: str) -> Parameter:
    return next(parameter for parameter in OPS[op].parameters if parameter.name == name)


_MAX_NAMES_LENGTH = 1 << 18
_NAME = Kind("name", "a column's name", "str", {"type": "string"}, _read_name)
_NAMES = Kind("names", "a list of columns' names", "", {"type": "array", "items": {"type": "string"}}, _read_names)
_COUNT = Kind("integer", "a positive integer", "int", {"type": "integer"}, _read_limit)
_COLUMN = Parameter("column", _NAME, None, "The column. It may be left out where only one fits.")
_COLUMNS = Parameter("columns", _NAMES, None, "The columns to return. Absent: all.")
_IF_ABSENT = Parameter("if_absent", word_among("create", "skip"), "create", "What becomes of a key that is new.")
KEYS_AS_TEXT = Parameter("keys_as_text", BOOLEAN, False, "Give 64-bit keys as strings, which JavaScript needs.")
VERBS = {
    verb.name: verb
    for verb in (
        Verb(
            "upsert",
            "Set some columns of the keys. The last duplicate wins.",
            ("keys",),
            (_IF_ABSENT,),
            needs=("keys",),
            takes_columns=True,
        ),
        Verb(
            "add",
            "Add to some columns of the keys. A new key starts at zero.",
            ("keys",),
            (_IF_ABSENT,),
            needs=("keys",),
            takes_columns=True,
        ),
        Verb(
            "delete",
            "Remove the keys, or the rows that pass the filter. An absent key is no error.",
            ("keys",),
            (FILTER,),
            needs=("keys", "filter"),
        ),
        Verb(
            "lookup",
            "The columns of the keys, and whether each was found.",
            ("keys",),
            (_COLUMNS, Parameter("missing", word_among("error", "zero"), "error", "What an absent key gives.")),
            ("found",),
            needs=("keys",),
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
            needs=("keys",),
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
                Parameter("exact", BOOLEAN, False, "Read every row, even if the column has an index."),
                KEYS_AS_TEXT,
            ),
            ("keys", "scores"),
            needs=("queries",),
            gives_columns=True,
        ),
        Verb("count", "The number of rows that pass the filter.", (), (FILTER,), ("count",)),
        Verb(
            "scan",
            "A page of the rows that pass the filter, in the order of their keys.",
            ("after",),
            (FILTER, _COLUMNS, Parameter("limit", _COUNT, 1000, "The most rows in the page."), KEYS_AS_TEXT),
            ("keys",),
            gives_columns=True,
        ),
    )
}


def find_verb(name: str) -> Verb:
    if name not in VERBS:
        raise NotFoundError(f"a table has no verb {show(name)} (it has {', '.join(VERBS)}){suggest(name, VERBS)}")
    return VERBS[name]


def with_flat_columns(verb: Verb, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with a write's {"columns": {NAME: ...}} spelled as columns.NAME, and `valid` likewise."""
    flat = dict(arguments)
    for prefix in _WRITTEN_PREFIXES if verb.takes_columns else ():
        group = prefix.removesuffix(".")
        if isinstance(flat.get(group), dict):
            for name, value in flat.pop(group).items():
                if flat.setdefault(prefix + name, value) is not value:
                    raise InvalidArgumentError(f"the column {show(name)} is given twice")
    return flat
