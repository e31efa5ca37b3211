"""The keyed tables of a front server. The rows are on the shards, and the front only caches the schemas."""

import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from prometheus_client import Metric

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import ConflictError, NotFoundError
from opserve._runtime.link import Message
from opserve._runtime.messages import Download, Reply, Request
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.formats.table_schema import Schema, read_schema, schema_document
from opserve._storage.store import IsSmall, Store, no_table_error, reused_key_error
from opserve._storage.transaction import WriteIntent
from opserve._tables.cluster.download import in_memory, open_download
from opserve._tables.cluster.fan_out import Change, ask
from opserve._tables.cluster.parts import key_header, path_of
from opserve._tables.cluster.reads import read
from opserve._tables.cluster.reports import describe_shards, shard_metrics
from opserve._tables.cluster.shard import Answer, Shard
from opserve._tables.cluster.sharded_table import ShardedTable
from opserve._tables.cluster.writes import TableWrite, recorded_write, send_write, tensors_of
from opserve._tables.costs import write_check_cost
from opserve._tables.tables import Description, Invocation, Tables, Work
from opserve._tables.verbs import Verb
from opserve._tables.writing import checked_write
from opserve._tensors.backends import BackendChoice
from opserve._tensors.controls import argument_cost
from opserve._tensors.residents import deletion_intent
from opserve._tensors.writes import versions_read
from opserve_kernels._api import NATIVE, Array, InvalidArgumentError, UnsupportedError

T = TypeVar("T")
_MAX_CACHED_TABLES = 4096
_log = logging.getLogger("opserve")


def _schema_in(described: Description) -> dict[str, Any]:
    return {member: described[member] for member in ("columns", "key_datatype")}


def _summed(parts: Sequence[Description]) -> Description:
    return parts[0] | {name: sum(each[name] for each in parts) for name in ("rows", "version")}


def _check_unconditional(intent: WriteIntent) -> None:
    if intent.if_version is not None:
        raise UnsupportedError("a cluster has no snapshot across its shards, so its tables take no if_version")


@contextmanager
def _naming_the_key(intent: WriteIntent) -> Iterator[None]:
    """Restate a shard's conflict with the caller's Idempotency-Key, since the shards know only its hash."""
    try:
        yield
    except ConflictError:
        raise reused_key_error(intent.key) from None


