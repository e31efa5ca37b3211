"""Splits a write among the shards. Each part carries the write's idempotency key, so that it is applied only once."""

import asyncio
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._runtime.link import Message
from opserve._runtime.messages import Reply
from opserve._storage.formats.table_schema import Schema, stored_columns, validated_by
from opserve._storage.formats.texts import packed_bytes
from opserve._storage.tables.writes import KeyedWrite
from opserve._storage.transaction import WriteIntent
from opserve._tables.cluster.fan_out import Change, ask, poll
from opserve._tables.cluster.hashing import split
from opserve._tables.cluster.parts import KEPT, path_of
from opserve._tables.cluster.shard import Answer, Shard
from opserve._tables.cluster.sharded_table import ShardedTable
from opserve._tables.columns import tensor_name
from opserve._tables.filters import typed_filter
from opserve._tables.tables import Invocation
from opserve._tables.writing import check_narrows, checked_write
from opserve._tensors.writes import pack_reply, parse_reply
from opserve_client._wire.table_values import GIVEN_PREFIX
from opserve_kernels._api import INT64, SORT_COST, UINT8, Array, Cost, charge_memory

_OUTPUT = "outputs."


class TableWrite(NamedTuple):
    """A checked write, and its reply, which still lacks the version."""

    verb: str
    tensors: Mapping[str, Array]  # Each has a row for each of the "keys". A delete by filter has its own instead.
    parameters: Mapping[str, Any]
    reply: Reply
    version_outputs: list[str]

    @property
    def cost(self) -> Cost:
        """Estimate the work of splitting it, or of packing it."""
        nbytes = sum(each.nbytes for each in (*self.tensors.values(), *self.reply.outputs.values()))
        return Cost(2 * nbytes + SORT_COST * len(self.tensors.get("keys", ())))


def _pack(write: TableWrite) -> Array:
    verb, tensors, own_parameters, reply, version_outputs = write
    tensors = {**tensors, **{_OUTPUT + name: each for name, each in reply.outputs.items()}}
    charge_memory(sum(map(packed_bytes, tensors.values())))
    parameters = {
        "verb": verb,
        "parameters": own_parameters,
        "reply": reply.parameters,
        "version_outputs": version_outputs,
    }
    return np.frombuffer(pack_reply(Reply(reply.model_name, reply.model_version, tensors, parameters)), UINT8)


def _unpack(answer: Answer) -> TableWrite | None:
    _, received = answer.read()
    packed = received.get(KEPT)
    if packed is None:
        return None
    charge_memory(2 * packed.nbytes)
    kept = parse_reply(packed.tobytes())
    tensors = {name: each for name, each in kept.outputs.items() if not name.startswith(_OUTPUT)}
    outputs = {name.removeprefix(_OUTPUT): each for name, each in kept.outputs.items() if name not in tensors}
    reply = Reply(kept.model_name, kept.model_version, outputs, kept.parameters["reply"])
    parameters = kept.parameters.get("parameters", {})  # A record of data format 3 has none.
    return TableWrite(kept.parameters["verb"], tensors, parameters, reply, kept.parameters["version_outputs"])


async def recorded_write(
    table: ShardedTable, intent: WriteIntent, this_try: TableWrite | None, context: RequestContext
) -> TableWrite | None:
    """Return the write recorded for this idempotency key, recording `this_try` if there is none.

    A pipeline that reads a table may compute other keys and values on a retry, once part of its write is applied. So
    before any part is sent, one shard records the whole write, as the stored reply to a delete of no keys.
    """
    assert intent.key is not None
    keeper = table.shards[zlib.crc32(intent.key.encode(errors="surrogatepass")) % len(table.shards)]
    if this_try is None:
        packed = np.empty(0, UINT8)
    else:
        packed = await context.run(partial(_pack, this_try), this_try.cost)
    message = table.message("delete", {"keys": np.empty(0, INT64), KEPT: packed}, intent, "keep")
    [answer] = await ask({keeper: message}, context)
    return await context.run(partial(_unpack, answer), Cost(4 * len(answer.body)))


def _parts(table: ShardedTable, intent: WriteIntent, write: TableWrite) -> dict[Shard, Message]:
    charge_memory(sum(map(packed_bytes, write.tensors.values())))
    if "keys" not in write.tensors:
        return dict.fromkeys(table.shards, table.message(write.verb, {**write.tensors, **write.parameters}, intent))
    messages = {}
    for number, at in split(write.tensors["keys"], len(table.shards)):
        tensors = {name: each[at] for name, each in write.tensors.items()}
        messages[table.shards[number]] = table.message(write.verb, {**tensors, **write.parameters}, intent)
    return messages


def _tensors_of(schema: Schema, write: KeyedWrite) -> dict[str, Array]:
    types = stored_columns(schema)
    tensors = {"keys": write.keys}
    for name, values in (write.columns or {}).items():
        tensors[tensor_name(name)] = values.reshape(write.keys.size, *types[name].shape)
    return tensors | {GIVEN_PREFIX + name: mask for name, mask in write.given.items() if validated_by(name) is None}


def arguments_for_shards(invocation: Invocation, schema: Schema) -> tuple[dict[str, Array], dict[str, Any]]:
    """Check a write, and return its tensors and its parameters."""
    _, verb, given, guesses, _ = invocation
    arguments = verb.settle(given, guesses, schema)
    if arguments.get("filter") is None:
        write = checked_write(verb, schema, arguments)
        return _tensors_of(schema, write), {"if_absent": "skip"} if write.skips_absent else {}
    check_narrows(typed_filter(verb.read_parameters(arguments)["filter"], schema, arguments, guesses))
    tensors = {name: each for name, each in arguments.items() if isinstance(each, np.ndarray)}
    return tensors, {} if "filter" in tensors else {"filter": arguments["filter"]}


async def send_write(table: ShardedTable, intent: WriteIntent, write: TableWrite, context: RequestContext) -> Reply:
    messages = await context.run(partial(_parts, table, intent, write), write.cost)
    change = Change(context)
    await change.prepare(list(messages))
    others = [shard for shard in table.shards if shard.is_ready and shard not in messages]
    versions = asyncio.create_task(poll(others, Message("GET", path_of(table.name)), context))
    try:
        answers = await change.send(messages)
        replies = {shard: answer.read()[0]["parameters"] for shard, answer in answers.items()}
        for shard, reply in replies.items():
            table.note_version(shard, reply["version"])
        if "keys" not in write.tensors:
            write.reply.parameters["deleted"] = sum(reply["deleted"] for reply in replies.values())
        context.is_committed = True
        for shard, described in (await versions).items():
            table.note_version(shard, described["version"])
    finally:
        versions.cancel()
    write.reply.outputs |= {name: np.array(table.version, INT64) for name in write.version_outputs}
    write.reply.parameters["version"] = table.version
    return write.reply
