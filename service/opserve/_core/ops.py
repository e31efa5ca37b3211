"""Runs one op for a request, on tensors that were sent or are resident."""

from functools import partial

from opserve._core.backends import BackendChoice
from opserve._core.context import RequestContext
from opserve._core.controls import resident_arguments, split_controls
from opserve._core.messages import Reply, Request
from opserve._core.turns import in_transaction
from opserve._core.writes import versions_read, write_intent, write_result, written_name
from opserve._names import OP_MODEL_PREFIX
from opserve._store.store import Store
from opserve._store.transaction import Transaction
from opserve_kernels._api import (
    Backend,
    BoundOp,
    InvalidArgumentError,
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
        request.inputs, request.parameters = (
            with_declared_names(op, request.inputs),
            with_declared_names(op, request.parameters),
        )
        controls, parameters = split_controls(request, context)
        request.assign_unnamed(op.tensor_names)
        for name in op.tensor_names:
            if type(value := parameters.get(name)) in (list, dict):
                raise InvalidArgumentError(
                    f'{name} must be a tensor under inputs, "@name" or a number, not {show(value)}'
                )
        self._store, self._variant, self._account = store, variant, context.account
        self._arguments, self._wanted = parameters | request.inputs, request.chosen_outputs(op.outputs)
        self._backends = controls.backend, backend
        self.references = resident_arguments(request, parameters, op.tensor_names)
        self.mutated = self.references.get(variant.mutates or "")
        target = written_name(variant, controls.out, self.mutated)
        is_blind = op.row_update is not None and [*self.references.values()].count(self.mutated or "") == 1
        self.write = write_intent(target, controls, request, context, variant.name, parameters, is_blind=is_blind)
        self.reply = Reply(OP_MODEL_PREFIX + variant.name, "1", {}, {})

    def backends(self, transaction: Transaction | None) -> BackendChoice:
        backends = BackendChoice(*self._backends, transaction)
        return backends if self.mutated is None else backends.for_update_in_place(self._variant.op)

    def check(self, backends: BackendChoice) -> BoundOp:
        arguments = self._arguments
        if transaction := backends.transaction:
            arguments = arguments | {name: transaction.read(each) for name, each in self.references.items()}
        bound = bind(self._variant, arguments)
        updates_rows = self.mutated is not None and bound.op.row_update  # Such a result takes no new memory.
        max_bytes = bound.plan.out.nbytes if updates_rows else self._store.available_bytes(self._account)
        return backends.check(bound, max_bytes)

    async def read(self, transaction: Transaction | None, context: RequestContext) -> Reply:
        backends = self.backends(transaction)
        started = await context.compute(lambda: backends.start(self.check(backends)))
        outputs = await started(context) if callable(started) else started
        self.reply.outputs = {name: outputs[name] for name in self._wanted}
        self.reply.parameters["backend"] = backends.names_used
        return self.reply


async def run_op(
    store: Store, backend: Backend, variant: OpVariant, request: Request, context: RequestContext
) -> Reply:
    call = await context.compute(partial(_OpCall, store, backend, variant, request, context))
    if not (call.references or call.write):
        return await call.read(None, context)

    async def run(transaction: Transaction) -> Reply:
        if call.write is None:
            reply = await call.read(transaction, context)
            reply.parameters |= versions_read(transaction)
            return reply
        backends = call.backends(transaction)
        bound = await context.compute(partial(call.check, backends))
        return await write_result(store, context, transaction, bound, backends, call.mutated is not None, call.reply)

    return await in_transaction(store, context, call.references.values(), call.write, run)
