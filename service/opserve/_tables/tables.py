"""What the server asks of its keyed tables, whether they lie in its own store or on the shards of a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from prometheus_client import Metric

from opserve._core.context import RequestContext
from opserve._core.messages import Download, Reply, Request
from opserve._core.writes import versions_read
from opserve._errors import NotFoundError
from opserve._formats.table_schema import Schema
from opserve._store.store import Store
from opserve._store.transaction import Transaction, WriteIntent
from opserve._tables.calls import VerbCall
from opserve._tables.verbs import Verb
from opserve_kernels._api import NATIVE, Array

Description: TypeAlias = dict[str, Any]  # It has a table's name, its schema, its rows and its version.
Work: TypeAlias = Callable[[Transaction], Awaitable[Reply]]
_SMALL_WRITE_BYTES = 1 << 19


class HasSchema(Protocol):
    @property
    def schema(self) -> Schema: ...


class Invocation(NamedTuple):
    """A verb on a table, with all its arguments at hand, in the transaction that `Tables.in_transaction` gave."""

    name: str
    verb: Verb
    arguments: Mapping[str, Any]
    transaction: Transaction


class Tables(ABC):
    """Every table goes by its stored name."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @abstractmethod
    def peek(self, name: str) -> HasSchema | None:
        """Return a table, or None if only `find` can tell whether there is one."""

    @abstractmethod
    async def find(self, name: str, context: RequestContext) -> HasSchema: ...

    @abstractmethod
    async def create(self, name: str, schema: Schema, context: RequestContext) -> Description: ...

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
        may_be_small: bool,
    ) -> Reply:
        """Run a request's work under the locks that it needs of this server. `tables` has a name for each verb."""

    @abstractmethod
    async def read(self, invocation: Invocation, max_bytes: int, context: RequestContext) -> Mapping[str, Array]: ...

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

    async def describe_cluster(self, context: RequestContext) -> dict[str, Any]:
        raise NotFoundError("this server has no cluster, since it was started without --ray")

    async def metrics(self, context: RequestContext) -> Iterable[Metric]:
        return ()

    async def run_verb(self, name: str, verb: Verb, request: Request, context: RequestContext) -> Reply:
        call = await context.compute(partial(VerbCall, name, verb, request, context))
        reply = Reply(f"{name}.{verb.name}", "1", {}, {"backend": NATIVE})

        async def run(transaction: Transaction) -> Reply:
            invocation = Invocation(
                name, verb, await context.compute(partial(call.arguments, transaction)), transaction
            )
            if call.write:
                request.chosen_outputs(())
                return await self.write(invocation, call.write, reply, context)
            outputs = await self.read(invocation, self.store.available_bytes(context.account), context)
            reply.outputs = {each: outputs[each] for each in request.chosen_outputs(list(outputs))}
            reply.parameters |= versions_read(transaction)
            return reply

        is_small = not verb.writes or sum(tensor.nbytes for tensor in request.inputs.values()) <= _SMALL_WRITE_BYTES
        return await self.in_transaction(context, call.references.values(), [name], call.write, run, is_small)
