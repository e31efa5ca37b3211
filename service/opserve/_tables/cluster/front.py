"""The keyed tables of a front server. The rows are on the shards, and the front only caches the schemas."""

import asyncio
import json
import logging
import secrets
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

from prometheus_client import Metric

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import ConflictError, IncompleteError, NotFoundError
from opserve._runtime.link import Message
from opserve._runtime.messages import Download, Reply, Request
from opserve._runtime.metrics import table_metrics
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.formats.table_schema import IndexSettings, Schema, column_document, schema_document, schema_in
from opserve._storage.store import IsSmall, Store, no_table_error, reused_key_error
from opserve._storage.transaction import WriteIntent
from opserve._tables.cluster.download import in_memory, open_download
from opserve._tables.cluster.fan_out import Change, ask, poll
from opserve._tables.cluster.parts import OTHER_SCHEMA, key_header, path_of
from opserve._tables.cluster.reads import read
from opserve._tables.cluster.reports import describe_shards, shard_metrics
from opserve._tables.cluster.shard import Answer, Shard
from opserve._tables.cluster.sharded_table import ShardedTable
from opserve._tables.cluster.writes import TableWrite, arguments_for_shards, recorded_write, send_write
from opserve._tables.costs import write_check_cost
from opserve._tables.tables import Description, Invocation, Tables, Work
from opserve._tables.verbs import Verb
from opserve._tensors.backends import BackendChoice
from opserve._tensors.controls import argument_cost
from opserve._tensors.residents import deletion_intent
from opserve._tensors.writes import versions_read
from opserve_kernels._api import NATIVE, WAITS, Array, InvalidArgumentError, UnsupportedError

T = TypeVar("T")
_MAX_CACHED_TABLES = 4096
_MAX_ALIGNMENTS = 4  # A request is tried again so often while columns are being added.
_INDEX_STATES = ("failed", "building", "ready")
_log = logging.getLogger("opserve")


def _schema_in(described: Description) -> dict[str, Any]:
    return {member: described[member] for member in ("columns", "key_datatype")}


def _summed_index(parts: Sequence[Description | None]) -> Description:
    """Describe an index from those of the shards. The shard that is furthest from ready speaks for all."""
    present = [each for each in parts if each is not None]
    summed = min(present, key=lambda each: (_INDEX_STATES.index(each["state"]), each["measured_recall"]))
    summed = summed | {name: sum(each[name] for each in present) for name in ("rows", "bytes")}
    if len(present) < len(parts):
        summed |= {"state": "failed", "error": "some shards have no such index; create it or drop it again"}
    return summed


def _summed(parts: Sequence[Description]) -> Description:
    summed = parts[0] | {name: sum(each[name] for each in parts) for name in ("rows", "bytes", "version")}
    indexes = [each.get("indexes", {}) for each in parts]
    columns = {column: None for each in indexes for column in each}
    if columns:
        summed["indexes"] = {column: _summed_index([each.get(column) for each in indexes]) for column in columns}
    return summed


