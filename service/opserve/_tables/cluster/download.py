"""Joins the shards' downloads into one, a piece at a time, so that a table may be far larger than the front."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._runtime.link import Head, Link, Links, Message
from opserve._runtime.messages import Download, Reply
from opserve._storage.store import Store
from opserve._tables.cluster.fan_out import side_by_side
from opserve._tables.cluster.parts import OTHER_SCHEMA, path_of, version_read
from opserve._tables.cluster.shard import Shard
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import Description, descriptions
from opserve_client._wire.tensors import aligned_buffer, from_bytes
from opserve_kernels._api import TensorSpec, charge_memory, check_fits, text_cost

_BUFFERED_BYTES = 1 << 20  # Each connection may have read about this far ahead.


async def _begin(stack: ExitStack, links: Links, link: Link, head: Head) -> tuple[Link, dict[str, Any]]:
    stack.callback(links.discard, link)
    header = await link.fill(memoryview(bytearray(head.header_length or 0)))
    return link, parse_object(header)


async def _pieces(
    sources: Mapping[Shard, tuple[Link, Mapping[str, Description]]], names: list[str]
) -> AsyncIterator[bytes]:
    for name in names:
        for shard, (link, tensors) in sources.items():
            left = tensors[name].binary_size
            while left:
                try:
                    piece = await link.read_some(left)
                except OSError as error:
                    raise shard.absence(error) from None
                left -= len(piece)
                yield piece


async def open_download(table: str, shards: Sequence[Shard], context: RequestContext, stack: ExitStack) -> Download:
    """Have every shard take its snapshot now. The download then reads each column from one shard after another."""
    context.account.charge(_BUFFERED_BYTES * len(shards))
    message = Message("GET", f"{path_of(table)}/rows")
    opening = {shard: shard.send(message, context, partial(_begin, stack)) for shard in shards}
    sources = {}
    version = 0
    replies = await side_by_side(opening, context)
    for shard, (link, reply) in zip(shards, replies, strict=True):
        sources[shard] = link, {each.name: each for each in descriptions(reply, "outputs")}
        version += version_read(reply)
    parts = [tensors for _, tensors in sources.values()]
    layouts = [[(each.name, each.dtype, each.shape[1:]) for each in tensors.values()] for tensors in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise NotFoundError(f"the table {OTHER_SCHEMA}, on some of its shards")
    rows = sum(tensors["keys"].shape[0] for tensors in parts)
    whole = {name: TensorSpec(dtype, (rows, *shape)) for name, dtype, shape in layouts[0]}
    sizes = {name: sum(tensors[name].binary_size or 0 for tensors in parts) for name in whole}
    next_piece = partial(anext, _pieces(sources, list(whole)), None)
    return Download(table, {"versions": f"{table}:{version}"}, whole, sizes, next_piece)


async def in_memory(download: Download, store: Store, context: RequestContext) -> Reply:
    """Read a whole download. No piece of it spans two tensors."""
    for name, spec in download.specs.items():
        check_fits(spec, store.available_bytes(context.account))
        context.account.charge(download.sizes[name])
    outputs = {}
    for name, spec in download.specs.items():
        memory = aligned_buffer(download.sizes[name])
        at = 0
        while at < len(memory):
            piece = await download.next_piece()
            if not piece:
                break
            memory[at : at + len(piece)] = piece
            at += len(piece)
        outputs[name] = await context.run(partial(from_bytes, memory, *spec, charge_memory), text_cost(len(memory)))
    return Reply(download.name, "1", outputs, download.parameters)
