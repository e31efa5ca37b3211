"""Splits the verbs that read, and merges the answers into the one that a single server would give."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._runtime.link import Message
from opserve._storage.formats.table_schema import KEY
from opserve._tables.cluster.fan_out import ask
from opserve._tables.cluster.hashing import split
from opserve._tables.cluster.parts import version_read
from opserve._tables.cluster.shard import Shard
from opserve._tables.cluster.sharded_table import ShardedTable
from opserve._tables.columns import tensor_name, wanted_columns
from opserve._tables.costs import KEY_COST, element_count, parameter_cost
from opserve._tables.filters import typed_filter
from opserve._tables.index.search import INDEX
from opserve._tables.ranking import best_first
from opserve._tables.reading import absence_error, bag_type, bagged_column, checked_bag
from opserve._tables.references import SIGILS
from opserve._tables.scanning import key_after
from opserve._tables.tables import Invocation, with_keys_as_asked
from opserve._tables.values import as_keys
from opserve._tables.verbs import KEYS_AS_TEXT, Verb
from opserve_kernels._api import (
    BOOL,
    FP32,
    INT64,
    INTEGERS,
    SORT_COST,
    Array,
    Cost,
    DType,
    TensorSpec,
    call,
    charge_memory,
    check_fits,
    empty,
    text_cost,
)
from opserve_kernels._api.tables import flat_ids, ids_from_offsets

Outputs: TypeAlias = dict[str, Array]
_BYTES_PER_KEY = 64
_COPIES_OF_TEXT = 3  # A shard's texts become objects, and the reply copies those again.


class _Split(NamedTuple):
    messages: Mapping[Shard, Message]
    merge: Callable[[Sequence[Outputs]], Outputs]


def _joined(parts: Sequence[Outputs], name: str, axis: int = 0) -> Array:
    charge_memory(sum(each[name].nbytes for each in parts))
    return np.concatenate([each[name] for each in parts], axis)


def _in_order(parts: Sequence[Outputs], name: str, positions: Sequence[Array], spec: TensorSpec) -> Array:
    """Put the rows of each part back at the positions of its keys."""
    whole = empty((sum(map(len, positions)), *parts[0][name].shape[1:]), spec.dtype)
    for each, at in zip(parts, positions, strict=True):
        whole[at] = each[name]
    return whole.reshape(spec.shape)


def _lookup(
    table: ShardedTable, tensors: Mapping[str, Any], max_bytes: int, columns: Sequence[str] | None, missing: str
) -> _Split:
    wanted = wanted_columns(table.schema, columns)
    keys = as_keys(table.schema, tensors["keys"])
    specs = {}
    for name, column in wanted.items():
        spec = TensorSpec(column.dtype, keys.shape + column.shape)
        specs[tensor_name(name)] = spec
        check_fits(spec, max_bytes)
        max_bytes -= spec.nbytes
    flat = keys.reshape(-1)
    positions = {table.shards[number]: at for number, at in split(flat, len(table.shards))}

    def merge(parts: Sequence[Outputs]) -> Outputs:
        places = list(positions.values())
        found = _in_order(parts, "found", places, TensorSpec(BOOL, keys.shape))
        if missing == "error" and not found.all():
            raise absence_error(keys, found, "zero")
        return {name: _in_order(parts, name, places, spec) for name, spec in specs.items()} | {"found": found}

    asked = {"columns": columns, "missing": "zero"}
    messages = {shard: table.message("lookup", {"keys": flat[at], **asked}) for shard, at in positions.items()}
    return _Split(messages, merge)


def _bag_of_each(keys: Array, offsets: Array | None) -> Array:
    """Return the row of the flattened result that each key of the flattened `keys` goes into."""
    if offsets is None:
        return np.arange(len(keys)).repeat(keys.shape[1])
    return flat_ids(ids_from_offsets(offsets.astype(INT64), len(keys)), keys)


def _means(sums: Array, counts: Array) -> Array:
    counts = np.maximum(counts, 1)[:, None]
    if sums.dtype in INTEGERS:  # Such a mean is truncated toward zero.
        truncated: Array = np.sign(sums) * (np.abs(sums) // counts)
        return truncated
    real = sums.view(sums.real.dtype)
    np.divide(real, counts, out=real, casting="same_kind")
    return sums


def _as_type(values: Array, dtype: DType) -> Array:
    return values if values.dtype == dtype else call("cast", x=values, datatype=dtype)


def _bag(
    table: ShardedTable, tensors: Mapping[str, Any], max_bytes: int, column: str | None, mode: str, missing: str
) -> _Split:
    """Each shard reduces its share of every bag in which it has a key."""
    is_weighted = tensors.get("weights") is not None
    name = bagged_column(table.schema, column, is_weighted)
    dtype = table.schema[name].dtype
    shape = table.schema[name].shape
    keys = as_keys(table.schema, tensors["keys"])
    charge_memory(_BYTES_PER_KEY * keys.size)
    any_row = np.zeros((1, *shape), dtype)
    rows = np.zeros(keys.shape, INT64)
    bound = checked_bag(any_row, rows, tensors, max_bytes, mode=mode, output_dtype=bag_type(dtype))
    out = bound.plan.out
    weights = bound.tensors.get("weights")
    flat = keys.reshape(-1)
    bags = _bag_of_each(keys, bound.tensors.get("offsets")) if keys.size and out.nbytes else np.empty(0, INT64)
    by_bag = bags.argsort(kind="stable")
    # A sum of 64-bit integers may overflow where their mean does not, so the shards then send the rows unsummed.
    is_by_row = mode == "mean" and dtype in INTEGERS and dtype.itemsize == 8
    partial_mode = "sum" if mode == "mean" else mode
    messages = {}
    positions = []
    starts = []
    for number, among_sorted in split(flat[by_bag], len(table.shards)):
        at = by_bag[among_sorted]
        bag_starts = np.arange(at.size) if is_by_row else np.flatnonzero(np.diff(bags[at], prepend=-1))
        positions.append(at)
        starts.append(bag_starts)
        asked = {"keys": flat[at], "offsets": bag_starts, "column": name, "mode": partial_mode, "missing": "skip"}
        if weights is not None:
            asked["weights"] = weights.reshape(-1)[at]
        messages[table.shards[number]] = table.message("bag", asked)

    def merge(parts: Sequence[Outputs]) -> Outputs:
        charge_memory(4 * out.nbytes)
        if not bags.size:
            return {"out": np.zeros(out.shape, out.dtype)}
        found = _in_order(parts, "found", positions, TensorSpec(BOOL, flat.shape))
        if missing == "error" and not found.all():
            raise absence_error(keys, found, "skip")
        pairs = list(zip(positions, starts, strict=True))
        has_rows = np.concatenate([np.logical_or.reduceat(found[at], first) for at, first in pairs])
        merged = call(
            "embedding_bag",
            x=_joined(parts, "out").reshape(has_rows.size, -1),
            indices=np.where(has_rows, np.arange(has_rows.size), -1),
            segment_ids=np.concatenate([bags[at[first]] for at, first in pairs]),
            num_segments=math.prod(out.shape) // math.prod(shape),
            mode=mode if is_by_row else partial_mode,
            padding_idx=-1,
        )
        if mode == "mean" and not is_by_row:
            merged = _means(merged, np.bincount(bags[found], minlength=len(merged)))
        return {"out": _as_type(merged, out.dtype).reshape(out.shape)}

    return _Split(messages, merge)


def _search(table: ShardedTable, arguments: Mapping[str, Any], k: int, metric: str) -> _Split:
    """Each shard checks the arguments, filters, and gives its own best `k`."""

    @np.errstate(over="ignore")
    def merge(parts: Sequence[Outputs]) -> Outputs:
        axis = parts[0]["keys"].ndim - 1
        joined = {name: _joined(parts, name, axis) for name in parts[0]}
        best = best_first(joined["keys"], joined["scores"], metric)[..., :k]
        picked = (np.arange(len(best))[:, None], best) if axis else best
        outputs = {name: each[picked] for name, each in joined.items()}
        return outputs | {"scores": outputs["scores"].astype(FP32, copy=False)}

    return _Split(dict.fromkeys(table.shards, table.message("search", arguments)), merge)


def _count(table: ShardedTable, arguments: Mapping[str, Any]) -> _Split:
    def merge(parts: Sequence[Outputs]) -> Outputs:
        return {"count": np.array(sum(int(each["count"]) for each in parts), INT64)}

    return _Split(dict.fromkeys(table.shards, table.message("count", arguments)), merge)


def _scan(table: ShardedTable, arguments: Mapping[str, Any], limit: int) -> _Split:
    """Each shard gives its own next page, and the first keys of them all make up the table's."""

    def merge(parts: Sequence[Outputs]) -> Outputs:
        first = _joined(parts, "keys").argsort(kind="stable")[:limit]
        return {name: _joined(parts, name)[first] for name in parts[0]}

    asked = {**arguments, "after": key_after(table.schema, arguments.get("after"))}
    return _Split(dict.fromkeys(table.shards, table.message("scan", asked)), merge)


