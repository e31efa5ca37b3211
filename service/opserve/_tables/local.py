"""Keyed tables that lie in the server's own store."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from functools import partial

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import ConflictError
from opserve._runtime.messages import Download, Reply, Request
from opserve._runtime.names import TABLE_PREFIX
from opserve._storage.formats.table_schema import KEY, Schema, schema_document
from opserve._storage.store import IsSmall
from opserve._storage.table import Table, TableReader
from opserve._storage.transaction import WriteIntent
from opserve._tables.costs import write_check_cost
from opserve._tables.reading import read
from opserve._tables.tables import Description, Invocation, Tables, Work
from opserve._tables.verbs import COLUMN_PREFIX
from opserve._tables.writing import checked_write
from opserve._tensors.residents import delete_whole, download_from
from opserve._tensors.writes import serialise_reply, versions_read
from opserve_kernels._api import Array, Cost, charge_memory


def _description(name: str, table: Table) -> Description:
    version, rows = table.state
    return {"name": name.removeprefix(TABLE_PREFIX), **schema_document(table.schema), "rows": rows, "version": version}


def _difference(old: Schema, new: Schema) -> str:
    name = next(name for name in {**old, **new} if old.get(name) != new.get(name))
    if name not in old or name not in new:
        return f"it has {'a' if name in old else 'no'} column {name!r}"
    document = schema_document(old)
    if name == KEY:
        return f"its keys are {document['key_datatype']}"
    return f"its column {name!r} is {document['columns'][name]['datatype']} {list(old[name].shape)}"


def _all_rows(table: Table) -> dict[str, Array]:
    return {"keys" if name == KEY else COLUMN_PREFIX + name: column.array for name, column in table.columns.items()}


class LocalTables(Tables):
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
                shown = name.removeprefix(TABLE_PREFIX)
                difference = _difference(table.schema, schema)
                raise ConflictError(f"the table {shown!r} exists with another schema: {difference}")
            return _description(name, table)

    async def describe(self, name: str, context: RequestContext) -> Description:
        return _description(name, self.store.find_table(name))

    async def describe_all(self, context: RequestContext) -> list[Description]:
        return [_description(name, self.store.tables[name]) for name in sorted(self.store.tables)]

    async def drop(self, name: str, request: Request, context: RequestContext) -> Reply:
        return await delete_whole(self.store, name, True, request, context)

    async def open_rows(self, name: str, context: RequestContext, stack: ExitStack) -> Download:
        store = self.store
        async with store.transaction(context, [name]) as transaction:
            table = transaction.read_table(name)
            reader = stack.enter_context(TableReader(table, store.budget, store.readers))
            reply = Reply(name, "1", _all_rows(table), versions_read(transaction))
            return download_from(store, reply, reader, context)

    async def copy_rows(self, name: str, context: RequestContext) -> Reply:
        def copy() -> dict[str, Array]:
            charge_memory(table.nbytes)
            return {output: values.copy() for output, values in _all_rows(table).items()}

        async with self.store.transaction(context, [name]) as transaction:
            table = transaction.read_table(name)
            outputs = await context.run(copy, Cost(2 * table.nbytes))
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
        return await read(invocation, max_bytes, context)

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

        def completed() -> bytes:
            if version is not None:
                version.fill(transaction.next_version)
            reply.parameters |= {**versions_read(transaction), "version": transaction.next_version}
            return serialise_reply(reply, transaction)

        schema = transaction.read_table(name).schema
        write = await context.run(partial(checked_write, verb, schema, arguments), write_check_cost(schema, arguments))
        await transaction.write_keys(write, completed)
        return reply
