"""What every write shares: its intent, its reply, and the stored form of that reply for a retry."""

import hashlib
import json
from typing import Any

from opserve._core.controls import Controls
from opserve._core.messages import Reply, Request
from opserve._errors import ForbiddenError
from opserve._store.store import Transaction, WriteIntent
from opserve_client._wire.messages import read_message, write_message
from opserve_client._wire.tensors import NAMES, to_bytes
from opserve_kernels._blocking import may_block
from opserve_kernels._catalogue.declaration import TensorOrSpec
from opserve_kernels._errors import InvalidArgumentError, TooLargeError, show

_MAX_KEY_LENGTH = 255
_MAX_KEPT_BYTES = 1 << 24


def _fingerprint(request: Request, meaning: Any) -> bytes:
    """Of what the request means, not of its bytes: a form's boundary or a timeout may differ in a retry."""
    may_block()
    inputs = sorted(request.inputs.items())
    described = [meaning, list(request.outputs), [(name, NAMES[each.dtype], each.shape) for name, each in inputs]]
    digest = hashlib.sha256(json.dumps(described, sort_keys=True).encode())
    for _, tensor in inputs:
        digest.update(to_bytes(tensor))
    return digest.digest()[:16]


def write_intent(name: str | None, controls: Controls, request: Request, *meaning: Any) -> WriteIntent | None:
    """The write to `name`, if there is one. `meaning` is what, beside its inputs, makes the request the one it is."""
    if name is None:
        if controls.if_version is not None:
            raise InvalidArgumentError(
                "if_version is for a request that writes a resident tensor, and this one does not"
            )
        return None
    if not request.may_write:
        raise ForbiddenError(f"a read key may not write a tensor, and this request writes {show(name)}")
    key = request.idempotency_key
    if key is None:
        return WriteIntent(name, request.account, controls.if_version)
    if not 0 < len(key) <= _MAX_KEY_LENGTH:
        raise InvalidArgumentError(f"an Idempotency-Key must have 1 to {_MAX_KEY_LENGTH} characters, not {len(key)}")
    fingerprint = _fingerprint(request, [name, controls.if_version, *meaning])
    return WriteIntent(name, request.account, controls.if_version, key, fingerprint)


def versions_read(transaction: Transaction) -> dict[str, Any]:
    read = ",".join(f"{name}:{version}" for name, version in transaction.versions.items())
    return {"versions": read} if read else {}


def written(transaction: Transaction, tensor: TensorOrSpec) -> dict[str, Any]:
    """The response parameters of a write. The datatype and shape spare a handle a second request."""
    return {
        "version": transaction.next_version,
        "datatype": NAMES[tensor.dtype],
        "shape": ",".join(map(str, tensor.shape)),
    }


def serialise_reply(reply: Reply) -> bytes:
    members = {"model_name": reply.model_name, "model_version": reply.model_version, "parameters": reply.parameters}
    parts, _ = write_message(members, "outputs", reply.outputs, binary=reply.outputs)
    if sum(map(len, parts)) > _MAX_KEPT_BYTES:
        raise TooLargeError(f"with an Idempotency-Key, a write's outputs may have at most {_MAX_KEPT_BYTES} bytes")
    return b"".join([len(parts[0]).to_bytes(4, "little"), *parts])


def parse_reply(stored: bytes) -> Reply:
    members, outputs = read_message(memoryview(stored)[4:], int.from_bytes(stored[:4], "little"), "outputs")
    return Reply(members["model_name"], members["model_version"], outputs, members["parameters"])
