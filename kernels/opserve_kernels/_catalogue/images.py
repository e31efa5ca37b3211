"""Ops that come before and after a model of images."""

import math
from typing import Any

from opserve_kernels._catalogue import costs
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, Plan, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.parameters import FLOAT, INTEGER, INTEGER_LIST, Parameter, word_among
from opserve_kernels._datatypes import BOOL, BYTES, FLOATS, INT64, NAMES, ORDERED, UINT8, Shape
from opserve_kernels._errors import DatatypeError, InvalidArgumentError, TooLargeError

MAX_PIXELS = 1 << 26


def check_pixels(what: str, height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise TooLargeError(f"{what} has {height} x {width} pixels; the limit is {MAX_PIXELS}")


def _height_and_width(size: Shape) -> Shape:
    if len(size) not in (1, 2) or min(size) < 1:
        raise InvalidArgumentError(f"size must be a height and a width above 0, not {list(size)}")
    check_pixels("size", size[0], size[-1])
    return size[0], size[-1]


def _file_count(x: TensorOrSpec) -> int:
    if len(x.shape) > 1:
        raise InvalidArgumentError(f"x must be a list of files, not of shape {list(x.shape)}")
    return x.shape[0] if x.shape else 1


def _image_size_rule(x: TensorOrSpec) -> Plan:
    return Plan(TensorSpec(INT64, (_file_count(x), 2)))


def _decode_rule(x: TensorOrSpec, size: Shape | None, fit: str, shortest_edge: int | None, resample: str) -> Plan:
    count = _file_count(x)
    settings = {"fit": fit, "shortest_edge": shortest_edge, "resample": resample}
    if size is None:
        if fit != "stretch" or shortest_edge is not None:
            raise InvalidArgumentError("fit and shortest_edge need a size")
        return Plan(TensorSpec(UINT8, (count, UNKNOWN, UNKNOWN, 3)), settings)
    size = _height_and_width(size)
    if shortest_edge is not None and fit != "crop":
        raise InvalidArgumentError(f"shortest_edge needs fit crop, not {fit}")
    if shortest_edge is not None and shortest_edge < min(size):
        raise InvalidArgumentError(f"shortest_edge is {shortest_edge}, too short for a crop of {list(size)}")
    return Plan(TensorSpec(UINT8, (count, *size, 3)), settings)


def _resize_rule(x: TensorOrSpec, size: Shape, resample: str) -> Plan:
    if len(x.shape) != 4 or 0 in x.shape[1:3]:
        raise InvalidArgumentError(f"x must be [n, height, width, channels] with some pixels, not {list(x.shape)}")
    if resample != "nearest" and x.dtype not in FLOATS | {UINT8}:
        raise DatatypeError(f"resample {resample} takes UINT8 or floats, not {NAMES[x.dtype]}; cast x, or use nearest")
    check_pixels("x", *x.shape[1:3])
    return Plan(TensorSpec(x.dtype, (x.shape[0], *_height_and_width(size), x.shape[3])), {"resample": resample})


def _nms_rule(boxes: TensorOrSpec, scores: TensorOrSpec, classes: TensorOrSpec | None = None, **limits: Any) -> Plan:
    if boxes.shape[1:] != (4,):
        raise InvalidArgumentError(f"boxes must have shape [n, 4], not {list(boxes.shape)}")
    for name, each in (("scores", scores), ("classes", classes)):
        if each is not None and each.shape != boxes.shape[:1]:
            raise InvalidArgumentError(f"{name} must have shape [{boxes.shape[0]}], not {list(each.shape)}")
    if not 0 <= limits["iou_threshold"] <= 1:
        raise InvalidArgumentError(f"iou_threshold must be from 0 to 1, not {limits['iou_threshold']}")
    if limits["score_threshold"] is not None and math.isnan(limits["score_threshold"]):
        raise InvalidArgumentError("score_threshold must not be NaN")
    if limits["max_boxes"] is not None and limits["max_boxes"] < 0:
        raise InvalidArgumentError(f"max_boxes must not be negative, but is {limits['max_boxes']}")
    return Plan(TensorSpec(INT64, (UNKNOWN,)), limits)


_REAL = ORDERED - {BOOL}
_SIZE = Parameter("size", INTEGER_LIST, None, "The result's height and width, or one number for both.", required=True)
_RESAMPLE = Parameter("resample", word_among("nearest", "bilinear", "bicubic"), "bilinear", "Pillow's filter.")
_RED_DOT = "data:image/webp;base64,UklGRhwAAABXRUJQVlA4TA8AAAAvAAAAAAcQ/Y/+ByKi/wEA"

OPS = (
    Op(
        "decode_image",
        "Image files, or `data:` URLs of them, as upright RGB pixels: UINT8 [n, height, width, 3].",
        (Tensor("x", frozenset({BYTES})),),
        (
            Parameter("size", INTEGER_LIST, None, "The height and width, or one number for both. Absent: the file's."),
            Parameter("fit", word_among("stretch", "crop", "pad"), "stretch", "How another aspect ratio is fitted."),
            Parameter("shortest_edge", INTEGER, None, "The short side before a crop. Absent: enough to cover `size`."),
            _RESAMPLE,
        ),
        _decode_rule,
        cost=costs.unbounded,
        example={"x": [_RED_DOT], "size": [1, 2]},
    ),
    Op(
        "image_size",
        "The height and width of each image file, once it is upright: INT64 [n, 2].",
        (Tensor("x", frozenset({BYTES})),),
        (),
        _image_size_rule,
        cost=costs.unbounded,
        example={"x": [_RED_DOT]},
    ),
    Op(
        "resize",
        "Images of [n, height, width, channels] at another size, as Pillow gives each channel.",
        (Tensor("x", ORDERED),),
        (_SIZE, _RESAMPLE),
        _resize_rule,
        cost=costs.resizing,
        example={"x": [[[[0.0], [4.0]]]], "size": [1, 4]},
    ),
    Op(
        "nms",
        "The indices of the boxes (x1, y1, x2, y2) that no better kept box of their class overlaps, best first.",
        (Tensor("boxes", _REAL), Tensor("scores", _REAL), Tensor("classes", _REAL, optional=True)),
        (
            Parameter("iou_threshold", FLOAT, 0.5, "A box goes if its intersection over union is above this."),
            Parameter("score_threshold", FLOAT, None, "Only boxes that score above this count."),
            Parameter("max_boxes", INTEGER, None, "The most boxes to keep. Absent: all."),
        ),
        _nms_rule,
        cost=costs.sorting,
        example={
            "boxes": [[0.0, 0.0, 4.0, 4.0], [0.0, 1.0, 4.0, 4.0], [5.0, 5.0, 6.0, 6.0]],
            "scores": [0.8, 0.9, 0.3],
        },
    ),
)
