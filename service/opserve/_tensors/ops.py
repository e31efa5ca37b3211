"""Runs one op for a request, on tensors that were sent or are resident."""

from collections.abc import Callable
from functools import partial

from opserve._runtime.context import RequestContext
from opserve._runtime.messages import Reply, Request
from opserve._runtime.names import OP_MODEL_PREFIX
from opserve._runtime.scheduler import LIGHT_BYTES
from opserve._storage.store import Store
from opserve._storage.transaction import Transaction
from opserve._tensors.backends import BackendChoice
from opserve._tensors.controls import argument_cost, resident_arguments, split_controls
from opserve._tensors.fitting import fitted
from opserve._tensors.writes import (
    is_small_update,
    parse_reply,
    versions_read,
    write_intent,
    write_result,
    written_name,
)
from opserve_kernels._api import (
    WAITS,
    Array,
    Backend,
    BoundOp,
    InvalidArgumentError,
    OpError,
    OpVariant,
    bind,
    show,
    with_declared_names,
)


class _OpCall:
    """A request for an op, checked as far as it can be without its resident tensors."""

    def __init__(self, store: Store, backend: Backend, variant: OpVariant, request: Request, context: RequestContext):
        if request.raw is not None:
            raise InvalidArgumentError(
                "an op needs its tensors' datatypes and shapes; send a .npy file, or a JSON header"
            )
        op = variant.op
        request.inputs = with_declared_names(op, request.inputs)
        request.parameters = with_declared_names(op, request.parameters)
        controls, parameters = split_controls(request, context)
        request.assign_unnamed(op.tensor_names)
        for name in op.tensor_names:
            value = parameters.get(name)
            if type(value) in (list, dict):
                raise InvalidArgumentError(
                    f'{name} must be a tensor under inputs, "@name" or a number, not {show(value)}'
                )
        if op.function is not None:  # A plain list takes the one datatype that a plug-in's argument has.
            for tensor in op.tensors:
                if tensor.list_type is not None and tensor.name in request.inputs.keys() & controls.untyped:
                    request.inputs[tensor.name] = fitted(tensor.name, request.inputs[tensor.name], tensor.list_type)
        self._store = store
        self._variant = variant
        self._context = context
        self._arguments = parameters | request.inputs
        self._wanted = request.chosen_outputs(op.outputs)
        self._named_backend = controls.backend
        self._default_backend = backend
        self.references = resident_arguments(request, parameters, op.tensor_names)
        self.mutated = self.references.get(variant.mutates or "")
        target = written_name(variant, controls.out, self.mutated)
        uses_of_mutated = list(self.references.values()).count(self.mutated or "")
        updates_rows_only = op.row_update is not None and uses_of_mutated == 1
        self.write = write_intent(
            target, controls, request, context, variant.name, parameters, updates_rows_only=updates_rows_only
        )
        self.reply = Reply(OP_MODEL_PREFIX + variant.name, "1", {}, {})

    def backends(self, transaction: Transaction | None) -> BackendChoice:
        backends = BackendChoice(self._named_backend, self._default_backend, transaction)
        return backends if self.mutated is None else backends.for_update_in_place(self._variant.op)

    def bind(self, read: Callable[[str], Array] | None = None) -> BoundOp:
        """Bind the op to its arguments. `read` gives a resident tensor."""
        residents = {name: read(resident) for name, resident in self.references.items()} if read else {}
        return bind(self._variant, self._arguments | residents)

    def is_small(self) -> bool:
        """Judge the call by its tensors' present shapes, which may be read without their locks."""
        if not self._context.may_use_loop:
            return False
        try:
            bound = self.bind(lambda name: self._store.find(name).array)
        except OpError:
            return True
        return is_small_update(bound) if self.write else bound.plan.cost.nbytes <= LIGHT_BYTES

    async def run_read(self, bound: BoundOp, transaction: Transaction | None) -> Reply:
        context = self._context
        backends = self.backends(transaction)
        outputs = await backends.execute(bound, self._store.available_bytes(context.account), context)
        self.reply.outputs = {name: outputs[name] for name in self._wanted}
        self.reply.parameters["backend"] = backends.names_used
        return self.reply

    async def run_write(self, bound: BoundOp, transaction: Transaction) -> Reply:
        store = self._store
        context = self._context
        backends = self.backends(transaction)
        is_in_place = self.mutated is not None
        if bound.plan.from_values is not None:
            bound = await context.run(bound.with_full_shapes, bound.shape_cost)
        updates_rows = is_in_place and bound.op.row_update  # Such a result takes no new memory.
        max_bytes = bound.plan.out.nbytes if updates_rows else store.available_bytes(context.account)
        cost = WAITS if backends.has_device else bound.check_cost
        bound = await context.run(partial(backends.check, bound, max_bytes), cost)
        return await write_result(store, context, transaction, bound, backends, is_in_place, self.reply)


async def run_op(
    store: Store, backend: Backend, variant: OpVariant, request: Request, context: RequestContext
) -> Reply:
    call = await context.run(partial(_OpCall, store, backend, variant, request, context), argument_cost(request))
    if not (call.references or call.write):
        bound = await context.run(call.bind)
        return await call.run_read(bound, None)
    async with store.transaction(context, call.references.values(), call.write, call.is_small) as transaction:
        if transaction.earlier_reply:
            return parse_reply(transaction.earlier_reply)
        bound = await context.run(partial(call.bind, transaction.read))
        if call.write:
            return await call.run_write(bound, transaction)
        reply = await call.run_read(bound, transaction)
        reply.parameters |= versions_read(transaction)
        return reply
