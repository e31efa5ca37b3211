"""Uploading, deleting and describing resident tensors."""

from typing import Any

import numpy as np

from opserve._core.controls import Controls, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.writes import parse_reply, serialise_reply, write_intent, written
from opserve._store.resident import Resident, allocate
from opserve._store.store import Store
from opserve_client._wire.tensors import BYTES, NAMES
from opserve_kernels._catalogue.declaration import TensorSpec
from opserve_kernels._datatypes import Array
from opserve_kernels._errors import InvalidArgumentError, show, suggest

_ADOPTED_SHARE = 0.99  # A tensor that is this much of its body keeps the body's memory, rather than a copy.


def describe_tensor(name: str, resident: Resident) -> dict[str, Any]:
    array = resident.array
    described = {"name": name, "datatype": NAMES[array.dtype], "shape": list(array.shape), "version": resident.version}
    if resident.file is not None:
        described["file"] = resident.file.path.name
    if resident.key is not None:
        described["key"] = resident.key
    return described


def _controls(request: Request) -> Controls:
    controls, rest = split_controls(request)
    for name in [*rest, *(["out"] if controls.out else [])]:
        raise InvalidArgumentError(f"this route has no argument {show(name)}{suggest(name, ['if_version'])}")
    return controls


def _only_tensor(request: Request) -> Array:
    tensors = [*request.inputs.values(), *([] if request.unnamed is None else [request.unnamed])]
    if len(tensors) != 1:
        raise InvalidArgumentError(f"the body must hold one tensor with its datatype and shape, not {len(tensors)}")
    if tensors[0].dtype == BYTES:
        raise InvalidArgumentError("a resident tensor cannot be BYTES")
    return tensors[0]


def _in_own_memory(tensor: Array, request: Request) -> Array:
    """The request's body may be given up to the store."""
    is_view = np.may_share_memory(tensor, np.frombuffer(request.body, np.uint8))
    if tensor.flags.writeable and tensor.nbytes >= (_ADOPTED_SHARE * len(request.body) if is_view else 0):
        request.account.reserve(tensor.nbytes, "the tensor", already_held=tensor.nbytes)
        return tensor
    request.account.reserve(tensor.nbytes, "the tensor")
    copy = allocate(TensorSpec(tensor.dtype, tensor.shape))
    copy[...] = tensor
    return copy


def put_tensor(store: Store, name: str, request: Request) -> Reply:
    controls, tensor = _controls(request), _in_own_memory(_only_tensor(request), request)
    request.inputs = {"": tensor}
    write = write_intent(name, controls, request, "put")
    if write and (write.key is not None or write.if_version is not None):
        with store.transaction(
            (), write
        ) as transaction:  # A retry or a conflict need not wait for the disk, or find room on it.
            if transaction.earlier_reply:
                return parse_reply(transaction.earlier_reply)
    with store.stage(tensor) as snapshot, store.transaction((), write) as transaction:
        if transaction.earlier_reply:
            return parse_reply(transaction.earlier_reply)
        controls.check_active()
        reply = Reply(name, "1", {}, written(transaction, tensor))
        transaction.replace(tensor, snapshot, serialise_reply(reply))
    return reply


def delete_tensor(store: Store, name: str, request: Request) -> Reply:
    controls = _controls(request)
    with store.transaction((), write_intent(name, controls, request, "delete")) as transaction:
        if transaction.earlier_reply:
            return parse_reply(transaction.earlier_reply)
        controls.check_active()
        reply = Reply(name, "1", {}, {"version": transaction.next_version})
        transaction.delete(serialise_reply(reply))
    return reply