def _split(table: ShardedTable, invocation: Invocation, max_bytes: int) -> tuple[_Split, bool]:
    """Return the messages and their merging, and whether the caller wants the keys as text."""
    _, verb, given, guesses, _ = invocation
    arguments = verb.settle(given, guesses, table.schema)
    parameters = verb.read_parameters(arguments)
    if verb.name == "lookup":
        return _lookup(table, arguments, max_bytes, **parameters), False
    if verb.name == "bag":
        return _bag(table, arguments, max_bytes, **parameters), False
    typed_filter(parameters["filter"], table.schema, arguments, guesses)  # Only the front knows what was guessed.
    if verb.name == "count":
        return _count(table, arguments), False
    arguments.pop(KEYS_AS_TEXT.name, None)  # The keys must be merged as numbers.
    if verb.name == "scan":
        return _scan(table, arguments, parameters["limit"]), parameters[KEYS_AS_TEXT.name]
    return _search(table, arguments, parameters["k"], parameters["metric"]), parameters[KEYS_AS_TEXT.name]


def _splitting_cost(verb: Verb, table: ShardedTable, arguments: Mapping[str, Any]) -> Cost:
    keys = arguments.get("keys", arguments.get("after"))
    # Keys of another datatype are converted, and a bag is checked, by loops that may not be compiled yet.
    needs_loops = verb.name == "bag" or (isinstance(keys, np.ndarray) and keys.dtype != table.schema[KEY].dtype)
    in_filter = [value for name, value in arguments.items() if name.startswith(SIGILS)]
    count = sum(map(element_count, [keys, *in_filter]))
    return Cost(SORT_COST * count, may_wait=needs_loops or bool(in_filter)).plus(parameter_cost(arguments))


