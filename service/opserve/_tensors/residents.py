"""Uploads, downloads, deletes and describes resident tensors."""

from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from opserve._runtime.budget import MemoryAccount
from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Download, Reply, Request
from opserve._storage.resident import PIECE_BYTES, Resident, SnapshotReader, allocate
from opserve._storage.store import Store
from opserve._storage.tables.reader import TableReader
from opserve._storage.transaction import WriteIntent
from opserve._tensors.controls import Controls, argument_cost, split_controls
from opserve._tensors.writes import parse_reply, serialise_reply, versions_read, write_intent, written
from opserve_client._wire.tensors import BYTES, NAMES, Buffer
from opserve_kernels._api import (
    WAITS,
    Array,
    Cost,
    InvalidArgumentError,
    TensorSpec,
    show,
    suggest,
)

_ADOPTED_SHARE = 0.99  # A tensor that fills this share of the request's body is stored in place, without a copy.


def describe_tensor(name: str, resident: Resident) -> dict[str, Any]:
    array = resident.array
    described = {"name": name, "datatype": NAMES[array.dtype], "shape": list(array.shape), "version": resident.version}
    if resident.file is not None:
        described["file"] = resident.file.path.name
    if resident.key is not None:
        described["key"] = resident.key
    return described


def _controls(request: Request, context: RequestContext) -> Controls:
    controls, rest = split_controls(request, context)
    if rest or controls.out:
        name = next(iter(rest), "out")
        raise InvalidArgumentError(f"this route has no argument {show(name)}{suggest(name, ['if_version'])}")
    return controls


def _only_tensor(request: Request) -> Array:
    tensors = list(request.inputs.values())
    if request.unnamed is not None:
        tensors.append(request.unnamed)
    if len(tensors) != 1:
        raise InvalidArgumentError(f"the body must hold one tensor with its datatype and shape, not {len(tensors)}")
    if tensors[0].dtype == BYTES:
        raise InvalidArgumentError("a resident tensor cannot be BYTES")
    return tensors[0]


def _in_own_memory(tensor: Array, body: memoryview | None, account: MemoryAccount) -> Array:
    """Return the tensor in memory that the store can keep, which may be the request's body."""
    shared_bytes = len(body) if body and np.may_share_memory(tensor, np.frombuffer(body, np.uint8)) else 0
    if tensor.flags.writeable and tensor.nbytes >= _ADOPTED_SHARE * shared_bytes:
        account.reserve(tensor.nbytes, "the tensor", already_held=tensor.nbytes)
        return tensor
    account.reserve(tensor.nbytes, "the tensor")
    copy = allocate(TensorSpec(tensor.dtype, tensor.shape))
    copy[...] = tensor
    return copy


async def put_tensor(store: Store, name: str, request: Request, context: RequestContext) -> Reply:
    controls = await context.run(partial(_controls, request, context), argument_cost(request))
    sent = _only_tensor(request)
    tensor = await context.run(partial(_in_own_memory, sent, request.body, context.account), Cost(2 * sent.nbytes))
    request.inputs = {"": tensor}
    write = await context.run(partial(write_intent, name, controls, request, context, "put"), argument_cost(request))
    if store.folder and write and (write.key is not None or write.if_version is not None):
        # A retry or a conflict need not wait for the disk, or find room on it.
        async with store.transaction(context, (), write) as transaction:
            if transaction.earlier_reply:
                return parse_reply(transaction.earlier_reply)
    async with store.stage_tensor(context, tensor) as snapshot, store.transaction(context, (), write) as transaction:
        if transaction.earlier_reply:
            return parse_reply(transaction.earlier_reply)
        reply = Reply(name, "1", {}, written(transaction, tensor))
        await transaction.replace(tensor, snapshot, partial(serialise_reply, reply, transaction))
    return reply


def deletion_intent(name: str, is_table: bool, request: Request, context: RequestContext) -> WriteIntent:
    if request.inputs or request.unnamed is not None or request.raw is not None:
        raise InvalidArgumentError("a DELETE takes no tensor; to remove rows of a table, use its verb delete")
    write = write_intent(name, _controls(request, context), request, context, "delete", is_table=is_table)
    assert write is not None
    return write


async def delete_whole(store: Store, name: str, is_table: bool, request: Request, context: RequestContext) -> Reply:
    """Delete a tensor, or the table with this stored name."""
    write = await context.run(partial(deletion_intent, name, is_table, request, context), argument_cost(request))
    async with store.transaction(context, (), write) as transaction:
        if transaction.earlier_reply:
            return parse_reply(transaction.earlier_reply)
        reply = Reply(name, "1", {}, {"version": transaction.next_version})
        await transaction.delete(partial(serialise_reply, reply, transaction))
    return reply


async def copy_tensor(store: Store, name: str, context: RequestContext) -> Reply:
    """Begin a download that needs the whole tensor at once, so that writers need not wait while it is encoded."""
    async with store.transaction(context, [name]) as transaction:
        tensor = await context.run(partial(transaction.read, name))
        context.account.charge(tensor.nbytes)
        copy = await context.run(tensor.copy, Cost(2 * tensor.nbytes))
        return Reply(name, "1", {"out": copy}, versions_read(transaction))


def pieces_of(
    store: Store, reader: SnapshotReader | TableReader, nbytes: int, context: RequestContext
) -> Callable[[], Awaitable[Buffer | None]]:
    """Return a download's `next_piece`."""
    # However full the store is, its tensors can be fetched.
    context.account.charge(min(nbytes, PIECE_BYTES, store.budget.limit - store.budget.resident_bytes))
    return partial(context.run, partial(next, reader.pieces(), None), WAITS)


async def open_tensor(store: Store, name: str, context: RequestContext, stack: ExitStack) -> Download:
    """Begin a download in pieces, which `stack` ends."""
    async with store.transaction(context, [name]) as transaction:
        tensor = await context.run(partial(transaction.read, name))
        reader = stack.enter_context(transaction.open_reader(tensor))
    next_piece = pieces_of(store, reader, tensor.nbytes, context)
    return Download(name, versions_read(transaction), {"out": reader.spec}, {"out": tensor.nbytes}, next_piece)
