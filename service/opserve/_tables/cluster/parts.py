"""A part is one shard's share of a request. This builds the front's message for it, and runs it on the shard."""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._runtime.link import Message
from opserve._runtime.messages import Reply, Request
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.formats.table_schema import ColumnType, Schema, schema_document
from opserve._storage.store import Store
from opserve._storage.transaction import WriteIntent
from opserve._tables.index.indexes import Indexes
from opserve._tables.local import LocalTables
from opserve._tables.tables import Invocation
from opserve._tables.verbs import Verb
from opserve._tensors.writes import parse_reply
from opserve_client._wire.messages import HEADER_LENGTH, write_message
from opserve_kernels._api import Array, Backend

# A write echoes this input in its reply, which the shard keeps for retries. An empty one only fetches that reply.
KEPT = "opserve_kept"
OTHER_SCHEMA = "has another schema now"
_SCHEMA = "opserve_schema"
_FINGERPRINT = "opserve_fingerprint"


@lru_cache(maxsize=1024)
def _digest(columns: tuple[tuple[str, ColumnType], ...]) -> str:
    return hashlib.sha256(json.dumps(schema_document(dict(columns)), sort_keys=True).encode()).hexdigest()[:16]


def digest_of(schema: Schema) -> str:
    return _digest(tuple(schema.items()))


def path_of(stored_name: str) -> str:
    return f"/v2/tables/{stored_name.removeprefix(TABLE_PREFIX)}"


def version_read(reply: Mapping[str, Any]) -> int:
    """Return the version of the one table that a shard's reply came from."""
    return int(reply["parameters"]["versions"].rpartition(":")[2])


def key_header(key: str, purpose: str = "write") -> dict[str, object]:
    """Return the header for a caller's Idempotency-Key, which may hold anything, and so is hashed."""
    return {"idempotency-key": hashlib.sha256(f"{purpose} {key}".encode(errors="surrogatepass")).hexdigest()[:32]}


def part(
    name: str,
    digest: str,
    verb: str,
    arguments: Mapping[str, Any],
    write: WriteIntent | None = None,
    purpose: str = "write",
) -> Message:
    """Return the message that runs a verb on a shard, if its table has the schema with this digest."""
    inputs = {each: value for each, value in arguments.items() if isinstance(value, np.ndarray)}
    parameters = {each: value for each, value in arguments.items() if each not in inputs}
    parameters |= {_SCHEMA: digest, "binary_data_output": True}
    headers: dict[str, object] = {}
    if write is not None:
        assert write.key is not None
        parameters[_FINGERPRINT] = write.fingerprint.hex()
        headers = key_header(write.key, purpose)
    parts, header_length = write_message({"parameters": parameters}, "inputs", inputs, inputs, allow_nan=True)
    if header_length is not None:
        headers[HEADER_LENGTH] = header_length
    return Message("POST", f"{path_of(name)}/{verb}", parts, headers)


class _Part(LocalTables):
    """The tables as one part of a request sees them."""

    _gives_parts = True

    def __init__(self, store: Store, indexes: Indexes, digest: str, kept: Array | None) -> None:
        super().__init__(store, indexes)
        self._digest = digest
        self._kept = kept

    def _check_schema(self, name: str) -> None:
        """Refuse a stale schema: the table may have been changed, or created again, through another front."""
        if digest_of(self.store.find_table(name).schema) != self._digest:
            raise NotFoundError(f"the table {name.removeprefix(TABLE_PREFIX)!r} {OTHER_SCHEMA}")

    async def read(self, invocation: Invocation, max_bytes: int, context: RequestContext) -> Mapping[str, Array]:
        self._check_schema(invocation.name)
        return await super().read(invocation, max_bytes, context)

    async def write(
        self,
        invocation: Invocation,
        intent: WriteIntent,
        reply: Reply,
        context: RequestContext,
        version: Array | None = None,
    ) -> Reply:
        self._check_schema(invocation.name)
        reply.outputs = {} if self._kept is None else {KEPT: self._kept}
        return await super().write(invocation, intent, reply, context)


class ShardTables(LocalTables):
    async def run_verb(
        self, backend: Backend, name: str, verb: Verb, request: Request, context: RequestContext
    ) -> Reply:
        digest = request.parameters.pop(_SCHEMA, "")
        kept = request.inputs.pop(KEPT, None)
        request.fingerprint = bytes.fromhex(request.parameters.pop(_FINGERPRINT, ""))
        if kept is not None and not kept.size:
            earlier = await self.store.earlier_reply(context, request.idempotency_key or "", request.fingerprint)
            return parse_reply(earlier) if earlier else Reply(name, "1", {}, {})
        return await _Part(self.store, self._indexes, digest, kept).run_verb(backend, name, verb, request, context)

    async def describe_cluster(self, context: RequestContext) -> dict[str, Any]:
        """Return this shard's share of what a front reports."""
        budget = self.store.budget
        return {
            "rows": sum(table.state[1] for table in self.store.tables.values()),
            "memory_used_bytes": budget.used_bytes,
            "memory_budget_bytes": budget.limit,
        }
