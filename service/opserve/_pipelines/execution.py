"""Answers a request with a pipeline, which is either sent with it or saved in the models folder."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve._models.inference import check_needs_no_lock, fit_inputs, take_options
from opserve._models.signature import tensor_from_raw
from opserve._pipelines.definition import unchecked_steps
from opserve._pipelines.linking import Program, in_step
from opserve._pipelines.planning import is_small
from opserve._pipelines.programs import Linked, Programs, Usage
from opserve._pipelines.run import Run
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import ModelStep, OpStep, Step
from opserve._pipelines.table_step import TableStep
from opserve._runtime.context import LONG_TEXT_BYTES, RequestContext
from opserve._runtime.messages import Reply, Request
from opserve._runtime.unknown_fields import check_spare_parameters
from opserve._storage.transaction import Transaction, WriteIntent
from opserve._tables.tables import Tables
from opserve._tensors.backends import BackendChoice
from opserve._tensors.controls import (
    Controls,
    argument_cost,
    opens_a_device,
    resident_arguments,
    resident_name,
    split_controls,
)
from opserve._tensors.writes import versions_read, write_intent, write_result
from opserve_kernels._api import INT64, Backend, Cost, InvalidArgumentError, OpError, UnsupportedError, show


class PipelineCall(NamedTuple):
    """A request for a pipeline, checked as far as it can be without its resident tensors."""

    program: Program
    references: dict[str, str]
    backend: Backend | None
    write: WriteIntent | None
    reply: Reply


def _check(
    request: Request,
    context: RequestContext,
    controls: Controls,
    parameters: dict[str, Any],
    link: Callable[[Usage], Linked],
    reply: Reply,
) -> PipelineCall:
    if controls.out is not None:
        raise InvalidArgumentError("out belongs in the args of a pipeline's last step")
    references = resident_arguments(request, parameters, parameters)
    usage = Usage((*request.inputs, *references), request.unnamed is not None, tuple(request.outputs), controls.fuse)
    program, meaning = link(usage)
    request.assign_unnamed(list(program.inputs))
    if controls.untyped:
        fit_inputs(request, controls.untyped, program.input_ports())
    if program.saved_bytes > LONG_TEXT_BYTES:
        context.may_use_loop = False
    target = program.write
    if target and target.if_version is not None:
        if controls.if_version not in (None, target.if_version):
            raise InvalidArgumentError("the request and its last step give different values of if_version")
        controls = controls._replace(if_version=target.if_version)
    name = target.name if target else None
    is_table = target is not None and target.is_table
    updates_rows_only = program.updates_rows_only and name not in references.values()
    write = write_intent(
        name, controls, request, context, meaning, references, updates_rows_only=updates_rows_only, is_table=is_table
    )
    return PipelineCall(program, references, controls.backend, write, reply)


def sent_cost(request: Request) -> Cost:
    """Estimate `check_sent`. A pipeline that comes as text may name any back end."""
    document = request.parameters.get("pipeline")
    backends = (step["args"].get("backend") for step in unchecked_steps(document))
    may_wait = isinstance(document, str) or any(map(opens_a_device, backends))
    return argument_cost(request, object()).plus(Cost(may_wait=may_wait))


def check_sent(programs: Programs, request: Request, context: RequestContext) -> PipelineCall:
    controls, parameters = split_controls(request, context)
    document = parameters.pop("pipeline", None)
    if document is None:
        raise InvalidArgumentError("the request needs the member pipeline, with its steps and outputs")
    for name, value in parameters.items():
        if resident_name(value) is None:
            raise InvalidArgumentError(f"a pipeline has no parameter {show(name)}; a step's go in its args")
    if request.raw is not None:
        raise InvalidArgumentError("a raw request has no room for a pipeline")
    link = partial(programs.sent, document, text_bytes=request.text_bytes)
    return _check(request, context, controls, parameters, link, Reply("pipeline", "1", {}, {}))


def check_saved(
    programs: Programs, name: str, version: int, saved: SavedPipeline, request: Request, context: RequestContext
) -> PipelineCall:
    if request.raw is not None:
        request.inputs = tensor_from_raw(saved.inputs, request.raw)
    controls, parameters = split_controls(request, context)
    take_options(request, parameters, saved.inputs)
    spare = (each for each, value in parameters.items() if resident_name(value) is None)
    check_spare_parameters(request, spare, saved.argument_names())
    link = partial(programs.saved, name, version, saved)
    return _check(request, context, controls, parameters, link, Reply(name, str(version), {}, {}))


async def run_pipeline(
    tables: Tables, default_backend: Backend, call: PipelineCall, request: Request, context: RequestContext
) -> Reply:
    program, references, backend, write, reply = call
    store = tables.store

    async def begin_reply(run: Run) -> None:
        """Fill in what is known before the write, and make sure that it can be sent."""
        reply.outputs = await run.outputs()
        reply.parameters["backend"] = run.state.backends.names_used
        if reply.outputs and request.check_encodable:
            await request.check_encodable(reply)

    async def begin(transaction: Transaction) -> Run:
        backends = BackendChoice(backend, default_backend, transaction)
        return await Run.begin(program, request.inputs, references, backends, tables, context)

    async def make_write(run: Run, step: Step, transaction: Transaction) -> Reply:
        assert write is not None
        assert program.write is not None
        if isinstance(step, TableStep):
            version = np.zeros((), INT64)
            invocation = await context.run(partial(run.table_write, step, version))
            await begin_reply(run)
            return await tables.write(invocation, write, reply, context, version)
        assert isinstance(step, OpStep)
        bound = await run.check_write(step)
        await begin_reply(run)
        backends = step.backends(run.state)
        return await write_result(store, context, transaction, bound, backends, program.write.in_place, reply)

    async def run_program(begun: Run | None, transaction: Transaction) -> Reply:
        run = begun or await begin(transaction)
        if begun is not None:  # Its first steps may have read files, which later ones still use.
            transaction.tensors_read |= begun.state.transaction.tensors_read
            transaction.versions_read |= begun.state.transaction.versions_read
        run.state.backends.transaction = transaction
        # A step that writes is left out here, since it runs below as part of the commit.
        await run.run_steps(len(program.steps) if write is None else len(program.steps) - 1)
        if program.write is None:
            reply.outputs = await run.outputs()
            reply.parameters |= {"backend": run.state.backends.names_used, **versions_read(transaction)}
            return reply
        step = program.steps[-1]
        try:
            with run.timing(step):
                return await make_write(run, step, transaction)
        except OpError as error:
            raise in_step(step.label, error) from None

    if program.models:
        reply.parameters["models"] = ",".join(program.models)
    tensors = [*program.residents, *references.values()]
    kinds = [type(step) for step in program.steps]
    begun = None
    unlocked_count = program.client_steps_end
    if unlocked_count:
        check_needs_no_lock(store, tensors)
        if TableStep in kinds[:unlocked_count]:
            raise UnsupportedError("a table's step cannot come before a model that takes client; let it read the table")
    # Models are slow, so those that come before the first table step run before the table is locked.
    if TableStep in kinds and not tensors and ModelStep in kinds[: kinds.index(TableStep)]:
        unlocked_count = kinds.index(TableStep)
    if unlocked_count:
        async with store.transaction(context, tensors) as unlocked:
            begun = await begin(unlocked)
            await begun.run_steps(unlocked_count)
    work = partial(run_program, begun)

    def is_small_run() -> bool:
        return context.may_use_loop and is_small(program, request.inputs, references, store)

    return await tables.in_transaction(context, tensors, program.tables, write, work, is_small_run)
