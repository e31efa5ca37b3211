"""What every write shares: its intent, its reply, and the stored form of that reply for a retry."""

import hashlib
import json
from functools import partial
from typing import Any

from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Reply, Request
from opserve._storage.resident import allocate
from opserve._storage.store import Store
from opserve._storage.transaction import SHARED_UPDATE_BYTES, Transaction, WriteIntent
from opserve._tensors.backends import BackendChoice
from opserve._tensors.controls import Controls
from opserve_client._wire.messages import read_message, write_message
from opserve_client._wire.tensors import BYTES, NAMES, to_bytes
from opserve_kernels._api import (
    FREE,
    NATIVE,
    UNKNOWN,
    WAITS,
    BoundOp,
    InvalidArgumentError,
    OpVariant,
    RowWrite,
    TensorOrSpec,
    TensorSpec,
    TooLargeError,
    device_of,
    show,
)

_MAX_KEY_LENGTH = 255
_MAX_KEPT_BYTES = 1 << 24


def written_name(variant: OpVariant, out: str | None, mutated: str | None) -> str | None:
    """Return the resident tensor that a call writes, if any. `mutated` is the one that an in-place op was given."""
    if out is not None and len(variant.op.outputs) > 1:
        raise InvalidArgumentError(f"{variant.name} has several outputs, so it takes no out")
    if mutated is not None and out not in (None, mutated):
        raise InvalidArgumentError(f"{variant.name} writes @{mutated}, so it cannot also write out=@{out}")
    return out if mutated is None else mutated


def _fingerprint(request: Request, meaning: Any) -> bytes:
    """Hash what the request means, not its bytes: a form's boundary or a timeout may differ in a retry."""
    inputs = sorted(request.inputs.items())
    described = [meaning, list(request.outputs), [(name, NAMES[each.dtype], each.shape) for name, each in inputs]]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for _, tensor in inputs:
        digest.update(to_bytes(tensor))
    return digest.digest()[:16]


def write_intent(
    name: str | None,
    controls: Controls,
    request: Request,
    context: RequestContext,
    *meaning: Any,
    updates_rows_only: bool = False,
    is_table: bool = False,
) -> WriteIntent | None:
    """Describe the write to `name`, if there is one. `meaning` and the inputs make up the request's fingerprint."""
    if name is None:
        if controls.if_version is not None:
            raise InvalidArgumentError(
                "if_version is for a request that writes a resident tensor, and this one does not"
            )
        return None
    context.check_may_write(show(name))
    key = request.idempotency_key
    if key is None:
        return WriteIntent(
            name, context.account, controls.if_version, updates_rows_only=updates_rows_only, is_table=is_table
        )
    if not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise InvalidArgumentError(f"an Idempotency-Key must have 1 to {_MAX_KEY_LENGTH} characters, not {len(key)}")
    fingerprint = request.fingerprint or _fingerprint(request, [name, controls.if_version, *meaning])
    return WriteIntent(name, context.account, controls.if_version, key, fingerprint, updates_rows_only, is_table)


def is_small_update(bound: BoundOp) -> bool:
    """Return whether an op that declares a `RowUpdate` may share its commit with others."""
    assert bound.op.row_update is not None
    depth = bound.tensors[bound.op.row_update.coordinates].shape[-1]
    row = TensorSpec(bound.plan.out.dtype, bound.plan.out.shape[depth:])
    return max(bound.cost_in_place().nbytes, row.nbytes) <= SHARED_UPDATE_BYTES


def versions_read(transaction: Transaction) -> dict[str, Any]:
    read = ",".join(f"{name}:{version}" for name, version in transaction.versions_read.items())
    return {"versions": read} if read else {}


def written(transaction: Transaction, tensor: TensorOrSpec) -> dict[str, Any]:
    """Return the response parameters of a write. With the datatype and shape, the SDK needs no second request."""
    return {
        "version": transaction.next_version,
        "datatype": NAMES[tensor.dtype],
        "shape": ",".join(map(str, tensor.shape)),
    }


def _check_storable(result: TensorSpec) -> None:
    if result.dtype == BYTES:
        raise InvalidArgumentError("a resident tensor cannot be written as BYTES")


async def write_result(
    store: Store,
    context: RequestContext,
    transaction: Transaction,
    bound: BoundOp,
    backends: BackendChoice,
    in_place: bool,
    reply: Reply,
) -> Reply:
    """Run a checked op as the request's write, and complete `reply`."""

    def completed() -> bytes:
        reply.parameters |= {
            "backend": backends.names_used,
            **versions_read(transaction),
            **written(transaction, result),
        }
        return serialise_reply(reply, transaction)

    result = bound.plan.out
    _check_storable(result)
    if in_place and bound.op.row_update:
        has_device_tensors = any(map(device_of, bound.tensors.values()))
        update = RowWrite(await context.run(bound.on_host, WAITS if has_device_tensors else FREE))
        if transaction.can_update_rows(update):
            backends.note_use(NATIVE)
            await transaction.update_rows(update, completed)
            return reply
    if UNKNOWN in result.shape:  # The kernel finds the size, and gives its result memory of its own.
        outputs = await context.run(partial(backends.run, bound), backends.cost(bound))
        result = TensorSpec(outputs["out"].dtype, outputs["out"].shape)
        _check_storable(result)
        context.account.reserve(result.nbytes, "the result")
    else:
        context.account.reserve(result.nbytes, "the result")
        outputs = await context.run(partial(backends.run, bound, allocate(result)), backends.cost(bound))
    async with store.stage_tensor(context, outputs["out"]) as snapshot:
        await transaction.replace(outputs["out"], snapshot, completed)
    return reply


def serialise_reply(reply: Reply, transaction: Transaction) -> bytes:
    """Return what to keep for a retry, which is nothing unless the write has an Idempotency-Key."""
    if transaction.write is None or transaction.write.key is None:
        return b""
    return pack_reply(reply)


def pack_reply(reply: Reply) -> bytes:
    members = {"model_name": reply.model_name, "model_version": reply.model_version, "parameters": reply.parameters}
    parts, _ = write_message(members, "outputs", reply.outputs, binary=reply.outputs)
    if sum(map(len, parts)) > _MAX_KEPT_BYTES:
        raise TooLargeError(
            f"with an Idempotency-Key, what is kept for a retry may have at most {_MAX_KEPT_BYTES} bytes"
        )
    return b"".join([len(parts[0]).to_bytes(4, "little"), *parts])


def parse_reply(stored: bytes) -> Reply:
    header_length = int.from_bytes(stored[:4], "little")
    members, outputs = read_message(memoryview(stored)[4:], header_length, "outputs")
    return Reply(members["model_name"], members["model_version"], outputs, members["parameters"])
