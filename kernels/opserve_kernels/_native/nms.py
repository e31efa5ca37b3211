"""Non-maximum suppression. Each candidate, best first, is compared with the kept boxes of its class."""

import numpy as np

from opserve_kernels._catalogue.declaration import ScalarRule
from opserve_kernels._catalogue.numbers import number_as_tensor
from opserve_kernels._datatypes import BOOL, FLOATS, FP64, INT64, Array, working_type
from opserve_kernels._errors import TooLargeError
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.jit import FLOAT, Loop, reads, specialised, writes
from opserve_kernels._native.pool import parallel_for

MAX_PAIRS = 1 << 34  # The work can be quadratic, and this many pairs take some seconds.
_STRIP = 256


@specialised
def _suppression_loop() -> Loop:
    def suppress(boxes: Array, threshold: float, kept: Array, is_kept: Array, start: int, stop: int) -> None:
        """A box is x1, y1, x2, y2 and its class. `kept` has a row for each of those, so that its loop uses SIMD."""
        count = 0
        for at in range(len(boxes)):
            x1 = boxes[at, 0]
            y1 = boxes[at, 1]
            x2 = boxes[at, 2]
            y2 = boxes[at, 3]
            kind = boxes[at, 4]
            is_dropped = count == kept.shape[1]
            first = 0
            while first < count and not is_dropped:
                lefts = kept[0, first:]
                tops = kept[1, first:]
                rights = kept[2, first:]
                bottoms = kept[3, first:]
                kinds = kept[4, first : min(first + _STRIP, count)]
                for i in range(kinds.size):
                    width = min(x2, rights[i]) - max(x1, lefts[i])
                    height = min(y2, bottoms[i]) - max(y1, tops[i])
                    union = (x2 - x1) * (y2 - y1) + (rights[i] - lefts[i]) * (bottoms[i] - tops[i]) - width * height
                    overlaps = (kinds[i] == kind) & (width > 0) & (height > 0)
                    is_dropped |= overlaps & (width * height / union > threshold)
                first += _STRIP
            is_kept[at] = not is_dropped
            if not is_dropped:
                for row in range(5):
                    kept[row, count] = boxes[at, row]
                count += 1

    return Loop(suppress, (reads(FP64, 2), FLOAT, writes(FP64, 2), writes(BOOL)))


def _best_first(scores: Array, threshold: float | None) -> Array:
    """Return the candidates. NaN comes last, and passes no threshold."""
    keys = scores.astype(working_type(scores.dtype))
    if threshold is None:
        candidates = np.arange(len(scores))
    else:
        limit = number_as_tensor("score_threshold", threshold, ScalarRule.COMPARED, scores.dtype)
        candidates = np.flatnonzero(keys > limit.astype(working_type(limit.dtype)))
    reversed_keys = -keys[candidates] if scores.dtype in FLOATS else ~keys[candidates]
    return candidates[np.argsort(reversed_keys, kind="stable")]


@np.errstate(all="ignore")
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    score_threshold: float | None,
    max_boxes: int | None,
    classes: Array | None = None,
) -> list[Array]:
    charge_memory(128 * len(boxes))
    order = _best_first(scores, score_threshold)
    most = len(order) if max_boxes is None else min(max_boxes, len(order))
    if len(order) * most > MAX_PAIRS:
        raise TooLargeError(
            f"{len(order)} candidates times {most} boxes to keep is over {MAX_PAIRS}; set score_threshold or max_boxes"
        )
    ranked = np.zeros((len(order), 5))
    is_kept = empty(order.shape, BOOL)
    ranked[:, :4] = boxes[order]
    if classes is not None:
        ranked[:, 4] = np.unique(classes[order].astype(working_type(classes.dtype)), return_inverse=True)[1]
    arguments = ranked, iou_threshold, empty((5, most), FP64), is_kept.view(np.uint8)
    parallel_for(_suppression_loop(), 1, 8 * len(order) * most, *arguments)
    return [order[is_kept].astype(INT64, copy=False)]
