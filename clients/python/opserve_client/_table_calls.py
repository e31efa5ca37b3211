"""Each call on a keyed table, as a request and a parser for its reply, or as a step of an expression.

A verb is one of a table's operations on rows, such as upsert or search.
"""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

from opserve_client._calls import Call, direct, is_lazy, pipeline
from opserve_client._column_values import ColumnType, column_arguments
from opserve_client._errors import InvalidArgumentError, OpserveError
from opserve_client._filters import escaped, filter_arguments, with_references
from opserve_client._reference import Node, Reference, is_tensor
from opserve_client._transport import Request, Response
from opserve_client._values import as_datatype, as_indices, as_parameter, as_tensor, is_bare_number
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.table_values import COLUMN_PREFIX, GIVEN_PREFIX, KEY, TIMESTAMP, VALID_PREFIX, as_columns
from opserve_client._wire.tensors import WireError, show

T = TypeVar("T")
# A column has a datatype, and the shape of one row's value.
Column: TypeAlias = tuple[Any, Sequence[int]] | tuple[Any, Sequence[int], str]
Columns: TypeAlias = Mapping[str, Column]
Described: TypeAlias = Callable[[dict[str, Any]], T | Call[T]]  # It is given a table's metadata.
NULLABLE = "nullable"
# The other verbs write.
OUTPUTS = {"lookup": ["found"], "bag": ["out"], "search": ["keys", "scores"], "count": ["count"], "scan": ["keys"]}
_POLL_SECONDS = 0.05


def table_path(name: str) -> str:
    return f"/v2/tables/{quote(name, safe='')}"


def _index_path(name: str, column: str) -> str:
    return f"{table_path(name)}/indexes/{quote(column, safe='')}"


def _column_datatype(given: Any) -> str:
    spelled = str(as_parameter("datatype", given)).upper()
    if spelled.startswith((TIMESTAMP, "DATETIME64")):
        return TIMESTAMP
    return "BYTES" if spelled == "STR" else as_datatype(given)


def _column_document(name: str, column: Any) -> Any:
    if isinstance(column, Mapping):
        return dict(column)
    if not (isinstance(column, tuple | list) and len(column) >= 2 and list(column[2:]) in ([], [NULLABLE])):
        raise InvalidArgumentError(
            f'the column {name!r} must be (datatype, shape), as ("FP16", [384]) or ("INT32", [], "{NULLABLE}"),'
            f" not {show(column)}"
        )
    document = {"datatype": _column_datatype(column[0]), "shape": as_parameter("shape", column[1])}
    return document | {NULLABLE: True} if column[2:] else document


def _control(method: str, path: str, document: Any, read: Described[T], delay: float = 0.0) -> Call[T]:
    """Build a call whose reply is the table's metadata."""
    body = [] if document is None else [json.dumps(document).encode()]
    return Call(Request(method, path, body), lambda response: read(parse_object(response.body)), delay=delay)


def create(name: str, columns: Columns, key_datatype: Any, read: Described[T]) -> Call[T]:
    described = {column: _column_document(column, each) for column, each in columns.items()}
    document = {"columns": described, "key_datatype": _column_datatype(key_datatype)}
    return _control("PUT", table_path(name), document, read)


def add_column(name: str, column: str, column_type: Column, read: Described[T]) -> Call[T]:
    return _control("PATCH", table_path(name), {"columns": {column: _column_document(column, column_type)}}, read)


def describe(name: str, read: Described[T]) -> Call[T]:
    return _control("GET", table_path(name), None, read)


def create_index(name: str, column: str, settings: Mapping[str, Any], wait: bool, read: Described[T]) -> Call[T]:
    def when_built(described: dict[str, Any]) -> T | Call[T]:
        index = described.get("indexes", {}).get(column, {"state": "failed", "error": "it has been dropped"})
        if index["state"] == "failed":
            raise OpserveError(f"the index on {column!r} was not built: {index['error']}")
        if index["state"] == "building":
            return _control("GET", table_path(name), None, when_built, _POLL_SECONDS)
        return read(described)

    document = {setting: as_parameter(setting, value) for setting, value in settings.items()}
    return _control("PUT", _index_path(name, column), document, when_built if wait else read)


def drop_index(name: str, column: str, read: Described[T]) -> Call[T]:
    return _control("DELETE", _index_path(name, column), None, read)


def list_tables() -> Call[list[dict[str, Any]]]:
    return Call(Request("GET", "/v2/tables"), lambda response: list(parse_object(response.body)["tables"]))


