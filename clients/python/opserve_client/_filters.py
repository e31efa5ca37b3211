"""Writes a table's filters and references so that the server cannot take a user's text for a reference."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, TypeAlias

from opserve_client._column_values import ColumnType, as_literal, is_text, literal_tensor
from opserve_client._reference import Reference, is_tensor
from opserve_client._wire.table_values import COLUMN_PREFIX

Filter: TypeAlias = Sequence[Sequence[Any] | Mapping[str, Any]] | Mapping[str, Any] | str | Reference
_SIGILS = ("$", "@")
_TENSOR = "$filter_"  # A tensor in a filter is held as a separate argument, whose name starts with this.


def escaped(value: Any) -> Any:
    return {"text": value} if isinstance(value, str) and value.startswith(_SIGILS) else value


class _FilterWriter:
    def __init__(self, types: Mapping[str, ColumnType]) -> None:
        self._types = types
        self.tensors: dict[str, Any] = {}

    def member(self, given: Any) -> Any:
        """Convert a condition, a list of members or a group. The server refuses what is none of those."""
        if isinstance(given, Mapping):
            return {kind: self.member(inner) for kind, inner in given.items()}
        if not isinstance(given, list | tuple):
            return as_literal("filter", given)
        if len(given) != 3 or not isinstance(given[0], str):
            return [self.member(each) for each in given]
        column, operator, value = given
        if value is None:
            return [column, operator]
        return [column, operator, self._value(column, value)]

    def _value(self, column: str, value: Any) -> Any:
        if is_tensor(value) or getattr(value, "ndim", 0) > 0 or hasattr(value, "is_null"):
            name = f"{_TENSOR}{len(self.tensors)}"
            self.tensors[name] = value if is_tensor(value) else literal_tensor("a filter's value", value)
            return {"ref": name}
        literal = as_literal("a filter's value", list(value) if isinstance(value, Set) else value)
        holds_numbers = column in self._types and not is_text(self._types[column])
        return literal if holds_numbers else escaped(literal)


def filter_arguments(given: Any, types: Mapping[str, ColumnType]) -> dict[str, Any]:
    if isinstance(given, str) or is_tensor(given):
        return {"filter": given}
    writer = _FilterWriter(types)
    return {"filter": writer.member(given), **writer.tensors}


def _with_targets(member: Any, targets: Mapping[str, str]) -> Any:
    if isinstance(member, list):
        return [_with_targets(each, targets) for each in member]
    if not isinstance(member, dict):
        return member
    if isinstance(member.get("ref"), str):
        return member | {"ref": targets.get(member["ref"], member["ref"])}
    return {kind: _with_targets(inner, targets) for kind, inner in member.items()}


def with_references(arguments: Mapping[str, Any], targets: Mapping[str, str]) -> dict[str, Any]:
    """Return a verb's arguments, with a reference such as `@years` or `$step` for each that `targets` has."""
    written = dict(arguments)
    in_filter = {}
    for name, target in targets.items():
        if name.startswith(_TENSOR):
            in_filter[name] = target
            del written[name]
        elif name in ("keys", "after") or name.startswith(COLUMN_PREFIX):  # A bare string there may be text.
            written[name] = {"ref": target}
        else:
            written[name] = target
    if in_filter:
        written["filter"] = _with_targets(written["filter"], in_filter)
    return written
