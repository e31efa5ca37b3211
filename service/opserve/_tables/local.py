"""Keyed tables that lie in the server's own store."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from prometheus_client import Metric

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import ConflictError, NotFoundError
from opserve._runtime.messages import Download, Reply, Request
from opserve._runtime.metrics import table_metrics
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.formats.table_schema import KEY, Definition, IndexSettings, Schema, check_limits, schema_document
from opserve._storage.store import IsSmall, Store
from opserve._storage.tables.reader import TableReader
from opserve._storage.tables.table import Table
from opserve._storage.tables.writes import KeyedWrite
from opserve._storage.transaction import WriteIntent
from opserve._tables.columns import searched_column, tensor_name
from opserve._tables.costs import filter_cost, gathering_cost, parameter_cost, scan_cost, write_check_cost
from opserve._tables.filters import typed_filter
from opserve._tables.index.indexes import Indexes
from opserve._tables.reading import bag, lookup
from opserve._tables.scanning import count, scan
from opserve._tables.searching import search
from opserve._tables.source import Source
from opserve._tables.tables import Description, Invocation, Tables, Work, with_keys_as_asked
from opserve._tables.writing import checked_write, filtered_delete
from opserve._tensors.residents import delete_whole, pieces_of
from opserve._tensors.writes import serialise_reply, versions_read
from opserve_kernels._api import SORT_COST, WAITS, Array, Cost, TensorSpec, charge_memory


def _difference(old: Schema, new: Schema) -> str:
    name = next(name for name in {**old, **new} if old.get(name) != new.get(name))
    if name not in old or name not in new:
        return f"it has {'a' if name in old else 'no'} column {name!r}"
    return f"its keys are {old[KEY].datatype}" if name == KEY else f"its column {name!r} is {old[name]}"


def _conflict(name: str, old: Schema, new: Schema) -> ConflictError:
    shown = name.removeprefix(TABLE_PREFIX)
    return ConflictError(f"the table {shown!r} exists with another schema: {_difference(old, new)}")


async def _arguments_of(invocation: Invocation, schema: Schema, context: RequestContext) -> dict[str, Any]:
    """Return the tensors, settled, and the parameters, read."""
    verb = invocation.verb

    def read() -> dict[str, Any]:
        arguments = verb.settle(invocation.arguments, invocation.guesses, schema)
        return arguments | verb.read_parameters(arguments)

    return await context.run(read, parameter_cost(invocation.arguments))


class LocalTables(Tables):
    # A shard adds what a front needs to merge its answers: unrounded sums and scores, and a bag's `found`.
    _gives_parts = False

    def __init__(self, store: Store, indexes: Indexes | None = None) -> None:
        super().__init__(store)
        self._indexes = indexes or Indexes(store)

    def start(self) -> None:
        self._indexes.start()

    async def close(self) -> None:
        await self._indexes.close()

    def _description(self, name: str, table: Table) -> Description:
        version, rows = table.state
        described = {"name": name.removeprefix(TABLE_PREFIX), **schema_document(table.schema)}
        indexes = {column: keeper.describe() for column, keeper in self._indexes.of(name).items()}
        nbytes = table.held_bytes + sum(index["bytes"] for index in indexes.values())
        described |= {"rows": rows, "bytes": nbytes, "version": version}
        return described | {"indexes": indexes} if indexes else described

    def peek(self, name: str) -> Table:
        return self.store.find_table(name)

    async def find(self, name: str, context: RequestContext) -> Table:
        return self.store.find_table(name)

    async def create(self, name: str, schema: Schema, context: RequestContext) -> Description:
        intent = WriteIntent(name, context.account, is_table=True)
        async with self.store.transaction(context, (), intent) as transaction:
            table = self.store.tables.get(name)
            if table is None:
                table = await transaction.create_table(schema)
            elif table.schema != schema:
                raise _conflict(name, table.schema, schema)
            return self._description(name, table)

    async def _redefine(
        self, name: str, change: Callable[[Definition], Definition], context: RequestContext
    ) -> Description:
        intent = WriteIntent(name, context.account, is_table=True)
        async with self.store.transaction(context, (), intent) as transaction:
            table = self.store.find_table(name)
            definition = change(table.definition)
            if definition != table.definition:
                await transaction.redefine_table(definition)
                self._indexes.follow(name)
            return self._description(name, table)

    async def add_columns(self, name: str, columns: Schema, context: RequestContext) -> Description:
        def with_columns(old: Definition) -> Definition:
            schema = {**old.schema, **columns}
            if any(schema[column] != each for column, each in old.schema.items()):
                raise _conflict(name, old.schema, schema)
            check_limits(schema)
            return old._replace(schema=schema)

        return await self._redefine(name, with_columns, context)

    async def set_index(
        self, name: str, column: str, settings: IndexSettings | None, context: RequestContext
    ) -> Description:
        def with_index(old: Definition) -> Definition:
            if settings is not None:
                return old._replace(indexes={**old.indexes, searched_column(old.schema, column): settings})
            if column not in old.indexes:
                raise NotFoundError(f"the table {name.removeprefix(TABLE_PREFIX)!r} has no index on {column[:140]!r}")
            return old._replace(indexes={each: kept for each, kept in old.indexes.items() if each != column})

        if settings is not None:
            await context.run(self._indexes.check_available, WAITS)
        return await self._redefine(name, with_index, context)

    async def describe(self, name: str, context: RequestContext) -> Description:
        return self._description(name, self.store.find_table(name))

    async def describe_all(self, context: RequestContext) -> list[Description]:
        return [self._description(name, self.store.tables[name]) for name in sorted(self.store.tables)]

    async def metrics(self, context: RequestContext) -> Iterable[Metric]:
        return table_metrics(await self.describe_all(context))

    async def drop(self, name: str, request: Request, context: RequestContext) -> Reply:
        reply = await delete_whole(self.store, name, True, request, context)
        self._indexes.follow(name)
        return reply

    async def open_rows(self, name: str, context: RequestContext, stack: ExitStack) -> Download:
        store = self.store
        async with store.transaction(context, [name]) as transaction:
            table = transaction.read_table(name)
            reader = stack.enter_context(TableReader(table, store.budget, store.readers))
            columns = {tensor_name(stored): column for stored, column in table.columns.items()}
            specs = {output: TensorSpec(each.type.dtype, each.cells.shape) for output, each in columns.items()}
            sizes = {output: each.nbytes for output, each in columns.items()}
            next_piece = pieces_of(store, reader, table.nbytes, context)
            return Download(name, versions_read(transaction), specs, sizes, next_piece)

    async def copy_rows(self, name: str, context: RequestContext) -> Reply:
        def copy() -> dict[str, Array]:
            charge_memory(table.nbytes + 2 * sum(table.layout.text_bytes.values()))
            rows = np.arange(table.row_count)
            return {tensor_name(stored): column.values_at(rows) for stored, column in table.columns.items()}

        async with self.store.transaction(context, [name]) as transaction:
            table = transaction.read_table(name)
            outputs = await context.run(copy, Cost(8 * table.nbytes))
            return Reply(name, "1", outputs, versions_read(transaction))

    async def in_transaction(
        self,
        context: RequestContext,
        tensors: Collection[str],
        tables: Collection[str],
        write: WriteIntent | None,
        work: Work,
        is_small: IsSmall,
    ) -> Reply:
        return await self._under_locks(context, [*tensors, *tables], write, work, is_small)

    async def read(self, invocation: Invocation, max_bytes: int, context: RequestContext) -> Mapping[str, Array]:
        name, verb, _, guesses, backends = invocation
        table = invocation.transaction.read_table(name)
        source = Source(table, backends)
        if backends.has_device:
            context.may_use_loop = False
        arguments = await _arguments_of(invocation, table.schema, context)
        if verb.name in ("lookup", "bag"):
            parameters = {parameter.name: arguments[parameter.name] for parameter in verb.parameters}
            read = lookup if verb.name == "lookup" else partial(bag, is_part=self._gives_parts)
            work = partial(read, source, arguments, max_bytes, **parameters)
            return await context.run(work, gathering_cost(table, arguments))
        conditions = partial(typed_filter, arguments["filter"], table.schema, arguments, guesses)
        if verb.name == "count":
            return await context.run(lambda: count(source, conditions()), filter_cost(table, arguments))
        if verb.name == "scan":
            cost = scan_cost(table, arguments)
            outputs = await context.run(lambda: scan(source, conditions(), arguments, max_bytes), cost)
        else:
            indexes = self._indexes.of(name)
            outputs = await search(source, arguments, guesses, indexes, max_bytes, self._gives_parts, context)
        return await with_keys_as_asked(outputs, arguments["keys_as_text"], context)

    async def _checked_write(self, invocation: Invocation, context: RequestContext) -> KeyedWrite:
        name, verb, given, guesses, backends = invocation
        table = invocation.transaction.read_table(name)
        schema = table.schema
        if given.get("filter") is None:
            cost = write_check_cost(schema, given)
            return await context.run(lambda: checked_write(verb, schema, verb.settle(given, guesses, schema)), cost)
        arguments = await _arguments_of(invocation, schema, context)
        context.account.stop_counting()  # However full the budget is, a tenant can be deleted.

        def find_keys() -> KeyedWrite:
            return filtered_delete(Source(table, backends), typed_filter(arguments["filter"], schema, given, guesses))

        return await context.run(find_keys, filter_cost(table, arguments).plus(Cost(SORT_COST * table.row_count)))

    async def write(
        self,
        invocation: Invocation,
        intent: WriteIntent,
        reply: Reply,
        context: RequestContext,
        version: Array | None = None,
    ) -> Reply:
        transaction = invocation.transaction

        def completed() -> bytes:
            if version is not None:
                version.fill(transaction.next_version)
            reply.parameters |= {**versions_read(transaction), "version": transaction.next_version}
            return serialise_reply(reply, transaction)

        write = await self._checked_write(invocation, context)
        if invocation.arguments.get("filter") is not None:
            reply.parameters["deleted"] = write.keys.size
        await transaction.write_keys(write, completed)
        self._indexes.note_write(invocation.name)
        return reply
