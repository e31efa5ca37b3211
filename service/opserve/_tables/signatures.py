"""What a verb takes and gives on a table of some schema, as a model's metadata describes it."""

from opserve._models.signature import Port
from opserve._storage.formats.table_schema import KEY, Schema
from opserve._tables.columns import value_columns
from opserve._tables.reading import bag_type, bagged_columns, searched_columns
from opserve._tables.verbs import COLUMN_PREFIX, Verb
from opserve_kernels._api import BOOL, FP32, INT64


def ports_of(verb: Verb, schema: Schema, rank: int, column: str | None = None) -> tuple[list[Port], list[Port]]:
    """Return the inputs and the outputs, if the verb's first tensor has this rank and it works on `column`."""
    free = (None,) * rank
    keys = Port("keys", schema[KEY].dtype, free)
    columns = [
        Port(COLUMN_PREFIX + name, schema[name].dtype, (*free, *schema[name].shape)) for name in value_columns(schema)
    ]
    if verb.writes:
        return [keys, *(columns if verb.takes_columns else ())], []
    if verb.name == "lookup":
        return [keys], [*columns, Port("found", BOOL, free)]
    fitting = bagged_columns(schema) if verb.name == "bag" else searched_columns(schema)
    spec = schema.get(column or "")
    if spec is None and len(fitting) == 1:
        spec = schema[fitting[0]]
    if verb.name == "bag":
        outputs = [Port("out", bag_type(spec.dtype), (None, *spec.shape))] if spec else []
        return [keys, Port("offsets", INT64, (None,))], outputs
    query_shape = spec.shape if spec else (None,)
    queries = Port("queries", FP32, (*free[1:], *query_shape))
    return [queries], [keys, Port("scores", FP32, free), *columns]
