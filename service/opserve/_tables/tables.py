"""The server's interface to its keyed tables, whether they are in its own store or on the shards of a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from prometheus_client import Metric

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._runtime.messages import Download, Reply, Request
from opserve._storage.formats.table_schema import IndexSettings, Schema
from opserve._storage.store import IsSmall, Store
from opserve._storage.transaction import Transaction, WriteIntent
from opserve._tables.calls import VerbCall
from opserve._tables.costs import is_small_call
from opserve._tables.references import Guesses
from opserve._tables.values import keys_as_text
from opserve._tables.verbs import Verb
from opserve._tensors.backends import BackendChoice
from opserve._tensors.controls import argument_cost
from opserve._tensors.writes import parse_reply, versions_read
from opserve_kernels._api import NATIVE, SORT_COST, WAITS, Array, Backend, Cost, OpError, device_of, on_host

Description: TypeAlias = dict[str, Any]  # It has a table's name, its schema, its rows and its version.
Work: TypeAlias = Callable[[Transaction], Awaitable[Reply]]


class HasSchema(Protocol):
    @property
    def schema(self) -> Schema: ...


class Invocation(NamedTuple):
    """A verb on a table, with all its arguments at hand, in the transaction that `Tables.in_transaction` gave."""

    name: str
    verb: Verb
    arguments: Mapping[str, Any]
    guesses: Guesses
    backends: BackendChoice

    @property
    def transaction(self) -> Transaction:
        assert self.backends.transaction is not None
        return self.backends.transaction


async def with_keys_as_asked(outputs: dict[str, Array], as_text: bool, context: RequestContext) -> dict[str, Array]:
    if not as_text:
        return outputs
    keys = outputs["keys"]
    cost = Cost(SORT_COST * keys.size, may_wait=device_of(keys) is not None)
    return outputs | {"keys": await context.run(lambda: keys_as_text(on_host(keys)), cost)}


class Tables(ABC):
    """Every method takes a table's stored name, which starts with TABLE_PREFIX."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def start(self) -> None:  # noqa: B027
        """Begin the background work, once the event loop runs."""

    async def close(self) -> None:  # noqa: B027
        """End the background work."""

    @abstractmethod
    def peek(self, name: str) -> HasSchema | None:
        """Return a table, or None if only `find` can tell whether there is one."""

    @abstractmethod
    async def find(self, name: str, context: RequestContext) -> HasSchema: ...

    @abstractmethod
    async def create(self, name: str, schema: Schema, context: RequestContext) -> Description: ...

    @abstractmethod
    async def add_columns(self, name: str, columns: Schema, context: RequestContext) -> Description:
        """Add those of the columns that the table lacks."""

    @abstractmethod
    async def set_index(
        self, name: str, column: str, settings: IndexSettings | None, context: RequestContext
    ) -> Description:
        """Give a column an index, or with None for `settings`, take it away."""

    @abstractmethod
    async def describe(self, name: str, context: RequestContext) -> Description: ...

    @abstractmethod
    async def describe_all(self, context: RequestContext) -> list[Description]: ...

    @abstractmethod
    async def drop(self, name: str, request: Request, context: RequestContext) -> Reply: ...

    @abstractmethod
    async def open_rows(self, name: str, context: RequestContext, stack: ExitStack) -> Download:
        """Begin a download in pieces, which `stack` ends."""

    @abstractmethod
    async def copy_rows(self, name: str, context: RequestContext) -> Reply:
        """Return all the rows at once, so that writers need not wait while they are encoded."""

    @abstractmethod
    async def in_transaction(
        self,
        context: RequestContext,
        tensors: Collection[str],
        tables: Collection[str],
        write: WriteIntent | None,
        work: Work,
        is_small: IsSmall,
    ) -> Reply:
        """Run a request's work under the locks that it needs on this server. `tables` names each verb's table."""

    @abstractmethod
    async def read(self, invocation: Invocation, max_bytes: int, context: RequestContext) -> Mapping[str, Array]:
        """Run a verb that reads. Its outputs may lie on a device."""

    @abstractmethod
    async def write(
        self,
        invocation: Invocation,
        intent: WriteIntent,
        reply: Reply,
        context: RequestContext,
        version: Array | None = None,
    ) -> Reply:
        """Check a write and make it, and complete `reply`. That may have `version` as an output, to be filled in."""

    async def _under_locks(
        self, context: RequestContext, names: Collection[str], write: WriteIntent | None, work: Work, is_small: IsSmall
    ) -> Reply:
        async with self.store.transaction(context, names, write, is_small) as transaction:
            if transaction.earlier_reply:
                return parse_reply(transaction.earlier_reply)
            return await work(transaction)

    async def describe_cluster(self, context: RequestContext) -> dict[str, Any]:
        raise NotFoundError("this server has no cluster, since it was started without --ray")

    @abstractmethod
    async def metrics(self, context: RequestContext) -> Iterable[Metric]: ...

    def backends_for(self, verb: Verb, backends: BackendChoice) -> BackendChoice:
        """Return where a verb runs, for a request or a step with this choice."""
        if not verb.writes:
            return backends.for_tables()
        backends.note_use(NATIVE)
        return backends.for_row_write()

    async def run_verb(
        self, backend: Backend, name: str, verb: Verb, request: Request, context: RequestContext
    ) -> Reply:
        call = await context.run(partial(VerbCall, self.store, name, verb, request, context), argument_cost(request))
        reply = Reply(f"{name}.{verb.name}", "1", {}, {"backend": NATIVE.name})

        async def run(transaction: Transaction) -> Reply:
            backends = self.backends_for(verb, BackendChoice(call.backend, backend, transaction))
            arguments = await context.run(partial(call.arguments, transaction.read))
            invocation = Invocation(name, verb, arguments, call.guesses, backends)
            if call.write:
                request.chosen_outputs(())  # A write has no outputs, so this refuses a request that asks for one.
                return await self.write(invocation, call.write, reply, context)
            outputs = await self.read(invocation, self.store.available_bytes(context.account), context)
            wanted = {each: outputs[each] for each in request.chosen_outputs(list(outputs))}
            if any(map(device_of, wanted.values())):
                wanted = await context.run(lambda: {output: on_host(each) for output, each in wanted.items()}, WAITS)
            reply.outputs = wanted
            reply.parameters |= {"backend": backends.names_used or NATIVE.name, **versions_read(transaction)}
            return reply

        def is_small() -> bool:
            try:
                arguments = call.arguments(lambda resident: self.store.find(resident).array)
            except OpError:
                return True
            return is_small_call(verb, self.store.tables.get(name), arguments)

        return await self.in_transaction(context, call.references.values(), [name], call.write, run, is_small)
