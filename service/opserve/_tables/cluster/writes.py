"""Splits a write among the shards. Each part carries the write's idempotency key, so that it is applied only once."""

import asyncio
import zlib
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._runtime.link import Message
from opserve._runtime.messages import Reply
from opserve._storage.transaction import WriteIntent
from opserve._tables.cluster.fan_out import Change, ask, poll
from opserve._tables.cluster.hashing import split
from opserve._tables.cluster.parts import KEPT, path_of
from opserve._tables.cluster.shard import Answer, Shard
from opserve._tables.cluster.sharded_table import ShardedTable
from opserve._tables.costs import KEY_COST
from opserve._tables.verbs import COLUMN_PREFIX
from opserve._tensors.writes import pack_reply, parse_reply
from opserve_kernels._api import INT64, UINT8, Array, Cost, charge_memory

_OUTPUT = "outputs."


class TableWrite(NamedTuple):
    """A checked write, and its reply, which still lacks the version."""

    verb: str
    tensors: Mapping[str, Array]  # Each has a row for each of the "keys".
    reply: Reply
    version_outputs: list[str]

    @property
    def cost(self) -> Cost:
        """Estimate the work of splitting it, or of packing it."""
        nbytes = sum(each.nbytes for each in (*self.tensors.values(), *self.reply.outputs.values()))
        return Cost(2 * nbytes + KEY_COST * len(self.tensors["keys"]))


def _pack(write: TableWrite) -> Array:
    verb, tensors, reply, version_outputs = write
    tensors = {**tensors, **{_OUTPUT + name: each for name, each in reply.outputs.items()}}
    charge_memory(sum(each.nbytes for each in tensors.values()))
    parameters = {"verb": verb, "reply": reply.parameters, "version_outputs": version_outputs}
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
    return TableWrite(kept.parameters["verb"], tensors, reply, kept.parameters["version_outputs"])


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
    charge_memory(sum(each.nbytes for each in write.tensors.values()))
    messages = {}
    for number, at in split(write.tensors["keys"], len(table.shards)):
        tensors = {name: each[at] for name, each in write.tensors.items()}
        messages[table.shards[number]] = table.message(write.verb, tensors, intent)
    return messages


def tensors_of(table: ShardedTable, keys: Array, columns: Mapping[str, Array]) -> dict[str, Array]:
    shaped = {name: values.reshape(len(keys), *table.schema[name].shape) for name, values in columns.items()}
    return {"keys": keys, **{COLUMN_PREFIX + name: values for name, values in shaped.items()}}


async def send_write(table: ShardedTable, intent: WriteIntent, write: TableWrite, context: RequestContext) -> Reply:
    messages = await context.run(partial(_parts, table, intent, write), write.cost)
    change = Change(context)
    await change.prepare(list(messages))
    others = [shard for shard in table.shards if shard.is_ready and shard not in messages]
    versions = asyncio.create_task(poll(others, path_of(table.name), context))
    try:
        answers = await change.send(messages)
        for shard, answer in answers.items():
            table.note_version(shard, answer.read()[0]["parameters"]["version"])
        context.is_committed = True
        for shard, described in (await versions).items():
            table.note_version(shard, described["version"])
    finally:
        versions.cancel()
    write.reply.outputs |= {name: np.array(table.version, INT64) for name in write.version_outputs}
    write.reply.parameters["version"] = table.version
    return write.reply
