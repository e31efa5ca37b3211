"""Runs a pipeline for a request: locks first, then every check that needs no work, then the steps."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve._core.controls import Controls, resident_name, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.ops import Backends, resident_arguments, write_result
from opserve._core.writes import from_stored_form, intended_write, versions_read
from opserve._models.signature import tensor_from_raw
from opserve._pipelines.definition import Definition, read_definition
from opserve._pipelines.fusion import fuse
from opserve._pipelines.linking import FindModel, Program, in_step, link
from opserve._pipelines.saved import SavedPipeline
from opserve._pipelines.steps import Context, Known, ModelStep, OpStep, Step
from opserve._store.store import Access, Store
from opserve_client._wire.json_data import parse_object
from opserve_kernels._catalogue.declaration import Spec
from opserve_kernels._datatypes import Array
from opserve_kernels._deferral import about_to_block, about_to_touch
from opserve_kernels._engine import NATIVE, check_fits
from opserve_kernels._errors import InvalidArgumentError, OpError, show

_QUICK_STEPS = 32


def _plan(program: Program, values: Mapping[int, Array], room: int) -> None:
    known: dict[int, Known] = dict(values)
    for step in program.steps:
        try:
            planned = step.plan({name: known.get(slot) for name, slot in step.operands.items()}, room)
        except OpError as error:
            raise in_step(step.label, error) from None
        for name, spec in planned.items():
            known[step.results[name]] = spec


class _Run:
    def __init__(self, program: Program, values: dict[int, Any], context: Context, controls: Controls) -> None:
        self.values, self.context, self._controls = values, context, controls
        self._sizes: dict[int, int] = {}  # of the intermediates that are alive
        self._last_reader: dict[int, Step | None] = {
            slot: step for step in program.steps for slot in step.operands.values()
        }
        self._last_reader |= dict.fromkeys(program.outputs.values())
        for step in program.steps:
            if isinstance(step, ModelStep):
                about_to_block()
                step.wanted = self._last_reader.keys() & step.results.values()

    def operands(self, step: Step) -> dict[str, Any]:
        self._controls.check_deadline()
        return {name: self.values[slot] for name, slot in step.operands.items()}

    def keep(self, step: Step, results: Mapping[str, Any]) -> None:
        for name, value in results.items():
            if (slot := step.results[name]) in self._last_reader:
                self.values[slot], self._sizes[slot] = value, getattr(value, "nbytes", 0)
                self.context.room -= self._sizes[slot]

    def step(self, step: Step) -> None:
        try:
            self.keep(step, step.run(self.operands(step), self.context))
        except OpError as error:
            raise in_step(step.label, error) from None
        for slot in step.operands.values():
            if self._last_reader[slot] is step:
                self.values.pop(slot, None)
                self.context.room += self._sizes.pop(slot, 0)


class Pipelines:
    def __init__(self, store: Store, find_model: FindModel, default_backend: str) -> None:
        self._store, self._find_model, self._default_backend = store, find_model, default_backend

    def run_sent(self, request: Request) -> Reply:
        controls, parameters = split_controls(request)
        document = parameters.pop("pipeline", None)
        if document is None:
            raise InvalidArgumentError("the request needs the member pipeline, with its steps and outputs")
        definition = read_definition(parse_object(document.encode()) if isinstance(document, str) else document)
        for name, value in parameters.items():
            if resident_name(value) is None:
                raise InvalidArgumentError(f"a pipeline has no parameter {show(name)}; a step's go in its args")
        if request.raw is not None:
            raise InvalidArgumentError("a raw request has no room for a pipeline")
        if request.unnamed is not None:
            request.name_the_unnamed(_free_names(definition))
        return self._run(definition, None, Reply("pipeline", "1", {}, {}), request, controls, parameters)

    def run_saved(self, name: str, version: int, saved: SavedPipeline, request: Request) -> Reply:
        controls, parameters = split_controls(request)
        request.name_the_unnamed([port.name for port in saved.inputs])
        if request.raw is not None:
            request.inputs = tensor_from_raw(saved.inputs, request.raw)
        return self._run(
            saved.definition, f"{name}/{version}", Reply(name, str(version), {}, {}), request, controls, parameters
        )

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
        program = link(definition, [*request.inputs, *references], self._find_model, saved_as)
        program.outputs = {name: program.outputs[name] for name in request.chosen_outputs(list(program.outputs))}
        if len(program.steps) > _QUICK_STEPS:
            about_to_block()
        if controls.fuse:
            fuse(program)
        target = program.write
        if target and target.if_version is not None:
            if controls.if_version not in (None, target.if_version):
                raise InvalidArgumentError("the request and its last step give different values of if_version")
            controls = controls._replace(if_version=target.if_version)
        meaning = reply.model_name if saved_as else [definition.steps, definition.outputs]
        write = intended_write(target.name if target else None, controls, request, meaning, references)
        with self._store.access([*program.residents, *references.values()], write) as access:
            if access.first_reply:
                return from_stored_form(access.first_reply)
            residents = _read_residents(program, references, access)
            values = residents | {program.inputs[name]: tensor for name, tensor in request.inputs.items()}
            context = Context(Backends(controls.backend, self._default_backend), self._store.room)
            _plan(program, values, context.room)
            run = _Run(program, values, context, controls)
            for step in program.steps[: -1 if target else None]:
                run.step(step)
            if target:
                return self._finish_by_writing(program, run, residents, access, request, reply)
            reply.outputs = _outputs(program, run, residents)
        reply.parameters = {"backend": ",".join(context.ran), **versions_read(access)}
        return reply

    def _finish_by_writing(
        self,
        program: Program,
        run: _Run,
        residents: Mapping[int, Array],
        access: Access,
        request: Request,
        reply: Reply,
    ) -> Reply:
        step, target = program.steps[-1], program.write
        assert isinstance(step, OpStep)
        assert target is not None
        if target.in_place:
            step.backend = NATIVE
        try:
            job = step.job(run.operands(step), run.context)
            if step.results["out"] in program.outputs.values():  # The reply's own copy: the stored one may change.
                check_fits(job.plan.out, run.context.room)
                run.keep(step, step.compute(job, run.context))
            reply.outputs = _outputs(program, run, residents)
            reply.parameters["backend"] = ",".join(run.context.ran)
            request.rehearse(reply)
            return write_result(self._store, access, job, step.backends(run.context), target.in_place, reply)
        except OpError as error:
            raise in_step(step.label, error) from None


def _free_names(definition: Definition) -> Sequence[str]:
    """The inputs, in the order that they are declared or first used."""
    if definition.inputs is not None:
        return [port.name for port in definition.inputs]
    steps = {step.name for step in definition.steps}
    values = (value for step in definition.steps for value in step.args.values() if isinstance(value, str))
    return [value[1:] for value in values if value.startswith("$") and value[1:].partition(".")[0] not in steps]


def _read_residents(program: Program, references: Mapping[str, str], access: Access) -> dict[int, Array]:
    values = {program.inputs[name]: access.read(resident) for name, resident in references.items()}
    for name, slot in program.residents.items():
        try:
            values[slot] = access.read(name)
        except OpError as error:
            raise in_step(program.readers[name], error) from None
    return values


def _outputs(program: Program, run: _Run, residents: Mapping[int, Array]) -> dict[str, Array]:
    for slot in residents.keys() & program.outputs.values():  # The reply is sent after the locks are gone.
        tensor = residents[slot]
        check_fits(Spec(tensor.dtype, tensor.shape), run.context.room)
        about_to_touch(tensor.nbytes)
        run.values[slot] = tensor.copy()
        run.context.room -= tensor.nbytes
    return {name: run.values[slot] for name, slot in program.outputs.items()}
