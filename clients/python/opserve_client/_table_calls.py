"""Each call on a keyed table, as a request and a parser for its reply, or as a step of an expression."""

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


def nested(outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the outputs, with those named columns.NAME under "columns"."""
    columns = {name: each for name, each in outputs.items() if name.startswith(COLUMN_PREFIX)}
    others = {name: each for name, each in outputs.items() if name not in columns}
    return others | {"columns": {name.removeprefix(COLUMN_PREFIX): each for name, each in columns.items()}}


def _operand(name: str, value: Any) -> Any:
    if is_tensor(value):
        return value
    if name in ("keys", "offsets") and not hasattr(value, "dtype"):
        return as_indices(name, list(value) if isinstance(value, Set) else value)
    return as_parameter(name, value) if is_bare_number(value) else as_tensor(name, value)


def _filter_arguments(conditions: Sequence[Any]) -> dict[str, Any]:
    """Return a filter in which each tensor has a name, and those tensors under their names, which start with $."""
    arguments: dict[str, Any] = {"filter": []}
    for number, condition in enumerate(conditions):
        if isinstance(condition, list | tuple) and len(condition) == 3:
            column, operator, value = condition
            if is_tensor(value) or getattr(value, "ndim", 0) > 0:
                arguments[f"$filter_{number}"], value = _operand("a filter's value", value), f"$filter_{number}"
            condition = column, operator, list(value) if isinstance(value, Set) else value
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
    columns = arguments.get("columns", all_columns if verb == "lookup" else ())
    columns = [name.strip() for name in columns.split(",")] if isinstance(columns, str) else columns
    return [*OUTPUTS.get(verb, ["version"]), *(COLUMN_PREFIX + name for name in columns)]


def run_verb(node: Node, outputs: Sequence[str], after_write: Callable[[int], Any]) -> Call[Any]:
    """Build a verb's call. Only a pipeline takes an expression, or a handle for a parameter."""
    verb, arguments = node.action["op"], node.args

    def read(response: Response) -> Any:
        if node.writes:
            return after_write(response_parameters(response)["version"])
        return outputs_of(response)["out"] if verb == "bag" else nested(outputs_of(response))

    if is_lazy(arguments.values()) or any(map(is_tensor, (arguments.get(name) for name in ("k", "filter")))):
        request = pipeline({name: Reference(None, node, name) for name in outputs})
    else:
        references = {name: f"@{each.name}" for name, each in arguments.items() if name[0] == "$" and is_tensor(each)}
        given = {name.removeprefix("$"): each for name, each in with_filter_values(arguments, references).items()}
        request = direct(f"{table_path(node.action['table'])}/{verb}", given, writes=node.writes)
    return Call(request, read, arguments.values())