def _json_message(method: str, path: str, document: Mapping[str, Any]) -> Message:
    return Message(method, path, [json.dumps(document, separators=(",", ":"), ensure_ascii=False).encode()])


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
        schema = schema_in(described)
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

    async def _align(self, name: str, context: RequestContext) -> None:
        """Give every shard the columns that the first has. That completes an `add_columns` that was cut short."""
        self._cached.pop(name, None)
        first, *others = self._shards
        [answer] = await ask({first: Message("GET", path_of(name))}, context)
        described, _ = answer.read()
        patch = _json_message("PATCH", path_of(name), {"columns": described["columns"]})
        with suppress(ConflictError):  # The table has been created again meanwhile.
            await ask({shard: patch for shard in others if shard.is_ready}, context)
        self._cache(name, described)

    async def _aligning(self, name: str, context: RequestContext, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work`, and again if a shard has another schema. Each part of a write has a key, so that is safe."""
        for _ in range(_MAX_ALIGNMENTS):
            try:
                return await work()
            except (NotFoundError, IncompleteError) as error:
                if OTHER_SCHEMA not in str(error):
                    raise
            await self._align(name, context)
        return await work()

    async def _on_table(self, name: str, context: RequestContext, work: Callable[[ShardedTable], Awaitable[T]]) -> T:
        """Run `work` with the cached schema. After an error, fetch the schema again, and retry if it was stale."""

        async def with_schema() -> T:
            return await work(self._cached.get(name) or await self.find(name, context))

        cached = self._cached.get(name)
        try:
            return await self._aligning(name, context, with_schema)
        except (InvalidArgumentError, NotFoundError):
            if cached is None or await self.find(name, context) is cached:
                raise
        return await self._aligning(name, context, with_schema)

    async def create(self, name: str, schema: Schema, context: RequestContext) -> Description:
        put = partial(_json_message, "PUT", path_of(name))
        first, *others = self._shards
        change = Change(context)
        await change.prepare(self._shards)
        answers = await change.send({first: put(schema_document(schema))})
        # The table may be there with its columns in another order, which the others must then have too.
        described, _ = answers[first].read()
        answers |= await change.send(dict.fromkeys(others, put(_schema_in(described))))
        return self._described(name, answers)

    async def add_columns(self, name: str, columns: Schema, context: RequestContext) -> Description:
        patch = partial(_json_message, "PATCH", path_of(name))
        first, *others = self._shards
        change = Change(context)
        await change.prepare(self._shards)
        answers = await change.send(
            {first: patch({"columns": {each: column_document(columns[each]) for each in columns}})}
        )
        # The others get all of the first shard's columns, so they have its order even if they missed an earlier change.
        answers |= await change.send(dict.fromkeys(others, patch({"columns": answers[first].read()[0]["columns"]})))
        return self._described(name, answers)

    async def set_index(
        self, name: str, column: str, settings: IndexSettings | None, context: RequestContext
    ) -> Description:
        path = f"{path_of(name)}/indexes/{quote(column, safe='')}"
        first, *others = self._shards
        change = Change(context)
        await change.prepare(self._shards)
        if settings is not None:
            await self._align(name, context)
            message = _json_message("PUT", path, settings._asdict())
            await change.send({first: message})
            await change.send(dict.fromkeys(others, message))
        elif not await change.send(dict.fromkeys(self._shards, Message("DELETE", path)), harmless=(NotFoundError,)):
            await ask({first: Message("DELETE", path)}, context)  # No shard had it, so this raises the error.
        return await self.describe(name, context)

    async def describe(self, name: str, context: RequestContext) -> Description:
        answers = await ask(dict.fromkeys(self._shards, Message("GET", path_of(name))), context)
        return self._described(name, dict(zip(self._shards, answers, strict=True)))

    async def describe_all(self, context: RequestContext) -> list[Description]:
        answers = await ask(dict.fromkeys(self._shards, Message("GET", "/v2/tables")), context)
        return self._on_every_shard(answer.read()[0] for answer in answers)

    def _on_every_shard(self, listings: Iterable[Mapping[str, Any]]) -> list[Description]:
        by_name: dict[str, list[Description]] = {}
        for listing in listings:
            for described in listing["tables"]:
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
        return await self._aligning(name, context, partial(open_download, name, self._shards, context, stack))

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
        name = invocation.name
        transaction = invocation.transaction

        async def run(table: ShardedTable) -> Mapping[str, Array]:
            outputs = await read(table, invocation, max_bytes, context)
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
        name, verb, arguments, _, _ = invocation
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
            cost = write_check_cost(table.schema, arguments) if arguments.get("filter") is None else WAITS
            tensors, parameters = await context.run(partial(arguments_for_shards, invocation, table.schema), cost)
            write = TableWrite(verb.name, tensors, parameters, reply, version_outputs)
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
        """A table is left out while a shard does not answer, since a part of its size would mislead."""
        list_tables = Message("GET", "/v2/tables", is_monitoring=True)
        of_shards, listings = await asyncio.gather(
            shard_metrics(self._shards, context), poll(self._shards, list_tables, context)
        )
        return *of_shards, *table_metrics(self._on_every_shard(listings.values()))
