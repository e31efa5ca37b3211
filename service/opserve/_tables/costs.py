"""Estimates the work of a verb from its table's size and its arguments' shapes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opserve._runtime.scheduler import LIGHT_BYTES
from opserve._storage.formats.table_schema import KEY, Schema, row_bytes
from opserve._storage.table import Table
from opserve._storage.transaction import SHARED_UPDATE_BYTES
from opserve._tables.filters import Condition
from opserve._tables.verbs import COLUMN_PREFIX, Verb
from opserve_kernels._api import BYTES, SORT_COST, Cost, text_cost

KEY_COST = 256  # Finding a key takes about as long as a pass over this many bytes.
_MAX_LISTED = 64


def element_count(value: Any) -> int:
    """Count the elements of a tensor, of its spec, of a list or of a bare number."""
    if hasattr(value, "shape"):
        return abs(math.prod(value.shape))
    if isinstance(value, list) and value:
        return len(value) * element_count(value[0])
    return 1


def _form(value: Any) -> object:
    """Return what decides the loops that an argument needs, which a number's value does not."""
    if hasattr(value, "shape"):
        return value.dtype, value.shape
    if isinstance(value, list | tuple):
        return len(value), *map(_form, value[:_MAX_LISTED])
    return value if isinstance(value, str) else type(value)


def _signature(purpose: str, schema: Schema, arguments: Mapping[str, Any]) -> int:
    return hash((purpose, *schema.values(), *[(name, _form(value)) for name, value in arguments.items()]))


def parameter_cost(arguments: Mapping[str, Any]) -> Cost:
    """Estimate the reading of a verb's parameters. Only a filter that comes as a tensor has not been measured yet."""
    given = arguments.get("filter")
    is_text = isinstance(given, np.ndarray) and given.dtype == BYTES and given.size == 1
    return text_cost(len(given.item()) if is_text and given is not None else 0)


def write_bytes(schema: Schema, arguments: Mapping[str, Any]) -> int:
    """Return about how much memory a write takes once it is checked."""
    columns = [name.removeprefix(COLUMN_PREFIX) for name in arguments if name.startswith(COLUMN_PREFIX)]
    row = sum(schema[name].nbytes for name in columns if name in schema)
    return element_count(arguments.get("keys")) * (KEY_COST + 2 * row)


def write_check_cost(schema: Schema, arguments: Mapping[str, Any]) -> Cost:
    return Cost(4 * write_bytes(schema, arguments), signature=_signature("write", schema, arguments))


def lookup_cost(table: Table, arguments: Mapping[str, Any]) -> Cost:
    """Estimate a `lookup` or a `bag`."""
    nbytes = element_count(arguments["keys"]) * (KEY_COST + 2 * row_bytes(table.schema))
    size_class = table.row_count.bit_length()
    signature = hash((size_class, _signature("read", table.schema, arguments)))
    # A bag that skips absent keys takes other loops when it meets one.
    return Cost(nbytes, may_wait=arguments.get("missing") == "skip", signature=signature)


def filter_cost(table: Table, conditions: Sequence[Condition], arguments: Mapping[str, Any]) -> Cost:
    """Estimate the making of a search's mask, and the checking of its queries."""
    rows = table.row_count
    nbytes = 64 * element_count(arguments["queries"])
    for condition in conditions:
        members = element_count(arguments.get(condition.reference) if condition.reference else condition.value)
        sorts_column = condition.operator.endswith("in") and condition.column != KEY
        nbytes += SORT_COST * members + rows * (SORT_COST if sorts_column else 16)
    signature = hash((rows.bit_length(), _signature("filter", table.schema, {**arguments, "filter": conditions})))
    return Cost(nbytes, signature=signature)


def is_small_call(verb: Verb, table: Table | None, arguments: Mapping[str, Any]) -> bool:
    """Return whether a read may overtake a write, or a write share its commit. This needs no lock."""
    if table is None:
        return True
    if verb.writes:
        return write_bytes(table.schema, arguments) <= SHARED_UPDATE_BYTES
    if verb.name == "search":
        return element_count(arguments.get("queries")) * table.row_count <= LIGHT_BYTES // 64
    return element_count(arguments.get("keys")) * (KEY_COST + 2 * row_bytes(table.schema)) <= LIGHT_BYTES
