"""Chooses the back end that runs an op, and brings the op's resident tensors to its device."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

from opserve._runtime.context import RequestContext
from opserve._storage.transaction import Transaction
from opserve._tensors.searches import is_worth_sharing, run_in_shared_pass
from opserve_kernels._api import (
    FREE,
    NATIVE,
    Array,
    Backend,
    BoundOp,
    Cost,
    Op,
    UnsupportedError,
    bind,
    check_values,
    device_of,
    empty,
    find_op,
    run,
    usable_memory,
)

T = TypeVar("T")
# Work that must wait in a queue returns this in place of its results. The caller awaits it on the event loop.
Waiting: TypeAlias = Callable[[RequestContext], Awaitable[Mapping[str, Any]]]


@dataclass(slots=True)
class BackendChoice:
    """Chooses back ends for one request. If the default cannot run an op, `native` does; a named one just refuses."""

    named: Backend | None
    default: Backend
    transaction: Transaction | None = None  # It knows which of an op's tensors are resident.
    used: dict[str, None] = field(default_factory=dict)  # These have run something, in this order.

    @property
    def names_used(self) -> str:
        return ",".join(self.used)

    @property
    def has_device(self) -> bool:
        return (self.named or self.default).device_module is not None

    def note_use(self, backend: Backend) -> None:
        self.used[backend.name] = None

    def naming(self, backend: Backend | None) -> "BackendChoice":
        """Return the choice for a step that may name its own back end."""
        return self if backend is None else BackendChoice(backend, self.default, self.transaction, self.used)

    def on_the_host(self, why: str) -> "BackendChoice":
        """Return the choice for work that only `native` does."""
        if self.named and self.named.follows_the_data:
            raise UnsupportedError(
                f"{why}, so this cannot run on {self.named.name}; name no back end for it, or native"
            )
        return self.naming(NATIVE)

    def for_row_write(self) -> "BackendChoice":
        return self.on_the_host("rows are written on the host, which then sends them to the GPU")

    def for_update_in_place(self, op: Op) -> "BackendChoice":
        if self.named and self.named.follows_the_data and not op.row_update:
            return self
        return self.for_row_write()

    def for_tables(self) -> "BackendChoice":
        return self if (self.named or self.default).serves_tables else self.naming(NATIVE)

    def is_kept(self, tensor: Array) -> bool:
        """Return whether a tensor is resident, or lies on a device."""
        if device_of(tensor):
            return True
        return self.transaction is not None and self.transaction.is_resident(tensor)

    def choose(self, bound: BoundOp) -> Backend:
        backend = self.named or self.default
        if self.named or backend is NATIVE:
            return backend
        if backend.follows_the_data and not any(map(self.is_kept, bound.tensors.values())):
            return NATIVE  # Copying the tensors would take longer than the op.
        return NATIVE if bound.refusal_by(backend) else backend

    def _placed(self, bound: BoundOp, backend: Backend) -> BoundOp:
        """Return the op with the device's copies in place of its resident tensors."""
        device = backend.device
        transaction = self.transaction
        if device is None or transaction is None or bound.refusal_by(backend):
            return bound
        return bound.with_tensors({name: transaction.on_device(each, device) for name, each in bound.tensors.items()})

    def check(self, bound: BoundOp, max_bytes: int) -> BoundOp:
        """Check an op's values where it is to run."""
        backend = self.choose(bound)
        if backend.follows_the_data:
            with suppress(UnsupportedError):  # Running the op will refuse it, or fall back.
                bound = self._placed(bound, backend)
        return check_values(bound, max_bytes)

    def _falling_back(self, bound: BoundOp, work: Callable[[BoundOp, Backend], T]) -> T:
        backend = self.choose(bound)
        try:
            result = work(self._placed(bound, backend), backend)
        except UnsupportedError:
            if self.named:
                raise
            backend = NATIVE
            result = work(bound, backend)
        self.note_use(backend)
        return result

    def run(self, bound: BoundOp, out: Array | None = None, keep_on_device: bool = False) -> dict[str, Array]:
        """Run a checked op, and return its outputs."""
        backend = self.named or self.default
        is_host_graph = backend.runs_graphs and not backend.device
        if out is None and is_host_graph and not (bound.plan.extra_outputs or bound.refusal_by(backend)):
            # Allocating the result here lets a fallback reuse it, so that its memory is charged only once.
            out = empty(bound.plan.out.shape, bound.plan.out.dtype)
        return self._falling_back(bound, partial(run, out=out, keep_on_device=keep_on_device))

    def shares_pass(self, bound: BoundOp) -> bool:
        """Return whether an op can share its pass over resident rows with those of other requests."""
        if not (is_worth_sharing(bound) and self.is_kept(bound.tensors["x"])):
            return False
        backend = self.choose(bound)
        return backend is NATIVE or not bound.refusal_by(backend)

    def cost(self, bound: BoundOp) -> Cost:
        """Estimate `check` and then `start`, for an op that has its full shapes."""
        backend = self.choose(bound)
        if backend is NATIVE and self.shares_pass(bound):  # It only joins a queue.
            return FREE
        return bound.cost_on(backend)

    def start(self, bound: BoundOp, keep_on_device: bool = False) -> dict[str, Array] | Waiting:
        """Run a checked op as `run` does. For a search that shares a pass, return the `Waiting` that queues it."""
        if not self.shares_pass(bound):
            return self.run(bound, keep_on_device=keep_on_device)

        def waiting(placed: BoundOp, backend: Backend) -> Waiting:
            return partial(run_in_shared_pass, placed, backend, keep_on_device)

        return self._falling_back(bound, waiting)

    async def execute(
        self, bound: BoundOp, max_bytes: int, context: RequestContext, keep_on_device: bool = False
    ) -> Mapping[str, Array]:
        """Check an op's values and run it, on the event loop or on a thread according to its cost."""
        if bound.plan.from_values is not None:
            bound = await context.run(bound.with_full_shapes, bound.shape_cost)
        started = await context.run(lambda: self.start(self.check(bound, max_bytes), keep_on_device), self.cost(bound))
        return await started(context) if callable(started) else started

    def call(self, op: str, **arguments: Any) -> Array:
        """Run an op that is a part of other work. Its result may stay on a device."""
        bound = self.check(bind(find_op(op), arguments), usable_memory())
        out = self.run(bound, keep_on_device=True)["out"]
        bound.settle()
        return out

    def rehearse(self, op: str, **arguments: Any) -> None:
        """Run an op only so that its loops get compiled, if this choice of back ends can run it."""
        with suppress(UnsupportedError):
            self.run(self.check(bind(find_op(op), arguments), usable_memory()))
