"""Decodes and resizes images, with Pillow."""

import base64
import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from opserve_kernels._blocking import may_block, may_scan
from opserve_kernels._catalogue.images import MAX_PIXELS, check_pixels
from opserve_kernels._datatypes import FP32, INT32, UINT8, Array
from opserve_kernels._errors import InvalidArgumentError, OpError, TooLargeError
from opserve_kernels._memory import charge_memory

_FORMATS = ("JPEG", "PNG", "WEBP")
_PIXEL_COST = 256  # Decoding and resizing a pixel takes about as long as a pass over this many bytes.
_CALL_COST = 1 << 19
_BYTES_PER_PIXEL = 16  # Pillow holds a pixel in four bytes, and decoding, turning and converting may each copy it.


@contextmanager
def _blaming(at: int) -> Iterator[None]:
    try:
        yield
    except (OpError, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidArgumentError(f"x[{at}] is not a JPEG, PNG or WebP file, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise TooLargeError(f"x[{at}] has more pixels than the limit of {MAX_PIXELS}") from None
    except Exception as error:  # Pillow's parsers raise errors of many types.
        raise InvalidArgumentError(f"x[{at}] is a damaged image: {error}") from None


def _opened(file: bytes) -> Image.Image:
    """Read the header alone."""
    if file.startswith(b"data:"):
        file = base64.b64decode(file.partition(b",")[2])
    return Image.open(io.BytesIO(file), formats=_FORMATS)


def _upright_rgb(image: Image.Image) -> Image.Image:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # `convert` would clip 16-bit grey.
        image = Image.fromarray((np.asarray(image) >> 8).astype(UINT8))
    image.info.pop("transparency", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def _scaled_size(width: int, height: int, box: tuple[int, int], fit: str, edge: int | None) -> tuple[int, int]:
    """Return an image's width and height before it is cropped or padded to `box`."""
    if fit == "stretch":
        return box
    if edge is not None:
        return edge * width // min(width, height), edge * height // min(width, height)
    is_wider = width * box[1] > height * box[0]
    if fit == "crop":
        return (width * box[1] // height, box[1]) if is_wider else (box[0], height * box[0] // width)
    return (box[0], round(height * box[0] / width) or 1) if is_wider else (round(width * box[1] / height) or 1, box[1])


def decode_image(out: Array, x: Array, fit: str, shortest_edge: int | None, resample: str) -> None:
    box, most_bytes, cost = (out.shape[2], out.shape[1]), 0, 0
    may_block()
    may_scan(sum(16 * len(file) + _CALL_COST for file in x.flat))
    for at, file in enumerate(x.flat):
        with _blaming(at):
            width, height = _opened(file).size
        check_pixels(f"x[{at}]", height, width)
        sizes = [_scaled_size(*each, box, fit, shortest_edge) for each in ((width, height), (height, width))]
        wide, high = max(sizes, key=lambda size: size[0] * size[1])  # The file may say that it is to be turned.
        check_pixels(f"x[{at}], scaled for its crop,", high, wide)
        # Pillow scales the width first, which makes an image of the new width and the old height.
        pixels = width * height + wide * high + max(sizes[0][0] * height, sizes[1][0] * width) // 4
        most_bytes, cost = max(most_bytes, _BYTES_PER_PIXEL * pixels + len(file)), cost + _PIXEL_COST * pixels
    may_scan(cost)
    charge_memory(most_bytes)
    for at, file in enumerate(x.flat):
        with _blaming(at):
            image = _upright_rgb(_opened(file))
        image = image.resize(_scaled_size(*image.size, box, fit, shortest_edge), Image.Resampling[resample.upper()])
        spare = (have - want for have, want in zip(image.size, box, strict=True))
        left, top = (round(each / 2) if fit == "pad" else each // 2 for each in spare)
        out[at] = image.crop((left, top, left + box[0], top + box[1]))  # What lies outside the image is black.


def _nearest(old: int, new: int) -> Array:
    positions = Image.fromarray(np.arange(old, dtype=INT32)[None])
    return np.asarray(positions.resize((new, 1), Image.Resampling.NEAREST)).ravel()


@np.errstate(all="ignore")
def resize(out: Array, x: Array, resample: str) -> None:
    (count, height, width, channels), (new_height, new_width) = x.shape, out.shape[1:3]
    pixels = height * width + (height + new_height) * new_width
    may_scan(count * channels * (_PIXEL_COST * pixels + _CALL_COST))
    if resample == "nearest":
        charge_memory(out.nbytes + 16 * (height + width + new_height + new_width))
        out[...] = x[:, _nearest(height, new_height)[:, None], _nearest(width, new_width)]
        return
    charge_memory(_BYTES_PER_PIXEL * pixels)
    for at, channel in np.ndindex(count, channels):
        plane = Image.fromarray(np.ascontiguousarray(x[at, ..., channel], UINT8 if x.dtype == UINT8 else FP32))
        out[at, ..., channel] = np.asarray(plane.resize((new_width, new_height), Image.Resampling[resample.upper()]))
