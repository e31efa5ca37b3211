"""Chooses the back end that runs an op."""

from typing import NamedTuple

from opserve._store.transaction import Transaction
from opserve_kernels._api import NATIVE, ORT_CPU, ORT_CUDA, Array, BoundOp, UnsupportedError, empty, run


class BackendChoice(NamedTuple):
    named: str | None
    default: str
    transaction: Transaction | None = None  # It knows which of an op's tensors have a copy on the device.

    def run(
        self, bound: BoundOp, out: Array | None = None, keep_on_device: bool = False
    ) -> tuple[dict[str, Array], str]:
        """Return the outputs, and the back end that gave them. Only a back end that the caller named may refuse."""
        if bound.is_native_only:
            return run(bound, self.named or NATIVE, out), NATIVE
        if (backend := self.named or self.default) == ORT_CPU and out is None and not bound.plan.extra_outputs:
            out = empty(bound.plan.out.shape, bound.plan.out.dtype)  # A fallback then charges no more.
        try:
            placed = bound
            if backend == ORT_CUDA and (transaction := self.transaction):
                placed = bound.with_tensors({name: transaction.on_device(each) for name, each in bound.tensors.items()})
            return run(placed, backend, out, keep_on_device=keep_on_device), backend
        except UnsupportedError:
            if self.named:
                raise
        return run(bound, NATIVE, out), NATIVE
