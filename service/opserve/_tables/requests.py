"""Answers the requests for one table: its creation, its verbs, its download and its end."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from opserve._core.context import RequestContext
from opserve._core.controls import resident_arguments, resident_name, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.turns import in_transaction
from opserve._core.writes import versions_read, write_intent
from opserve._errors import ConflictError
from opserve._formats.table_schema import KEY, Schema, schema_document
from opserve._names import TABLE_PREFIX, stored_table_name
from opserve._store.resident import PIECE_BYTES
from opserve._store.store import Store
from opserve._store.table import Table, TableReader
from opserve._store.transaction import Transaction, WriteIntent
from opserve._tables.filters import references_in
from opserve._tables.reading import read
from opserve._tables.verbs import COLUMN_PREFIX, Verb, with_flat_columns
from opserve._tables.writing import checked_write, commit
from opserve_kernels._api import NATIVE, Array, InvalidArgumentError, UnsupportedError, charge_memory, may_scan

_SMALL_WRITE_BYTES = 1 << 19


def describe_table(stored_name: str, table: Table) -> dict[str, Any]:
    version, rows = table.state
    return {
        "name": stored_name.removeprefix(TABLE_PREFIX),
        **schema_document(table.schema),
        "rows": rows,
        "version": version,
    }


def _difference(old: Schema, new: Schema) -> str:
    name = next(name for name in {**old, **new} if old.get(name) != new.get(name))
    if name not in old or name not in new:
        return f"it has {'a' if name in old else 'no'} column {name!r}"
    document = schema_document(old)
    if name == KEY:
        return f"its keys are {document['key_datatype']}"
    return f"its column {name!r} is {document['columns'][name]['datatype']} {list(old[name].shape)}"


async def create_table(store: Store, name: str, schema: Schema, context: RequestContext) -> dict[str, Any]:
    write = WriteIntent(stored_name := stored_table_name(name), context.account, is_table=True)
    async with store.transaction(context, (), write) as transaction:
        if (table := store.tables.get(stored_name)) is None:
            table = await transaction.create_table(schema)
        elif table.schema != schema:
            raise ConflictError(f"the table {name!r} exists with another schema: {_difference(table.schema, schema)}")
        return describe_table(stored_name, table)


def check_controls(backend: str | None, out: object) -> None:
    if backend not in (None, NATIVE):
        raise UnsupportedError("a table's verbs run only on the native back end")
    if out is not None:
        raise InvalidArgumentError("a table's verb takes no out; in a pipeline, a later step can store its result")


class _VerbCall:
    """A request for a verb, checked as far as it can be without its table."""

    def __init__(self, stored_name: str, verb: Verb, request: Request, context: RequestContext) -> None:
        if request.raw is not None:
            raise InvalidArgumentError("a verb needs its tensors' datatypes and shapes; send a JSON header")
        controls, parameters = split_controls(request, context)
        check_controls(controls.backend, controls.out)
        request.assign_unnamed(verb.tensors)
        parameters = with_flat_columns(verb, parameters)
        self.references = resident_arguments(request, parameters, filter(verb.is_tensor, parameters))
        self._arguments = parameters | request.inputs
        for reference in references_in(self._arguments.get("filter")):
            if (resident := resident_name(reference)) is not None:
                self.references[reference] = resident
            elif (name := reference[1:]) in request.inputs:
                self._arguments[reference] = request.inputs[name]
                if not verb.is_tensor(name):
                    self._arguments.pop(name, None)
        verb.read_parameters(self._arguments, pending=["filter"])
        target, meaning = stored_name if verb.writes else None, (verb.name, parameters)
        self.write = write_intent(target, controls, request, context, *meaning, is_blind=True, is_table=True)

    def arguments(self, transaction: Transaction) -> dict[str, Any]:
        return self._arguments | {name: transaction.read(each) for name, each in self.references.items()}


async def run_verb(store: Store, name: str, verb: Verb, request: Request, context: RequestContext) -> Reply:
    stored_name = stored_table_name(name)
    call = await context.compute(partial(_VerbCall, stored_name, verb, request, context))
    reply = Reply(f"{stored_name}.{verb.name}", "1", {}, {"backend": NATIVE})

    async def run(transaction: Transaction) -> Reply:
        table = transaction.read_table(stored_name)
        arguments = await context.compute(partial(call.arguments, transaction))
        if verb.writes:
            request.chosen_outputs(())
            write = await context.compute(partial(checked_write, verb, table.schema, arguments))
            return await commit(write, transaction, reply)
        outputs = await read(verb, table, arguments, store.available_bytes(context.account), context)
        reply.outputs = {each: outputs[each] for each in request.chosen_outputs(list(outputs))}
        reply.parameters |= versions_read(transaction)
        return reply

    is_small = not verb.writes or sum(tensor.nbytes for tensor in request.inputs.values()) <= _SMALL_WRITE_BYTES
    return await in_transaction(store, context, [stored_name, *call.references.values()], call.write, run, is_small)


def _all_rows(table: Table) -> dict[str, Array]:
    return {"keys" if name == KEY else COLUMN_PREFIX + name: column.array for name, column in table.columns.items()}


async def copy_rows(store: Store, name: str, context: RequestContext) -> Reply:
    """Begin a download that needs all the rows at once, so that writers need not wait while they are encoded."""

    def copy() -> dict[str, Array]:
        may_scan(2 * table.nbytes)
        charge_memory(table.nbytes)
        return {output: values.copy() for output, values in _all_rows(table).items()}

    async with store.transaction(context, [stored_name := stored_table_name(name)]) as transaction:
        table = transaction.read_table(stored_name)
        return Reply(stored_name, "1", await context.compute(copy), versions_read(transaction))


async def open_rows(store: Store, name: str, context: RequestContext, stack: ExitStack) -> tuple[Reply, TableReader]:
    """Begin a download in pieces. The reply describes the rows, and the reader, which `stack` closes, gives them."""
    async with store.transaction(context, [stored_name := stored_table_name(name)]) as transaction:
        table = transaction.read_table(stored_name)
        context.account.charge(min(table.nbytes, PIECE_BYTES, store.budget.limit - store.budget.resident_bytes))
        reader = stack.enter_context(TableReader(table, store.budget, store.readers))
        return Reply(stored_name, "1", _all_rows(table), versions_read(transaction)), reader
