"""Each call on a keyed table, as a request and a parser for its reply, or as a step of an expression.

A verb is one of a table's operations on rows: upsert, add, delete, lookup, bag or search.
"""

import json
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, TypeAlias, TypeVar
from urllib.parse import quote

from opserve_client._calls import Call, direct, is_lazy, outputs_of, pipeline, response_parameters
from opserve_client._errors import InvalidArgumentError
from opserve_client._pipelines import with_filter_values
from opserve_client._reference import Node, Reference, is_tensor
from opserve_client._transport import Request, Response
from opserve_client._values import as_datatype, as_indices, as_parameter, as_tensor, is_bare_number
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import show

T = TypeVar("T")
Columns: TypeAlias = Mapping[str, tuple[Any, Sequence[int]]]  # Each has a datatype, and the shape of one row's value.
Filter: TypeAlias = Sequence[Sequence[Any]] | str | Reference
COLUMN_PREFIX = "columns."
OUTPUTS = {"lookup": ("found",), "bag": ("out",), "search": ("keys", "scores")}  # The other verbs write.


def table_path(name: str) -> str:
    return f"/v2/tables/{quote(name, safe='')}"


def _column_document(name: str, column: Any) -> Any:
    if isinstance(column, Mapping):
        return dict(column)
    if not (isinstance(column, tuple | list) and len(column) == 2):
        raise InvalidArgumentError(
            f'the column {name!r} must be (datatype, shape), as ("FP16", [384]), not {show(column)}'
        )
    return {"datatype": as_datatype(column[0]), "shape": as_parameter("shape", column[1])}


def create(name: str, columns: Columns, key_datatype: Any, read: Callable[[dict[str, Any]], T]) -> Call[T]:
    described = {column: _column_document(column, each) for column, each in columns.items()}
    body = json.dumps({"columns": described, "key_datatype": as_datatype(key_datatype)}).encode()
    return Call(Request("PUT", table_path(name), [body]), lambda response: read(parse_object(response.body)))


def describe(name: str, read: Callable[[dict[str, Any]], T]) -> Call[T]:
    return Call(Request("GET", table_path(name)), lambda response: read(parse_object(response.body)))


def list_tables() -> Call[list[dict[str, Any]]]:
    return Call(Request("GET", "/v2/tables"), lambda response: list(parse_object(response.body)["tables"]))


def drop(name: str, if_version: int | None) -> Call[None]:
    request = direct(table_path(name), {"if_version": if_version}, writes=True)
    return Call(request._replace(method="DELETE"), lambda response: None)


def group_columns(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs, with those named `columns.NAME` gathered in a dict under "columns"."""
    others = {}
    columns = {}
    for name, value in outputs.items():
        if name.startswith(COLUMN_PREFIX):
            columns[name.removeprefix(COLUMN_PREFIX)] = value
        else:
            others[name] = value
    return others | {"columns": columns}


def _operand(name: str, value: Any) -> Any:
    if is_tensor(value):
        return value
    if name in ("keys", "offsets") and not hasattr(value, "dtype"):
        if isinstance(value, Set):
            value = list(value)
        return as_indices(name, value)
    return as_parameter(name, value) if is_bare_number(value) else as_tensor(name, value)


def _filter_arguments(conditions: Sequence[Any]) -> dict[str, Any]:
    """Convert a filter to arguments. Each tensor in it becomes an argument `$filter_N`, which its condition names."""
    arguments: dict[str, Any] = {"filter": []}
    for number, condition in enumerate(conditions):
        if isinstance(condition, list | tuple) and len(condition) == 3:
            column, operator, value = condition
            if is_tensor(value) or getattr(value, "ndim", 0) > 0:
                name = f"$filter_{number}"
                arguments[name] = _operand("a filter's value", value)
                value = name
            elif isinstance(value, Set):
                value = list(value)
            condition = (column, operator, value)
        arguments["filter"].append(as_parameter(f"filter[{number}]", condition))
    return arguments


def verb_arguments(tensors: Mapping[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    arguments = {name: _operand(name, value) for name, value in tensors.items() if value is not None}
    for name, value in parameters.items():
        if name == "filter" and isinstance(value, list | tuple):
            arguments |= _filter_arguments(value)
        elif value is not None:
            arguments[name] = value if is_tensor(value) else as_parameter(name, value)
    return arguments


def output_names(verb: str, arguments: Mapping[str, Any], all_columns: Sequence[str]) -> list[str]:
    default_columns = all_columns if verb == "lookup" else ()
    columns = arguments.get("columns", default_columns)
    if isinstance(columns, str):
        columns = [name.strip() for name in columns.split(",")]
    column_outputs = [COLUMN_PREFIX + name for name in columns]
    return [*OUTPUTS.get(verb, ["version"]), *column_outputs]


def run_verb(node: Node, outputs: Sequence[str], after_write: Callable[[int], Any]) -> Call[Any]:
    """Build a verb's call. If the verb writes, `after_write` gets the table's new version."""
    verb = node.action["op"]
    arguments = node.args

    def read(response: Response) -> Any:
        if node.writes:
            return after_write(response_parameters(response)["version"])
        if verb == "bag":
            return outputs_of(response)["out"]
        return group_columns(outputs_of(response))

    # Only a pipeline takes an expression, or a handle for a parameter.
    if is_lazy(arguments.values()) or is_tensor(arguments.get("k")) or is_tensor(arguments.get("filter")):
        request = pipeline({name: Reference(None, node, name) for name in outputs})
    else:
        # The filter names its resident tensors directly. Its local arrays become inputs, named without the `$`.
        references = {}
        for name, value in arguments.items():
            if name.startswith("$") and is_tensor(value):
                references[name] = f"@{value.name}"
        resolved = with_filter_values(arguments, references)
        given = {name.removeprefix("$"): value for name, value in resolved.items()}
        request = direct(f"{table_path(node.action['table'])}/{verb}", given, writes=node.writes)
    return Call(request, read, arguments.values())