def drop(name: str, if_version: int | None) -> Call[None]:
    request = direct(table_path(name), {"if_version": if_version}, writes=True)
    return Call(request._replace(method="DELETE"), lambda response: None)


def group_columns(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs, with `columns.NAME` gathered in a dict under "columns", and any `valid.NAME` likewise."""
    grouped: dict[str, Any] = {name: value for name, value in outputs.items() if "." not in name}
    grouped["columns"] = {}
    for output, value in outputs.items():
        group, dot, name = output.partition(".")
        if dot:
            grouped.setdefault(group, {})[name] = value
    return grouped


def _frame_columns(frame: Any) -> dict[str, Any]:
    """Return the columns of a data frame of pandas, Polars or Arrow. The keys may be the index of pandas' frame."""
    names = list(frame.column_names if hasattr(frame, "column_names") else frame.columns)
    if len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"the data frame's columns need distinct names, not {show(names)}")
    columns = {name: frame[name] for name in names}
    if KEY in getattr(getattr(frame, "index", None), "names", ()):
        columns.setdefault(KEY, frame.index.get_level_values(KEY))
    if KEY not in columns:
        raise InvalidArgumentError(f"the data frame has no column {KEY!r}; rename the one that has the keys")
    return columns


def record_tensors(rows: Any) -> dict[str, Any]:
    """Return what an upsert of some dicts or of a data frame gives, by the names of its tensors."""
    given: dict[str, Any] = {}
    if hasattr(rows, "columns"):
        columns = _frame_columns(rows)
        keys = columns.pop(KEY)
    elif isinstance(rows, Mapping | str | bytes):
        raise InvalidArgumentError("rows must be a list of dicts or a data frame; put a lone dict in a list")
    else:
        try:
            keys, columns, given = as_columns(list(rows))
        except WireError as error:
            raise InvalidArgumentError(str(error)) from None
    tensors = {"keys": keys, **{f"{COLUMN_PREFIX}{name}": values for name, values in columns.items()}}
    return tensors | {f"{GIVEN_PREFIX}{name}": mask for name, mask in given.items()}


def _operand(name: str, value: Any) -> Any:
    if is_tensor(value):
        return value
    if name in ("keys", "after", "offsets") and not hasattr(value, "dtype"):
        if isinstance(value, Set):
            value = list(value)
        return as_indices(name, value)
    return as_parameter(name, value) if is_bare_number(value) else as_tensor(name, value)


def verb_arguments(
    tensors: Mapping[str, Any], parameters: Mapping[str, Any], types: Mapping[str, ColumnType]
) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in tensors.items():
        if name.startswith(COLUMN_PREFIX):
            column = name.removeprefix(COLUMN_PREFIX)
            keys = arguments.get("keys")
            key_shape = None if keys is None or is_tensor(keys) else keys.shape
            arguments |= column_arguments(column, value, types.get(column), key_shape)
        elif value is not None:
            arguments[name] = _operand(name, value)
    for name, value in parameters.items():
        if value is None:
            continue
        if name == "filter":
            arguments |= filter_arguments(value, types)
        elif name == "columns" and isinstance(value, str):
            arguments[name] = [each.strip() for each in value.split(",")]
        else:
            arguments[name] = value if is_tensor(value) else escaped(as_parameter(name, value))
    return arguments


def output_names(verb: str, arguments: Mapping[str, Any], types: Mapping[str, ColumnType]) -> list[str]:
    names = list(OUTPUTS.get(verb, ["version"]))
    default_columns = [name for name in types if name != KEY] if verb in ("lookup", "scan") else ()
    for name in arguments.get("columns", default_columns):
        names.append(COLUMN_PREFIX + name)
        if types.get(name, {}).get(NULLABLE):
            names.append(VALID_PREFIX + name)
    return names


def run_verb(node: Node, outputs: Sequence[str], read: Callable[[Response], Any]) -> Call[Any]:
    arguments = node.args
    # Only a pipeline takes an expression, or a handle for a parameter.
    if is_lazy(arguments.values()) or any(is_tensor(arguments.get(name)) for name in ("k", "limit", "filter")):
        request = pipeline({name: Reference(None, node, name) for name in outputs})
    else:
        # A filter's local arrays become inputs, named without the `$`.
        residents = {name: f"@{value.name}" for name, value in arguments.items() if is_tensor(value)}
        given = {name.removeprefix("$"): value for name, value in with_references(arguments, residents).items()}
        request = direct(f"{table_path(node.action['table'])}/{node.action['op']}", given, writes=node.writes)
    return Call(request, read, arguments.values())
