"""Estimates the work of a verb from its table's size and its arguments' shapes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opserve._runtime.scheduler import LIGHT_BYTES
from opserve._storage.formats.table_schema import KEY, Schema
from opserve._storage.tables.table import Table
from opserve._storage.tables.text_column import TextColumn
from opserve._storage.transaction import SHARED_UPDATE_BYTES
from opserve._tables.filters import MEMBERSHIPS, Condition, Member, conditions_in
from opserve._tables.references import reference_in
from opserve._tables.verbs import Verb
from opserve_client._wire.table_values import COLUMN_PREFIX
from opserve_kernels._api import BYTES, SORT_COST, Cost, text_cost

KEY_COST = 256  # Finding a key takes about as long as a pass over this many bytes.
_MAX_LISTED = 64
_MAX_MEASURED = 4096  # So many texts are too slow for the event loop anyway, so their lengths are not added up.


def element_count(value: Any) -> int:
    """Count the elements of a tensor, of its spec, of a list or of a bare number."""
    if hasattr(value, "shape"):
        return abs(math.prod(value.shape))
    if isinstance(value, list) and value:
        return len(value) * element_count(value[0])
    return 1


def _is_nested(value: Any) -> bool:
    """Tell whether a tensor, its spec or a list has more than one axis."""
    if hasattr(value, "shape"):
        return len(value.shape) > 1
    return isinstance(value, list) and bool(value) and isinstance(value[0], list)


def _text_bytes(value: Any) -> int:
    """Estimate the handling of the texts in a tensor, each of which is a Python object."""
    if getattr(value, "dtype", None) != BYTES:
        return 0
    count = element_count(value)
    is_measured = isinstance(value, np.ndarray) and count <= _MAX_MEASURED
    return 2 * KEY_COST * count + (2 * sum(map(len, value.flat)) if is_measured else 0)


def _form(value: Any) -> object:
    """Return what decides the loops that an argument needs, which a number's value does not."""
    if hasattr(value, "shape"):
        return value.dtype, value.shape
    if isinstance(value, list | tuple):
        return len(value), *map(_form, value[:_MAX_LISTED])
    return value if isinstance(value, str) else type(value)


def _filter_form(member: Member, schema: Schema) -> object:
    if not isinstance(member, Condition):
        return member.kind, *(_filter_form(each, schema) for each in member.members)
    column = schema.get(member.column)
    is_by_value = column is not None and not (column.is_text or column.is_timestamp)
    return member.column, member.operator, _form(member.value) if is_by_value else element_count(member.value)


def _signature(purpose: str, schema: Schema, arguments: Mapping[str, Any]) -> int:
    forms = [(name, _form(value)) for name, value in arguments.items() if name != "filter"]
    return hash((purpose, *schema.values(), *forms))


def parameter_cost(arguments: Mapping[str, Any]) -> Cost:
    """Estimate the reading of a verb's parameters. Only a filter that comes as a tensor has not been measured yet."""
    given = arguments.get("filter")
    is_text = isinstance(given, np.ndarray) and given.dtype == BYTES and given.size == 1
    return text_cost(len(given.item()) if is_text and given is not None else 0)


def write_bytes(schema: Schema, arguments: Mapping[str, Any]) -> int:
    """Return about how much memory a write takes once it is checked."""
    row = 0
    for argument, value in arguments.items():
        column = schema.get(argument.removeprefix(COLUMN_PREFIX)) if argument.startswith(COLUMN_PREFIX) else None
        if column is not None:
            bare = value.get("text") if isinstance(value, dict) else value
            row += column.nbytes + (len(bare) if isinstance(bare, str) else 0)
    return element_count(arguments.get("keys")) * (KEY_COST + 2 * row) + sum(map(_text_bytes, arguments.values()))


def write_check_cost(schema: Schema, arguments: Mapping[str, Any]) -> Cost:
    return Cost(4 * write_bytes(schema, arguments), signature=_signature("write", schema, arguments))


def _gathering_bytes(table: Table, keys: Any) -> int:
    per_text = SORT_COST * sum(column.is_text for column in table.schema.values())
    return element_count(keys) * (KEY_COST + 2 * table.row_bytes + per_text) + _text_bytes(keys)


def gathering_cost(table: Table, arguments: Mapping[str, Any]) -> Cost:
    """Estimate a `lookup` or a `bag`."""
    size_class = table.row_count.bit_length()
    signature = hash((size_class, _signature("read", table.schema, arguments)))
    # The loops of a bag depend on its values if it skips absent keys, or if its offsets divide a matrix of keys.
    has_bags_by_column = arguments.get("offsets") is not None and _is_nested(arguments["keys"])
    may_wait = has_bags_by_column or arguments.get("missing") == "skip"
    return Cost(_gathering_bytes(table, arguments["keys"]), may_wait=may_wait, signature=signature)


def _value_of(condition: Condition, arguments: Mapping[str, Any]) -> Any:
    reference = reference_in(condition.value)
    return condition.value if reference is None else arguments.get(reference.target)


def query_cost(table: Table, arguments: Mapping[str, Any]) -> Cost:
    """Estimate the checking of a search's queries, and of a filter's values."""
    nbytes = 64 * element_count(arguments.get("queries"))
    for condition in conditions_in(arguments["filter"]):
        nbytes += SORT_COST * element_count(_value_of(condition, arguments))
    return Cost(nbytes, signature=_signature("query", table.schema, arguments))


def _matching_bytes(table: Table, condition: Condition) -> int:
    column = table.columns.get(condition.column)
    if isinstance(column, TextColumn):
        tests_each_text = condition.operator not in ("==", "!=", *MEMBERSHIPS)
        return 32 * table.row_count + (SORT_COST * column.pool.code_count if tests_each_text else 0)
    sorts_column = condition.operator in MEMBERSHIPS and condition.column != KEY
    return table.row_count * (SORT_COST if sorts_column else 16)


def filter_cost(table: Table, arguments: Mapping[str, Any]) -> Cost:
    """Estimate the making of a filter's mask."""
    conditions = arguments["filter"]
    nbytes = sum(_matching_bytes(table, condition) for condition in conditions_in(conditions))
    signature = hash((table.row_count.bit_length(), _filter_form(conditions, table.schema)))
    return query_cost(table, arguments).plus(Cost(nbytes, signature=signature))


def scan_cost(table: Table, arguments: Mapping[str, Any]) -> Cost:
    """Estimate a page. It may have to wait while another request sorts the keys, or sort them itself."""
    sorting = 0 if table.key_order.is_current else SORT_COST * table.row_count
    gathering = min(arguments["limit"], table.row_count) * _gathering_bytes(table, None)
    return filter_cost(table, arguments).plus(Cost(sorting + gathering, may_wait=True))


def is_small_call(verb: Verb, table: Table | None, arguments: Mapping[str, Any]) -> bool:
    """Return whether a read may overtake a write, or a write share its commit. This needs no lock."""
    if table is None:
        return True
    if verb.writes:
        return write_bytes(table.schema, arguments) <= SHARED_UPDATE_BYTES
    if "keys" in verb.tensors:
        return _gathering_bytes(table, arguments.get("keys")) <= LIGHT_BYTES
    return element_count(arguments.get("queries")) * table.row_count <= LIGHT_BYTES // 64
