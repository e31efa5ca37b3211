"""Runs one op for a request, on tensors that were sent or are resident."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from opserve._core.controls import Controls, resident_name, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.repeats import Repeats
from opserve._core.writes import from_stored_form, intended_write, stored_form, versions_read, written
from opserve._disk.folder import MAX_LOGGED_ROW_BYTES
from opserve._names import OP_MODEL_PREFIX
from opserve._store.resident import allocate
from opserve._store.store import Access, Store
from opserve_kernels._backends import NATIVE, ORT_CPU, ORT_CUDA
from opserve_kernels._catalogue.declaration import Form, Spec
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import Job, prepare, run, run_on_device, with_host_tensors
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError, show
from opserve_kernels._memory import empty


class Backends(NamedTuple):
    named: str | None
    default: str
    access: Access | None = None  # to the resident tensors among a job's

    def _run_on(self, backend: str, job: Job, out: Array | None, may_stay: bool) -> dict[str, Array]:
        if backend != ORT_CUDA:
            return run(job, backend, out)
        if self.access is not None:
            job = job._replace(tensors={name: self.access.on_device(each) for name, each in job.tensors.items()})
        return run_on_device(job) if may_stay else run(job, backend, out)

    def run(self, job: Job, out: Array | None = None, may_stay: bool = False) -> tuple[dict[str, Array], str]:
        """The outputs, and the back end that gave them. Only a back end that the caller named may refuse.

        With `may_stay`, outputs that were computed on a device are left there.
        """
        if (backend := self.named or self.default) == ORT_CPU and out is None:  # Once, even if it refuses.
            out = empty(job.plan.out.shape, job.plan.out.dtype)
        try:
            return self._run_on(backend, job, out, may_stay), backend
        except UnsupportedError:
            if self.named:
                raise
        return run(job, NATIVE, out), NATIVE


def resident_arguments(request: Request, parameters: Mapping[str, Any], tensor_names: Iterable[str]) -> dict[str, str]:
    """The tensor arguments that are given as "@name", with those names."""
    for name in parameters:
        if name in request.inputs:
            raise InvalidArgumentError(f"{show(name)} is given both as an input and as a parameter")
    return {name: resident for name in tensor_names if (resident := resident_name(parameters.get(name))) is not None}


def written_name(form: Form, out: str | None, resident_x: str | None) -> str | None:
    """The resident tensor that a call writes, if any."""
    if out is not None and len(form.op.outputs) > 1:
        raise InvalidArgumentError(f"{form.name} has several outputs, so it takes no out")
    if not form.in_place or resident_x is None:
        return out
    if out not in (None, resident_x):
        raise InvalidArgumentError(f"{form.name} writes @{resident_x}, so it cannot also write out=@{out}")
    return resident_x


def write_result(store: Store, access: Access, job: Job, backends: Backends, in_place: bool, reply: Reply) -> Reply:
    """Run an admitted job as the request's write, and complete `reply`. `in_place` says that it writes its own x."""

    def completed(backend: str) -> bytes:
        ran = dict.fromkeys([*filter(None, reply.parameters.get("backend", "").split(",")), backend])
        reply.parameters |= {"backend": ",".join(ran), **versions_read(access), **written(access, job.plan.out)}
        return stored_form(reply) if access.keeps_reply else b""

    if in_place and job.op.writes_rows and not (store.folder and _row_bytes(job) > MAX_LOGGED_ROW_BYTES):
        access.update_rows(with_host_tensors(job), completed(NATIVE))
        return reply
    access.set_aside(job.plan.out.nbytes, "the result")
    outputs, backend = (Backends(None, NATIVE) if in_place else backends).run(job, allocate(job.plan.out))
    with store.stage(outputs["out"]) as snapshot:
        access.replace(outputs["out"], snapshot, completed(backend))
    return reply


def _row_bytes(job: Job) -> int:
    dtype, shape = job.plan.out
    return Spec(dtype, shape[job.tensors["index"].shape[-1] :]).nbytes


def _arguments(form: Form, request: Request) -> tuple[Controls, dict[str, Any]]:
    if request.raw is not None:
        raise InvalidArgumentError("an op needs its tensors' datatypes and shapes; send a .npy file, or a JSON header")
    controls, parameters = split_controls(request)
    request.name_the_unnamed(form.op.tensor_names)
    for name, value in parameters.items():
        if name in form.op.tensor_names and isinstance(value, list | dict):
            raise InvalidArgumentError(f'{name} must be a tensor under inputs, "@name" or a number, not {show(value)}')
    return controls, parameters


def _computed(backends: Backends, job: Job, wanted: Iterable[str], reply: Reply) -> Reply:
    outputs, reply.parameters["backend"] = backends.run(job)
    reply.outputs = {name: outputs[name] for name in wanted}
    return reply


def run_op(store: Store, default_backend: str, repeats: Repeats, form: Form, request: Request) -> Reply:
    if (repeated := repeats.answer(form, request)) is not None:
        return repeated
    controls, parameters = _arguments(form, request)
    wanted = request.chosen_outputs(form.op.outputs)
    backends = Backends(controls.backend, default_backend)
    references = resident_arguments(request, parameters, form.op.tensor_names)
    target = written_name(form, controls.out, references.get("x"))
    write = intended_write(target, controls, request, form.name, parameters)
    reply = Reply(OP_MODEL_PREFIX + form.name, "1", {}, {})
    room = store.room(request.account)
    if not references and not write:
        _computed(backends, job := prepare(form, parameters | request.inputs, room), wanted, reply)
        if (controls.backend or default_backend) == NATIVE and controls.deadline is None:
            repeats.note(form, request, parameters, job, wanted)
        return reply
    with store.access(references.values(), write) as access:
        if access.first_reply:
            return from_stored_form(access.first_reply)
        controls.check_still_wanted()
        backends = backends._replace(access=access)
        arguments = parameters | request.inputs | {name: access.read(each) for name, each in references.items()}
        if write:
            in_place = form.in_place and "x" in references
            job = prepare(form, arguments, arguments["x"].nbytes if in_place and form.op.writes_rows else room)
            return write_result(store, access, job, backends, in_place, reply)
        _computed(backends, prepare(form, arguments, room), wanted, reply).parameters |= versions_read(access)
    return reply
