"""Runs one op for a request, on tensors that were sent or are resident."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from opserve._core.controls import Controls, resident_name, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.repeats import Repeats
from opserve._core.writes import parse_reply, serialise_reply, versions_read, write_intent, written
from opserve._disk.folder import MAX_LOGGED_ROW_BYTES
from opserve._names import OP_MODEL_PREFIX
from opserve._store.resident import allocate
from opserve._store.store import Store, Transaction
from opserve_kernels._backends import NATIVE, ORT_CPU, ORT_CUDA
from opserve_kernels._catalogue.declaration import OpVariant, TensorSpec
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import BoundOp, prepare, run, run_on_device, with_host_tensors
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError, show
from opserve_kernels._memory import empty


class BackendChoice(NamedTuple):
    named: str | None
    default: str
    transaction: Transaction | None = None  # to the resident tensors among a job's

    def _run_on(self, backend: str, bound: BoundOp, out: Array | None, may_stay: bool) -> dict[str, Array]:
        if backend != ORT_CUDA:
            return run(bound, backend, out)
        if self.transaction is not None:
            bound = bound._replace(
                tensors={name: self.transaction.on_device(each) for name, each in bound.tensors.items()}
            )
        return run_on_device(bound) if may_stay else run(bound, backend, out)

    def run(self, bound: BoundOp, out: Array | None = None, may_stay: bool = False) -> tuple[dict[str, Array], str]:
        """The outputs, and the back end that gave them. Only a back end that the caller named may refuse.

        With `may_stay`, outputs that were computed on a device are left there.
        """
        if (backend := self.named or self.default) == ORT_CPU and out is None:  # Once, even if it refuses.
            out = empty(bound.plan.out.shape, bound.plan.out.dtype)
        try:
            return self._run_on(backend, bound, out, may_stay), backend
        except UnsupportedError:
            if self.named:
                raise
        return run(bound, NATIVE, out), NATIVE


def resident_arguments(request: Request, parameters: Mapping[str, Any], tensor_names: Iterable[str]) -> dict[str, str]:
    """The tensor arguments that are given as "@name", with those names."""
    for name in parameters:
        if name in request.inputs:
            raise InvalidArgumentError(f"{show(name)} is given both as an input and as a parameter")
    return {name: resident for name in tensor_names if (resident := resident_name(parameters.get(name))) is not None}


def written_name(variant: OpVariant, out: str | None, resident_x: str | None) -> str | None:
    """The resident tensor that a call writes, if any."""
    if out is not None and len(variant.op.outputs) > 1:
        raise InvalidArgumentError(f"{variant.name} has several outputs, so it takes no out")
    if not variant.in_place or resident_x is None:
        return out
    if out not in (None, resident_x):
        raise InvalidArgumentError(f"{variant.name} writes @{resident_x}, so it cannot also write out=@{out}")
    return resident_x


def write_result(
    store: Store, transaction: Transaction, bound: BoundOp, backends: BackendChoice, in_place: bool, reply: Reply
) -> Reply:
    """Run an admitted job as the request's write, and complete `reply`. `in_place` says that it writes its own x."""

    def completed(backend: str) -> bytes:
        ran = dict.fromkeys([*filter(None, reply.parameters.get("backend", "").split(",")), backend])
        reply.parameters |= {
            "backend": ",".join(ran),
            **versions_read(transaction),
            **written(transaction, bound.plan.out),
        }
        return serialise_reply(reply) if transaction.keeps_reply else b""

    if in_place and bound.op.writes_rows and not (store.folder and _row_bytes(bound) > MAX_LOGGED_ROW_BYTES):
        transaction.update_rows(with_host_tensors(bound), completed(NATIVE))
        return reply
    transaction.reserve(bound.plan.out.nbytes, "the result")
    outputs, backend = (BackendChoice(None, NATIVE) if in_place else backends).run(bound, allocate(bound.plan.out))
    with store.stage(outputs["out"]) as snapshot:
        transaction.replace(outputs["out"], snapshot, completed(backend))
    return reply


def _row_bytes(bound: BoundOp) -> int:
    dtype, shape = bound.plan.out
    return TensorSpec(dtype, shape[bound.tensors["index"].shape[-1] :]).nbytes


def _arguments(variant: OpVariant, request: Request) -> tuple[Controls, dict[str, Any]]:
    if request.raw is not None:
        raise InvalidArgumentError("an op needs its tensors' datatypes and shapes; send a .npy file, or a JSON header")
    controls, parameters = split_controls(request)
    request.assign_unnamed(variant.op.tensor_names)
    for name, value in parameters.items():
        if name in variant.op.tensor_names and isinstance(value, list | dict):
            raise InvalidArgumentError(f'{name} must be a tensor under inputs, "@name" or a number, not {show(value)}')
    return controls, parameters


def _computed(backends: BackendChoice, bound: BoundOp, wanted: Iterable[str], reply: Reply) -> Reply:
    outputs, reply.parameters["backend"] = backends.run(bound)
    reply.outputs = {name: outputs[name] for name in wanted}
    return reply


def run_op(store: Store, default_backend: str, repeats: Repeats, variant: OpVariant, request: Request) -> Reply:
    if (repeated := repeats.answer(variant, request)) is not None:
        return repeated
    controls, parameters = _arguments(variant, request)
    wanted = request.chosen_outputs(variant.op.outputs)
    backends = BackendChoice(controls.backend, default_backend)
    references = resident_arguments(request, parameters, variant.op.tensor_names)
    target = written_name(variant, controls.out, references.get("x"))
    write = write_intent(target, controls, request, variant.name, parameters)
    reply = Reply(OP_MODEL_PREFIX + variant.name, "1", {}, {})
    available_bytes = store.available_bytes(request.account)
    if not references and not write:
        _computed(backends, bound := prepare(variant, parameters | request.inputs, available_bytes), wanted, reply)
        if (controls.backend or default_backend) == NATIVE and controls.deadline is None:
            repeats.note(variant, request, parameters, bound, wanted)
        return reply
    with store.transaction(references.values(), write) as transaction:
        if transaction.earlier_reply:
            return parse_reply(transaction.earlier_reply)
        controls.check_active()
        backends = backends._replace(transaction=transaction)
        arguments = parameters | request.inputs | {name: transaction.read(each) for name, each in references.items()}
        if write:
            in_place = variant.in_place and "x" in references
            bound = prepare(
                variant, arguments, arguments["x"].nbytes if in_place and variant.op.writes_rows else available_bytes
            )
            return write_result(store, transaction, bound, backends, in_place, reply)
        _computed(backends, prepare(variant, arguments, available_bytes), wanted, reply).parameters |= versions_read(
            transaction
        )
    return reply
