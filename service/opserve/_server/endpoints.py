"""What the server can be asked, whatever the transport. Names are resolved here, before a body is read."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

from opserve._models.inference import run_model
from opserve._pipelines.execution import PipelineCall, check_saved, check_sent, run_pipeline, sent_cost
from opserve._pipelines.linking import Program
from opserve._pipelines.planning import STEP_BYTES
from opserve._pipelines.programs import Usage
from opserve._pipelines.rehearsal import pipeline_rehearsal
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.signature import linked, output_ports
from opserve._repository.repository import Repository
from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._runtime.messages import Reply, Request
from opserve._runtime.names import OP_MODEL_PREFIX, stored_table_name, table_and_verb
from opserve._runtime.scheduler import Scheduler
from opserve._runtime.settings import Settings
from opserve._runtime.statistics import Statistics
from opserve._server.metadata import describe_model, describe_op_as_model
from opserve._server.triton_form import as_config
from opserve._server.warmup import Warmup
from opserve._storage.formats.table_schema import Schema
from opserve._tables.rehearsal import table_rehearsal
from opserve._tables.signatures import ports_of
from opserve._tables.tables import Description, HasSchema, Tables
from opserve._tables.verbs import Verb, find_verb
from opserve._tensors.controls import argument_cost
from opserve._tensors.ops import run_op
from opserve._tensors.residents import delete_whole, put_tensor
from opserve_kernels._api import (
    Cost,
    InvalidArgumentError,
    OpError,
    OpVariant,
    backend_named,
    find_op,
    show,
)

Handler: TypeAlias = Callable[[Request, RequestContext], Awaitable[Reply]]
_WRITES = {"parameters": {"writes": "true"}}  # A tool must not try such a model on made-up inputs.


def _check_only_version(model: str, version: str | None) -> None:
    if version not in (None, "1"):
        raise NotFoundError(f"{model} has only version 1, not {show(version)}")


class _TableVerb(NamedTuple):
    stored_name: str
    verb: Verb


def _verb_behind(model: str, version: str | None) -> _TableVerb | None:
    parts = table_and_verb(model)
    if parts is None:
        return None
    _check_only_version(model, version)
    table, verb = parts
    return _TableVerb(stored_table_name(table), find_verb(verb))


class Endpoints:
    def __init__(self, settings: Settings, tables: Tables, scheduler: Scheduler) -> None:
        self.tables = tables
        self.store = tables.store
        self._backend = backend_named(settings.backend)
        self.repository = Repository(settings, tables.store)
        self.ops = self.repository.ops
        self.warmup = Warmup(self._backend, scheduler)
        self._warm_pipelines: WeakSet[SavedPipeline] = WeakSet()
        self._op_statistics: defaultdict[str, Statistics] = defaultdict(Statistics)
        self._verb_statistics: WeakKeyDictionary[HasSchema, dict[str, Statistics]] = WeakKeyDictionary()

    def _op_behind(self, model: str, version: str | None) -> OpVariant | None:
        if not model.startswith(OP_MODEL_PREFIX):
            return None
        variant = find_op(model.removeprefix(OP_MODEL_PREFIX), self.ops)
        _check_only_version(model, version)
        return variant

    def op(self, context: RequestContext, name: str) -> Handler:
        variant = find_op(name, self.ops)
        context.record.kind = "op"
        context.record.name = variant.name
        return partial(run_op, self.store, self._backend, variant)

    def model(self, context: RequestContext, name: str, version: str | None) -> Handler:
        found = _verb_behind(name, version)
        if found:
            table = self.tables.peek(found.stored_name)
            if table is None:
                return partial(self._run_verb_as_model, name, self._verb(context, *found))
            context.record.statistics = self._statistics_of(table, name)
            return self._verb(context, *found)
        if self._op_behind(name, version):
            context.record.statistics = self._op_statistics[name]
            return self.op(context, name.removeprefix(OP_MODEL_PREFIX))
        number, _ = self.repository.find(name, version)
        context.record.name = name
        context.record.version = str(number)
        return partial(self._infer, name, version)

    def may_write(self, name: str, version: str | None, parameters: Container[str]) -> bool:
        """Return whether a request to a model could change a tensor or a table."""
        found = _verb_behind(name, version)
        if found:
            return found.verb.writes
        variant = self._op_behind(name, version)
        if variant:
            return "out" in parameters or (variant.mutates is not None and variant.mutates in parameters)
        number, model = self.repository.find(name, version)
        if not isinstance(model, SavedPipeline):
            return model.takes_client
        program = self._program_of(name, number, model)
        return program.write is not None or program.client_steps_end > 0

    def has_final_write(self, name: str, version: int, saved: SavedPipeline) -> bool:
        return self._program_of(name, version, saved).write is not None

    def _program_of(self, name: str, version: int, saved: SavedPipeline) -> Program:
        usage = Usage(tuple(port.name for port in saved.inputs), False, (), fuse=True)
        return self.repository.programs.saved(name, version, saved, usage).program

    async def _run_verb_as_model(self, name: str, handle: Handler, request: Request, context: RequestContext) -> Reply:
        context.record.statistics = await self._built_in_statistics(context, name, None)
        return await handle(request, context)

    async def _infer(self, name: str, version: str | None, request: Request, context: RequestContext) -> Reply:
        """Look the model up again, since it may have been reloaded while the body was read."""
        if request.model_name not in (None, name) and request.model_name in self.repository.names():
            raise InvalidArgumentError(f"the URL names the model {name!r}, but the body {request.model_name!r}")
        if version and request.model_version not in (None, version):
            raise InvalidArgumentError(f"the URL names version {version}, but the body {show(request.model_version)}")
        number, model = self.repository.find(name, version or request.model_version)
        context.record.version = str(number)
        if isinstance(model, SavedPipeline):
            reply = await self.saved_pipeline(name, number, model, request, context)
        else:
            reply = await run_model(self.store, name, number, model, request, context)
        if request.class_counts:
            reply.labels = model.labels
            triton = model.configuration.triton
            reply.has_batch_axis = None if triton is None else triton.max_batch_size > 0
        return reply

    async def saved_pipeline(
        self, name: str, version: int, saved: SavedPipeline, request: Request, context: RequestContext
    ) -> Reply:
        context.record.name = name
        context.record.version = str(version)
        context.record.statistics = saved.statistics
        check = partial(check_saved, self.repository.programs, name, version, saved)
        return await self._pipeline(check, argument_cost(request, saved), request, context)

    async def pipeline(self, request: Request, context: RequestContext) -> Reply:
        return await self._pipeline(partial(check_sent, self.repository.programs), sent_cost(request), request, context)

    async def _pipeline(
        self, check: Callable[..., PipelineCall], cost: Cost, request: Request, context: RequestContext
    ) -> Reply:
        call = await context.run(partial(check, request, context), cost)
        return await run_pipeline(self.tables, self._backend, call, request, context)

    def upload(self, context: RequestContext, name: str) -> Handler:
        context.check_may_write()
        self.store.check_writable(name)
        return partial(put_tensor, self.store, name)

    def deletion(self, context: RequestContext, name: str) -> Handler:
        context.check_may_write()
        return partial(delete_whole, self.store, name, False)

    def table_drop(self, context: RequestContext, name: str) -> Handler:
        context.check_may_write()
        return partial(self.tables.drop, stored_table_name(name))

    def verb(self, context: RequestContext, table: str, name: str) -> Handler:
        return self._verb(context, stored_table_name(table), find_verb(name))

    def _verb(self, context: RequestContext, stored_name: str, verb: Verb) -> Handler:
        context.record.kind = "table"
        context.record.name = verb.name
        if verb.writes:
            context.check_may_write()
        return partial(self.tables.run_verb, self._backend, stored_name, verb)

    def _statistics_of(self, table: HasSchema, model: str) -> Statistics:
        return self._verb_statistics.setdefault(table, defaultdict(Statistics))[model]

    async def _built_in_statistics(self, context: RequestContext, model: str, version: str | None) -> Statistics | None:
        """Return the statistics of an op or a table's verb, or None if the name is that of another kind of model."""
        found = _verb_behind(model, version)
        if found:
            return self._statistics_of(await self.tables.find(found.stored_name, context), model)
        return None if self._op_behind(model, version) is None else self._op_statistics[model]

    async def check_model_ready(self, context: RequestContext, name: str, version: str | None) -> None:
        if await self._built_in_statistics(context, name, version) is None:
            number, _ = self.repository.find(name, version)
            problem = self.repository.fault(name, number)
            if problem:
                raise NotFoundError(f"model {name!r} is not served: {problem}")

    async def model_metadata(self, context: RequestContext, name: str, version: str | None) -> dict[str, Any]:
        variant = self._op_behind(name, version)
        if variant is not None:
            return describe_op_as_model(variant)
        found = _verb_behind(name, version)
        if found:
            table = await self.tables.find(found.stored_name, context)
            verb = found.verb
            rank = 2 if verb.name == "search" else 1
            described = describe_model(name, [1], "opserve_table", *ports_of(verb, table.schema, rank))
            return described | _WRITES if verb.writes else described
        number, model = self.repository.find(name, version)
        versions = self.repository.versions(name)
        if isinstance(model, SavedPipeline):
            program = linked(name, number, model, self.repository.step_names)
            schemas = {}
            for stored_name in program.tables:
                with suppress(NotFoundError):
                    schemas[stored_name] = (await self.tables.find(stored_name, context)).schema
            cost = Cost(2 * STEP_BYTES * len(program.steps))
            outputs = await context.run(partial(output_ports, program, model, self.store, schemas), cost)
            described = describe_model(name, versions, model.platform, model.inputs, outputs)
            return described | _WRITES if program.write else described
        described = describe_model(name, versions, model.platform, model.declared.inputs, model.declared.outputs)
        return described | {"parameters": dict(model.metadata)} if model.metadata else described

    async def model_config(self, context: RequestContext, name: str, version: str | None) -> dict[str, Any]:
        is_built_in = _verb_behind(name, version) or self._op_behind(name, version)
        model = None if is_built_in else self.repository.find(name, version)[1]
        return as_config(await self.model_metadata(context, name, version), model)

    async def model_statistics(
        self, context: RequestContext, name: str | None, version: str | None
    ) -> list[dict[str, Any]]:
        """Return the statistics of one version, of all a model's versions, or of all models."""
        if name is not None and (built_in := await self._built_in_statistics(context, name, version)) is not None:
            return [built_in.as_triton(name, 1)]
        number = None if name is None else self.repository.find(name, version)[0]
        return [
            statistics.as_triton(each, its_number)
            for each, its_number, statistics in self.repository.statistics()
            if statistics and name in (None, each) and (version is None or its_number == number)
        ]

    async def repository_index(self, ready_only: bool) -> list[dict[str, str]]:
        index = await asyncio.to_thread(list, self.repository.index())
        return [entry for entry in index if entry["state"] == "READY" or not ready_only]

    def warm_new_pipelines(self) -> None:
        """Compile the loops of the saved pipelines that have become able to run since the last call."""
        for name, number, saved in self.repository.runnable_pipelines():
            if saved not in self._warm_pipelines:
                with suppress(OpError):  # One of its models has just been unloaded.
                    program = self._program_of(name, number, saved)
                    self.warmup.run(pipeline_rehearsal(program, saved, self.tables, self._backend))
                    self._warm_pipelines.add(saved)

    def table_rehearsals(self) -> Iterator[Callable[[], object]]:
        for table in list(self.store.tables.values()):
            yield from table_rehearsal(table.schema, self._backend)

    async def create_table(self, context: RequestContext, name: str, schema: Schema) -> Description:
        stored_name = stored_table_name(name)
        was_here = stored_name in self.store.tables
        description = await self.tables.create(stored_name, schema, context)
        if stored_name in self.store.tables and not was_here:  # On a cluster, the shards hold it and do this.
            self.warmup.run_soon(table_rehearsal(schema, self._backend))
        return description

    async def add_columns(self, context: RequestContext, name: str, columns: Schema) -> Description:
        stored_name = stored_table_name(name)
        description = await self.tables.add_columns(stored_name, columns, context)
        if stored_name in self.store.tables:
            self.warmup.run_soon(table_rehearsal(columns, self._backend))
        return description
