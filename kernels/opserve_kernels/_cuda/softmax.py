"""`softmax`, `log_softmax` and `normalize`."""

from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.maps import Step, map_elements
from opserve_kernels._cuda.programs import C_TYPES
from opserve_kernels._cuda.reduce import Fold, fold_axes, lanes_for_rows
from opserve_kernels._datatypes import FP64, Shape, working_type
from opserve_kernels._placement import DeviceTensor

_FILE = "softmax.cu"
_MAX_CACHED_ROW_BYTES = 1 << 16  # Longer rows, of all the blocks that run at once, would not stay in the cache.


def scale_lines(name: str, out: DeviceTensor, x: DeviceTensor, layout: Shape) -> None:
    card = card_of(out)
    outer, length, inner = layout
    fold = f"{name}<{C_TYPES[x.dtype]}>"
    if inner == 1 and length * x.itemsize <= _MAX_CACHED_ROW_BYTES:
        lanes = lanes_for_rows(outer, length * x.itemsize)
        card.launch(_FILE, f"ScaleRows<{fold}>", outer * lanes, out, x, outer, length, lanes)
        return
    x = x.reshape(layout)
    working = working_type(x.dtype)
    peaks = card.empty(working, (outer, 1, inner))
    factors = card.empty(FP64 if name == "Normalize" else working, peaks.shape)
    fold_axes(Fold(f"{fold}::Peak", _FILE), peaks, x, (1,))
    fold_axes(Fold(fold, _FILE, peaks), factors, x, (1,))
    map_elements(Step(f"Scale<{fold}>", file=_FILE), out.reshape(layout), x, peaks, factors)
