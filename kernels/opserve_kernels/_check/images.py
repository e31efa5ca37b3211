"""Cases for the ops around models of images. Resizing is worked out here from its filters, without Pillow."""

import io

import numpy as np
from PIL import Image

from opserve_kernels._check.case import Case, CaseMaker, Rng, pick, rounded, widened
from opserve_kernels._datatypes import BYTES, FLOATS, INT64, UINT8, Array, DType


def _weights(old: int, new: int, resample: str) -> Array:
    """Return the share of each old pixel in each new one. A filter widens when it shrinks an image."""
    centres = (np.arange(new)[:, None] + 0.5) * old / new
    if resample == "nearest":
        return np.asarray(np.arange(old) == centres.astype(int), float)
    away = np.abs(np.arange(old) + 0.5 - centres) / max(old / new, 1)
    near = (1.5 * away - 2.5) * away**2 + 1
    far = -0.5 * (((away - 5) * away + 8) * away - 4)
    weights = np.maximum(1 - away, 0) if resample == "bilinear" else np.where(away < 1, near, far * (away < 2))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _resized(x: Array, height: int, width: int, resample: str) -> tuple[Array, Array]:
    """Return resized images and their tolerance. Pillow rounds UINT8 after each axis."""
    values = widened(x)
    for axis, new in ((2, width), (1, height)):
        weights = _weights(x.shape[axis], new, resample)
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
        if x.dtype == UINT8:
            values = (values + 0.5).clip(0, 255) // 1
    if x.dtype in FLOATS:
        return rounded(values, x.dtype, 1e-4)
    return values.astype(x.dtype), np.full(values.shape, 0 if resample == "nearest" else 2)


def _sizes(rng: Rng, size: int) -> list[int]:
    """Return an old height and width, and new ones. An odd old size keeps a new centre off the edge of a pixel."""
    limit = min(int(size**0.5), 100) + 1
    old = 2 * rng.integers(limit, size=2) + 1
    new = rng.integers(1, 2 * limit, 2)
    return [int(each) for each in (*old, *new)]


def _resize(rng: Rng, dtype: DType, size: int) -> Case:
    *old, height, width = _sizes(rng, size)
    x = rng.integers(100, size=(rng.integers(3), *old, pick(rng, 1, 3, 4))).astype(dtype)
    resample = pick(rng, "nearest", "bilinear", "bicubic")
    arguments = {"x": x, "size": [height, width], "resample": resample}
    if resample != "nearest" and dtype not in FLOATS | {UINT8}:
        return Case(arguments, None)
    return Case(arguments, *_resized(x, height, width, resample))


def _decode_image(rng: Rng, dtype: DType, size: int) -> Case:
    *old, height, width = _sizes(rng, size)
    pixels = rng.integers(64, 192, size=(rng.integers(1, 4), *old, 3), dtype=UINT8)
    files = []
    for each in pixels:
        file = io.BytesIO()
        Image.fromarray(each).save(file, pick(rng, "PNG", "WEBP"), lossless=True)
        files.append(file.getvalue())
    resample = pick(rng, "nearest", "bilinear", "bicubic")
    is_cut_off = rng.random() < 0.1
    if is_cut_off:
        files[-1] = files[-1][:30]
    arguments = {"x": np.array(files, BYTES), "size": [height, width], "resample": resample}
    return Case(arguments, None) if is_cut_off else Case(arguments, *_resized(pixels, height, width, resample))


def _image_size(rng: Rng, dtype: DType, size: int) -> Case:
    sizes = rng.integers(1, 40, size=(rng.integers(4), 2))
    files = []
    for height, width in sizes.tolist():
        file = io.BytesIO()
        Image.new("RGB", (width, height)).save(file, pick(rng, "JPEG", "PNG", "GIF", "TIFF"))
        files.append(file.getvalue())
    return Case({"x": np.array(files, BYTES)}, sizes)


def _overlap(a: list[float], b: list[float]) -> float:
    """Return the intersection over union of two boxes."""
    shared_width = max(min(a[2], b[2]) - max(a[0], b[0]), 0)
    shared_height = max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    shared = shared_width * shared_height
    if not shared:
        return 0
    area_a = (a[2] - a[0]) * (a[3] - a[1])
    area_b = (b[2] - b[0]) * (b[3] - b[1])
    return shared / (area_a + area_b - shared)


def _nms(rng: Rng, dtype: DType, size: int) -> Case:
    count = int(rng.integers(min(size, 600)))
    corners = rng.integers(pick(rng, 4, 100), size=(count, 2))
    boxes = np.hstack([corners, corners + rng.integers(9, size=(count, 2))])
    scores = rng.integers(9, size=count)
    classes = pick(rng, None, rng.integers(3, size=count))
    iou = pick(rng, 0, 0.25, 0.5, 1)
    least = pick(rng, None, 3)
    most = pick(rng, None, None, 0, 5)
    kept: list[int] = []
    listed = boxes.tolist()
    for at in sorted(range(count), key=lambda at: -scores[at]):
        rivals = (listed[other] for other in kept if classes is None or classes[other] == classes[at])
        if (least is None or scores[at] > least) and all(_overlap(listed[at], rival) <= iou for rival in rivals):
            kept.append(at)
    tensors = {"boxes": boxes.astype(dtype), "scores": scores.astype(dtype), "classes": classes}
    limits = {"iou_threshold": iou, "score_threshold": least, "max_boxes": most}
    return Case(tensors | limits, np.array(kept[:most], INT64))


CASES: dict[str, CaseMaker] = {"decode_image": _decode_image, "image_size": _image_size, "resize": _resize, "nms": _nms}
