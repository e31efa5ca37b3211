"""Builds the same graphs from only the nodes and types that ONNX Runtime's CUDA provider computes correctly."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opserve_kernels._datatypes import BOOL, FLOATS, FP32, FP64, INT32, INT64
from opserve_kernels._errors import UnsupportedError
from opserve_kernels._ort.graph import COMPARISONS, Fold, Graph, Value

_LIMB = 2**22  # A sum of 2^31 values below this is exact in FP64.
_HALF = 2**32


class CudaGraph(Graph):
    copy_options: Mapping[str, str] = {"enable_cudnn": "0"}

    def provider_options(self) -> Mapping[str, str]:
        """Limit the session's handles. By default it has one each for cuBLAS and cuDNN, and more per concurrent run."""
        uses_cudnn = any(node.op_type.startswith("Reduce") for node in self._nodes)
        return {"use_ep_level_unified_stream": "1", "enable_cudnn": str(int(uses_cudnn))}

    def __call__(self, op: str, first: Value, *others: Value | float, **attributes: Any) -> Value:
        if op in COMPARISONS and first.dtype.itemsize < 4 and (op, first.dtype) != ("Equal", BOOL):
            first = self.cast(first, INT32)
            others = tuple(self.cast(other, INT32) if isinstance(other, Value) else other for other in others)
        return super().__call__(op, first, *others, **attributes)

    def top_positions(self, value: Value, k: Value, largest: bool) -> Value:
        raise UnsupportedError("CUDA's TopK does not promise the order of ties; use the native back end")

    def running_sums(self, values: Value, exclusive: int = 0) -> Value:
        raise UnsupportedError("CUDA's CumSum takes quadratic time; use the native back end")

    def padded(self, values: Value, counts: Value, element: Value) -> Value:
        raise UnsupportedError("CUDA's Pad takes no integers, so it cannot move bits; use the native back end")

    def first_extreme(self, how: str, values: Value, fold: Fold) -> Value:
        """Find the position without CUDA's ArgMax, which takes no integers and gives 2^31 - 1 if all are infinite."""
        best = self.exact_fold(how, values, fold, lambda per_group: per_group)
        length = self("Gather", self("Shape", values), 1)
        positions = self("Reshape", self("Range", self.constant(0), length, 1), self.constant([-1, 1]))
        is_other = self("Not", self("Equal", values, best))
        return fold("min", self.where(is_other, 2**31, self.cast(positions, FP64)))

    def exact_fold(self, how: str, values: Value, fold: Fold, spread: Callable[[Value], Value]) -> Value:
        """Fold only floats, since CUDA's reductions round integers and its scatters have misread them as float bits."""
        if how == "mul":
            raise UnsupportedError("CUDA multiplies in no fixed order, and rounds integers; use the native back end")
        if how == "add":
            return fold(how, values) if values.dtype in FLOATS else self._integer_sum(values, fold)
        if values.dtype in FLOATS:  # CUDA's reductions start from the largest finite number, not from infinity.
            end = -np.inf if how == "max" else np.inf
            has_others = fold("max", self.cast(self("Not", self("Equal", values, end)), FP32))
            return self.where(self("LessOrEqual", has_others, 0), end, fold(how, values))
        if values.dtype != INT64:
            return self._integer_extreme(how, values, fold)
        low, high = self._split(values, _HALF)
        top = self._integer_extreme(how, high, fold)
        low = self.where(self("Not", self("Equal", high, spread(top))), -1 if how == "max" else _HALF, low)
        return self("Add", self("Mul", top, _HALF), self._integer_extreme(how, low, fold))

    def added_onto(self, table: Value, updates: Value, scatter: Callable[[Value, Value], Value]) -> Value:
        if table.dtype in FLOATS:  # CUDA's FP32 atomics flush subnormals to zero.
            return scatter(self.cast(table, FP64), self.cast(updates, FP64))
        zeros = self("Expand", self.constant(0, FP64), self("Shape", table))
        return self("Add", self.cast(table, INT64), self._integer_sum(updates, lambda _, limb: scatter(zeros, limb)))

    def _split(self, values: Value, base: int) -> tuple[Value, Value]:
        low = self("BitwiseAnd", values, base - 1)
        return low, self("Div", self("Sub", values, low), base)

    def _integer_extreme(self, how: str, values: Value, fold: Fold) -> Value:
        best = fold(how, self.cast(values, FP64))
        # An empty group has no finite extreme, so it gets 0.
        return self.cast(self.where(self("Not", self.is_finite(best)), 0, best), values.dtype)

    def _integer_sum(self, values: Value, fold: Fold) -> Value:
        low, rest = self._split(self.cast(values, INT64), _LIMB)
        middle, high = self._split(rest, _LIMB)
        low, middle, high = (self.cast(fold("add", self.cast(limb, FP64)), INT64) for limb in (low, middle, high))
        return self("Add", low, self("Mul", self("Add", middle, self("Mul", high, _LIMB)), _LIMB))
