"""A stand-in for the GPU: the CPU provider, behind the same `OrtDevice`, on the graphs that CUDA gets.

It refuses the nodes that CUDA lacks or gets wrong, and repeats CUDA's known fault with infinities.
"""

import os

import numpy as np

from opserve_kernels._backends import ORT_CUDA
from opserve_kernels._ort.cuda_graph import CudaGraph
from opserve_kernels._ort.device import OrtDevice
from opserve_kernels._ort.graph import Graph
from opserve_kernels._ort.runtime import CPU

FATAL_BYTES = 70_007
FLOATS, WIDE = {"float32", "float64"}, {"int32", "int64", "uint32", "uint64"}
INTEGERS = WIDE | {"int8", "int16", "uint8", "uint16"}
EVERY = FLOATS | INTEGERS | {"bool", "float16", "bfloat16"}
# From the kernel classes in onnxruntime-gpu 1.32.0. Reductions leave out the integers, which they round.
KERNELS = {
    **dict.fromkeys(["Cast", "Concat", "Constant", "Expand", "Flatten", "Gather", "Identity", "Reshape"], EVERY),
    **dict.fromkeys(["ScatterElements", "Shape", "Size", "Slice", "Transpose", "Unsqueeze"], EVERY),
    **dict.fromkeys(["Abs", "Add", "Div", "Mul", "Sub"], FLOATS | INTEGERS),
    **dict.fromkeys(["BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"], INTEGERS),
    **dict.fromkeys(["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Mod"], FLOATS | WIDE),
    **dict.fromkeys(["Exp", "IsNaN", "MatMul", "ReduceMax", "ReduceMin", "ReduceSum", "Sqrt"], FLOATS),
    **dict.fromkeys(["Floor", "Log", "Pow", "Round"], FLOATS),
    **dict.fromkeys(["And", "NonZero", "Not", "Or", "Xor"], frozenset({"bool"})),
    "Equal": FLOATS | WIDE | {"bool"},
    "Neg": FLOATS | {"int8", "int16", "int32", "int64"},
    "Range": {"int64"},
    "Where": FLOATS | {"int32", "int64"},
}


class StrictGraph(CudaGraph):
    def _add(self, op, inputs, dtype, **attributes):
        operand = inputs[op == "Where"].dtype.name if inputs else dtype.name
        exact = {"none": EVERY, "add": {"float64"}}.get(attributes.get("reduction", "none"), FLOATS)
        if operand not in KERNELS.get(op, ()) or operand not in exact:
            os.write(2, f"Traceback: CUDA has no exact {op} {attributes} for {operand}\n".encode())
            raise SystemExit(f"CUDA has no exact {op} {attributes} for {operand}")  # `Device` would hide an Exception.
        result = super()._add(op, inputs, dtype, **attributes)
        if op in ("ReduceMax", "ReduceMin"):
            finite = self.constant(np.finfo(dtype).min if op == "ReduceMax" else np.finfo(dtype).max, dtype)
            return Graph._add(self, op.removeprefix("Reduce"), (result, finite), dtype)
        return result


def _illegal_access():
    raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")


class StandIn(OrtDevice):
    """It notes each download's size, and has no room for a result of 77,777 bytes. One of `FATAL_BYTES` breaks it."""

    def __init__(self):
        super().__init__("CUDA", CPU, StrictGraph, 1 << 30)

    def download(self, tensor, out):
        os.write(2, f"downloaded {tensor.nbytes}\n".encode())
        super().download(tensor, out)

    def _run(self, session, inputs, wanted, options=None):
        values = super()._run(session, inputs, wanted, options)
        if any(value.tensor_size_in_bytes() == 77_777 for value in values):
            raise RuntimeError(
                "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 77777"
            )
        if any(value.tensor_size_in_bytes() == FATAL_BYTES for value in values):
            self._copier.probe = _illegal_access
            _illegal_access()
        return values


if __name__ == "__main__":
    from opserve._cli import main

    ORT_CUDA.opened = StandIn()
    main()