def _merging_cost(verb: Verb, parts: Sequence[Outputs]) -> Cost:
    nbytes = sum(tensor.nbytes for part in parts for tensor in part.values())
    rows = sum(part[name].size for part in parts for name in ("keys", "found") if name in part)
    per_row = KEY_COST if verb.name == "lookup" else SORT_COST
    return Cost(4 * nbytes + per_row * rows, may_wait=verb.name == "bag")


async def read(table: ShardedTable, invocation: Invocation, max_bytes: int, context: RequestContext) -> Outputs:
    verb = invocation.verb
    splitting = partial(_split, table, invocation, max_bytes)
    (messages, merge), as_text = await context.run(splitting, _splitting_cost(verb, table, invocation.arguments))
    has_text = any(column.is_text for column in table.schema.values())
    parts = []
    for shard, answer in zip(messages, await ask(messages, context), strict=True):
        nbytes = len(answer.body) if has_text else 0
        context.charge(_COPIES_OF_TEXT * nbytes)
        reply, outputs = await context.run(answer.read, text_cost(nbytes))
        table.note_version(shard, version_read(reply))
        if INDEX in reply["parameters"]["backend"]:
            invocation.backends.used[INDEX] = None
        parts.append(outputs)
    outputs = await context.run(partial(merge, parts), _merging_cost(verb, parts))
    return await with_keys_as_asked(outputs, as_text, context)