class ClusterTables(Tables):
    """Shard 0 is the first to get a table and the last to lose it, so it settles which schema a name has."""

    def __init__(self, shards: Sequence[Shard], store: Store) -> None:
        super().__init__(store)
        self._shards = shards
        self._cached: dict[str, ShardedTable] = {}
        if store.tables:
            hidden = ", ".join(name.removeprefix(TABLE_PREFIX) for name in store.tables)
            _log.warning("the tables in --data are kept, but not served while --ray is given: %s", hidden)

    def _cache(self, name: str, described: Description) -> ShardedTable:
        schema = read_schema(_schema_in(described))
        table = self._cached.get(name)
        if table is None or list(table.schema.items()) != list(schema.items()):  # The columns' order matters too.
            table = ShardedTable(name, schema, self._shards)
            self._cached[name] = table
            if len(self._cached) > _MAX_CACHED_TABLES:
                del self._cached[next(iter(self._cached))]
        return table

    def _described(self, name: str, answers: Mapping[Shard, Answer]) -> Description:
        parts = [answer.read()[0] for answer in answers.values()]
        table = self._cache(name, parts[0])
        for shard, described in zip(answers, parts, strict=True):
            table.note_version(shard, described["version"])
        return _summed(parts)

    def peek(self, name: str) -> ShardedTable | None:
        return self._cached.get(name)

    async def find(self, name: str, context: RequestContext) -> ShardedTable:
        shard = next((shard for shard in self._shards if shard.is_ready), self._shards[0])
        try:
            [answer] = await ask({shard: Message("GET", path_of(name))}, context)
        except NotFoundError:
            self._cached.pop(name, None)
            raise
        return self._cache(name, answer.read()[0])

    async def _on_table(self, name: str, context: RequestContext, work: Callable[[ShardedTable], Awaitable[T]]) -> T:
        """Run `work` with the cached schema. After an error, fetch the schema again, and retry if it was stale."""
        cached = self._cached.get(name)
        if cached is not None:
            try:
                return await work(cached)
            except (InvalidArgumentError, NotFoundError):
                if await self.find(name, context) is cached:
                    raise
        table = self._cached.get(name) or await self.find(name, context)
        return await work(table)

    async def create(self, name: str, schema: Schema, context: RequestContext) -> Description:
        def put(document: Mapping[str, Any]) -> Message:
            return Message("PUT", path_of(name), [json.dumps(document, separators=(",", ":")).encode()])

        first, *others = self._shards
        change = Change(context)
        await change.prepare(self._shards)
        answers = await change.send({first: put(schema_document(schema))})
        # The table may be there with its columns in another order, which the others must then have too.
        described, _ = answers[first].read()
        answers |= await change.send(dict.fromkeys(others, put(_schema_in(described))))
        return self._described(name, answers)

    async def describe(self, name: str, context: RequestContext) -> Description:
        answers = await ask(dict.fromkeys(self._shards, Message("GET", path_of(name))), context)
        return self._described(name, dict(zip(self._shards, answers, strict=True)))

    async def describe_all(self, context: RequestContext) -> list[Description]:
        by_name: dict[str, list[Description]] = {}
        for answer in await ask(dict.fromkeys(self._shards, Message("GET", "/v2/tables")), context):
            for described in answer.read()[0]["tables"]:
                by_name.setdefault(described["name"], []).append(described)
        return [_summed(parts) for parts in by_name.values() if len(parts) == len(self._shards)]

    async def drop(self, name: str, request: Request, context: RequestContext) -> Reply:
        intent = await context.run(partial(deletion_intent, name, True, request, context), argument_cost(request))
        _check_unconditional(intent)
        message = Message("DELETE", path_of(name), (), key_header(intent.key or secrets.token_hex(16)))
        first, *others = self._shards
        change = Change(context)
        await change.prepare(self._shards)
        self._cached.pop(name, None)
        with _naming_the_key(intent):
            answers = await change.send(dict.fromkeys(others, message), harmless=(NotFoundError,))
            answers |= await change.send({first: message}, harmless=(NotFoundError,))
        if not answers:
            raise no_table_error(name)
        context.is_committed = True
        version = sum(answer.read()[0]["parameters"]["version"] for answer in answers.values())
        return Reply(name, "1", {}, {"version": version})

    async def open_rows(self, name: str, context: RequestContext, stack: ExitStack) -> Download:
        return await open_download(name, self._shards, context, stack)

    async def copy_rows(self, name: str, context: RequestContext) -> Reply:
        with ExitStack() as stack:
            download = await self.open_rows(name, context, stack)
            return await in_memory(download, self.store, context)

    async def in_transaction(
        self,
        context: RequestContext,
        tensors: Collection[str],
        tables: Collection[str],
        write: WriteIntent | None,
        work: Work,
        is_small: IsSmall,
    ) -> Reply:
        if write is None or not write.is_table:  # A read that waits for shards is too slow to overtake a write.
            return await self._under_locks(context, tensors, write, work, lambda: not tables and is_small())
        _check_unconditional(write)
        if write.key is not None and len(tables) > 1:  # A retry must send what the first try computed.
            table = await self._table_or_none(write.name, context)
            if table:
                with _naming_the_key(write):
                    earlier = await recorded_write(table, write, None, context)
                    if earlier:
                        return await send_write(table, write, earlier, context)
        async with self.store.transaction(context, tensors) as transaction:
            return await work(transaction)

    async def _table_or_none(self, name: str, context: RequestContext) -> ShardedTable | None:
        try:
            return await self.find(name, context)
        except NotFoundError:  # The step that writes will say so.
            return None

    def backends_for(self, verb: Verb, backends: BackendChoice) -> BackendChoice:
        backends.note_use(NATIVE)
        return backends.on_the_host("a cluster's tables lie on its shards")

    async def read(self, invocation: Invocation, max_bytes: int, context: RequestContext) -> Mapping[str, Array]:
        name, verb, arguments, _ = invocation
        transaction = invocation.transaction

        async def run(table: ShardedTable) -> Mapping[str, Array]:
            outputs = await read(verb, table, arguments, max_bytes, context)
            transaction.versions_read[name] = table.version
            return outputs

        return await self._on_table(name, context, run)

    async def write(
        self,
        invocation: Invocation,
        intent: WriteIntent,
        reply: Reply,
        context: RequestContext,
        version: Array | None = None,
    ) -> Reply:
        name, verb, arguments, _ = invocation
        transaction = invocation.transaction
        if intent.key is None and verb.name == "add":
            raise InvalidArgumentError("on a cluster, add needs an Idempotency-Key header, so that a retry is safe")
        has_read_a_table = any(each.startswith(TABLE_PREFIX) for each in transaction.versions_read)
        keyed = intent
        if intent.key is None:  # With a key of its own, the front can send a part again if a shard restarts.
            keyed = intent._replace(key=secrets.token_hex(16), fingerprint=b"\0")
        reply.parameters |= versions_read(transaction)
        version_outputs = [output for output, tensor in reply.outputs.items() if tensor is version]

        async def run(table: ShardedTable) -> Reply:
            cost = write_check_cost(table.schema, arguments)
            keys, columns, _ = await context.run(partial(checked_write, verb, table.schema, arguments), cost)
            write = TableWrite(verb.name, tensors_of(table, keys, columns or {}), reply, version_outputs)
            if intent.key is not None and has_read_a_table:
                write = await recorded_write(table, intent, write, context) or write
            return await send_write(table, keyed, write, context)

        transaction.check_files()
        transaction.tensors_read.clear()  # After the write, it is too late to refuse it over a changed file.
        with _naming_the_key(intent):
            return await self._on_table(name, context, run)

    async def describe_cluster(self, context: RequestContext) -> dict[str, Any]:
        return {"shards": await describe_shards(self._shards, context)}

    async def metrics(self, context: RequestContext) -> Iterable[Metric]:
        return await shard_metrics(self._shards, context)
