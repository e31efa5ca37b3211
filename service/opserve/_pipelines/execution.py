"""Runs a pipeline for a request: locks first, then every check that needs no work, then the steps."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from opserve._bodies.request_json import parse_request_json
from opserve._core.controls import Controls, resident_name, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.ops import BackendChoice, resident_arguments, write_result
from opserve._core.writes import parse_reply, versions_read, write_intent
from opserve._models.signature import tensor_from_raw
from opserve._pipelines.definition import Definition, read_definition
from opserve._pipelines.fusion import fuse
from opserve._pipelines.linking import FindModel, Program, in_step, link
from opserve._pipelines.planning import plan
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import Context, ModelStep, OpStep, Step
from opserve._store.budget import MemoryAccount
from opserve._store.store import Store, Transaction
from opserve_kernels._blocking import may_block, may_scan
from opserve_kernels._catalogue.declaration import TensorSpec
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import check_fits
from opserve_kernels._errors import InvalidArgumentError, OpError, show
from opserve_kernels._memory import charge_memory
from opserve_kernels._placement import on_host
from opserve_kernels._signatures import remember

_QUICK_STEPS = 32
_MAX_KEPT = 256


class _Run:
    def __init__(
        self, program: Program, values: dict[int, Any], context: Context, controls: Controls, account: MemoryAccount
    ) -> None:
        self.values, self.context, self._controls, self._account = values, context, controls, account
        self._held_beside = account.held
        self._sizes: dict[int, int] = {}  # of the intermediates that are alive
        self._last_reader = program.last_readers

    def operands(self, step: Step) -> dict[str, Any]:
        self._controls.check_active()
        return {name: self.values[slot] for name, slot in step.operands.items()}

    def keep(self, step: Step, results: Mapping[str, Any]) -> None:
        for name, value in results.items():
            if (slot := step.results[name]) in self._last_reader:
                self.values[slot], self._sizes[slot] = value, getattr(value, "nbytes", 0)
                self.context.available_bytes -= self._sizes[slot]

    def step(self, step: Step) -> None:
        try:
            self.keep(step, step.run(self.operands(step), self.context))
        except OpError as error:
            raise in_step(step.label, error) from None
        for slot in step.operands.values():
            if self._last_reader[slot] is step:
                self.values.pop(slot, None)
                self.context.available_bytes += self._sizes.pop(slot, 0)
        self._account.shrink_to(self._held_beside + sum(self._sizes.values()))


class Pipelines:
    def __init__(self, store: Store, find_model: FindModel, default_backend: str) -> None:
        self._store, self._find_model, self._default_backend = store, find_model, default_backend
        # By the identity of an object, which each entry keeps alive.
        self._definitions: dict[Hashable, tuple[Any, Definition]] = {}
        self._programs: dict[Hashable, tuple[Definition, Program]] = {}

    def run_sent(self, request: Request) -> Reply:
        controls, parameters = split_controls(request)
        document = parameters.pop("pipeline", None)
        if document is None:
            raise InvalidArgumentError("the request needs the member pipeline, with its steps and outputs")
        definition = self._definition(document, request)
        for name, value in parameters.items():
            if resident_name(value) is None:
                raise InvalidArgumentError(f"a pipeline has no parameter {show(name)}; a step's go in its args")
        if request.raw is not None:
            raise InvalidArgumentError("a raw request has no room for a pipeline")
        if request.unnamed is not None:
            request.assign_unnamed(_free_names(definition))
        return self._run(definition, None, Reply("pipeline", "1", {}, {}), request, controls, parameters)

    def run_saved(self, name: str, version: int, saved: SavedPipeline, request: Request) -> Reply:
        controls, parameters = split_controls(request)
        request.assign_unnamed([port.name for port in saved.inputs])
        if request.raw is not None:
            request.inputs = tensor_from_raw(saved.inputs, request.raw)
        return self._run(
            saved.definition, f"{name}/{version}", Reply(name, str(version), {}, {}), request, controls, parameters
        )

    def _program(
        self, definition: Definition, saved_as: str | None, inputs: tuple[str, ...], request: Request, fused: bool
    ) -> Program:
        """A program without models is kept. One with them is linked anew, since they may have been reloaded."""
        key = id(definition), inputs, tuple(request.outputs), fused
        if (kept := self._programs.get(key)) is not None:
            return kept[1]
        program = link(definition, inputs, self._find_model, saved_as)
        program.outputs = {name: program.outputs[name] for name in request.chosen_outputs(list(program.outputs))}
        if fused:
            fuse(program)
        program.last_readers = {slot: step for step in program.steps for slot in step.operands.values()}
        program.last_readers |= dict.fromkeys(program.outputs.values())
        for step in program.steps:
            if isinstance(step, ModelStep):
                step.wanted = program.last_readers.keys() & step.results.values()
        if request.is_brief and all(step.model is None for step in definition.steps):
            remember(self._programs, key, (definition, program), _MAX_KEPT)
        return program

    def _definition(self, document: Any, request: Request) -> Definition:
        """The decoder gives the same object for the same short JSON."""
        key = (id(document),)
        if (kept := self._definitions.get(key)) is not None:
            return kept[1]
        definition = read_definition(
            parse_request_json(document.encode(errors="replace")) if isinstance(document, str) else document
        )
        if request.is_brief:
            remember(self._definitions, key, (document, definition), _MAX_KEPT)
        return definition

    def _run(
        self,
        definition: Definition,
        saved_as: str | None,
        reply: Reply,
        request: Request,
        controls: Controls,
        parameters: Mapping[str, Any],
    ) -> Reply:
        if controls.out is not None:
            raise InvalidArgumentError("out belongs in the args of a pipeline's last step")
        references = resident_arguments(request, parameters, parameters)
        program = self._program(definition, saved_as, (*request.inputs, *references), request, controls.fuse)
        if len(program.steps) > _QUICK_STEPS or any(type(step) is ModelStep for step in program.steps):
            may_block()
        target = program.write
        if target and target.if_version is not None:
            if controls.if_version not in (None, target.if_version):
                raise InvalidArgumentError("the request and its last step give different values of if_version")
            controls = controls._replace(if_version=target.if_version)
        meaning = reply.model_name if saved_as else [definition.steps, definition.outputs]
        write = write_intent(target.name if target else None, controls, request, meaning, references)
        with self._store.transaction([*program.residents, *references.values()], write) as transaction:
            if transaction.earlier_reply:
                return parse_reply(transaction.earlier_reply)
            residents = _read_residents(program, references, transaction)
            values = residents | {program.inputs[name]: tensor for name, tensor in request.inputs.items()}
            available_bytes = self._store.available_bytes(request.account)
            context = Context(
                BackendChoice(controls.backend, self._default_backend, transaction),
                transaction,
                available_bytes,
                plan(program, values, available_bytes),
            )
            run = _Run(program, values, context, controls, request.account)
            for step in program.steps[: -1 if target else None]:
                run.step(step)
            if target:
                return self._finish_by_writing(program, run, residents, transaction, request, reply)
            reply.outputs = _outputs(program, run, residents)
        reply.parameters = {"backend": ",".join(context.ran), **versions_read(transaction)}
        return reply

    def _finish_by_writing(
        self,
        program: Program,
        run: _Run,
        residents: Mapping[int, Array],
        transaction: Transaction,
        request: Request,
        reply: Reply,
    ) -> Reply:
        step, target = program.steps[-1], program.write
        assert isinstance(step, OpStep)
        assert target is not None
        try:
            bound = step.bound(run.operands(step), run.context)
            if step.results["out"] in program.outputs.values():  # The reply's own copy: the stored one may change.
                check_fits(bound.plan.out, run.context.available_bytes)
                run.keep(step, step.compute(bound, run.context))
            reply.outputs = _outputs(program, run, residents)
            reply.parameters["backend"] = ",".join(run.context.ran)
            request.check_encodable(reply)
            return write_result(self._store, transaction, bound, step.backends(run.context), target.in_place, reply)
        except OpError as error:
            raise in_step(step.label, error) from None


def _free_names(definition: Definition) -> Sequence[str]:
    """The inputs, in the order that they are declared or first used."""
    if definition.inputs is not None:
        return [port.name for port in definition.inputs]
    steps = {step.name for step in definition.steps}
    values = (value for step in definition.steps for value in step.args.values() if isinstance(value, str))
    return [value[1:] for value in values if value.startswith("$") and value[1:].partition(".")[0] not in steps]


def _read_residents(program: Program, references: Mapping[str, str], transaction: Transaction) -> dict[int, Array]:
    values = {program.inputs[name]: transaction.read(resident) for name, resident in references.items()}
    for name, slot in program.residents.items():
        try:
            values[slot] = transaction.read(name)
        except OpError as error:
            raise in_step(program.readers[name], error) from None
    return values


def _outputs(program: Program, run: _Run, residents: Mapping[int, Array]) -> dict[str, Array]:
    for slot in residents.keys() & program.outputs.values():  # The reply is sent after the locks are gone.
        tensor = residents[slot]
        check_fits(TensorSpec(tensor.dtype, tensor.shape), run.context.available_bytes)
        may_scan(tensor.nbytes)
        charge_memory(tensor.nbytes)
        run.values[slot] = tensor.copy()
        run.context.available_bytes -= tensor.nbytes
    return {name: on_host(run.values[slot]) for name, slot in program.outputs.items()}
