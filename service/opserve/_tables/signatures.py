"""What a verb takes and gives on a table of some schema, as a model's metadata describes it."""

from collections.abc import Mapping
from typing import Any

from opserve._models.signature import Port
from opserve._storage.formats.table_schema import KEY, Schema
from opserve._tables.columns import searched_columns, tensor_name, wanted_columns
from opserve._tables.reading import bag_type, bagged_columns
from opserve._tables.verbs import Verb
from opserve_kernels._api import BOOL, BYTES, FP32, INT64


def ports_of(
    verb: Verb, schema: Schema, rank: int, parameters: Mapping[str, Any] = {}
) -> tuple[list[Port], list[Port]]:
    """Return the inputs and the outputs, if the verb's keys or queries have this rank."""
    if verb.name == "count":
        return [], [Port("count", INT64, ())]
    free = (None,) * rank
    keys = Port("keys", schema[KEY].dtype, free)
    found_keys = Port("keys", BYTES, free) if parameters.get("keys_as_text") else keys
    stored = wanted_columns(schema, None)
    columns = [Port(tensor_name(name), each.dtype, (*free, *each.shape)) for name, each in stored.items()]
    if verb.writes:
        return [keys, *(columns if verb.takes_columns else ())], []
    if verb.name == "lookup":
        return [keys], [*columns, Port("found", BOOL, free)]
    if verb.name == "scan":
        return [Port("after", schema[KEY].dtype, free, optional=True)], [found_keys, *columns]
    fitting = bagged_columns(schema) if verb.name == "bag" else searched_columns(schema)
    column = schema.get(parameters.get("column") or "")
    if column is None and len(fitting) == 1:
        column = schema[fitting[0]]
    if verb.name == "bag":
        outputs = [Port("out", bag_type(column.dtype), (None, *column.shape))] if column else []
        return [keys, Port("offsets", INT64, (None,))], outputs
    query_shape = column.shape if column else (None,)
    queries = Port("queries", FP32, (*free[1:], *query_shape))
    return [queries], [found_keys, Port("scores", FP32, free), *columns]
