"""Decodes and resizes images, with Pillow."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from opserve_kernels._caller import check_wanted
from opserve_kernels._catalogue.images import check_pixels
from opserve_kernels._datatypes import FP32, INT32, UINT8, Array
from opserve_kernels._errors import InvalidArgumentError
from opserve_kernels._memory import charge_memory, empty
from opserve_kernels._native.image_files import (
    ImageFile,
    check_pixels_in_all,
    read_headers,
    working_bytes,
)


def _scaled_size(width: int, height: int, box: tuple[int, int], fit: str, edge: int | None) -> tuple[int, int]:
    """Return an image's width and height before it is cropped or padded to `box`."""
    if fit == "stretch":
        return box
    if edge is not None:
        return edge * width // min(width, height), edge * height // min(width, height)
    box_width, box_height = box
    is_wider = width * box_height > height * box_width
    if fit == "crop":
        if is_wider:
            return width * box_height // height, box_height
        return box_width, height * box_width // width
    if is_wider:
        return box_width, max(round(height * box_width / width), 1)
    return max(round(width * box_height / height), 1), box_height


def _at_their_own_size(files: Sequence[ImageFile]) -> Array:
    charge_memory(max((file.working_bytes for file in files), default=0))
    out = empty((0, 0, 0, 3), UINT8)
    for at, file in enumerate(files):
        image = file.upright_rgb()
        if at == 0:
            out = empty((len(files), image.height, image.width, 3), UINT8)
        if (image.height, image.width) != out.shape[1:3]:
            raise InvalidArgumentError(
                f"{file.name} is {image.height} x {image.width}, but x[0] is {out.shape[1]} x {out.shape[2]};"
                " give a size, or send them apart"
            )
        out[at] = image
    return out


def _plan_scaling(files: Sequence[ImageFile], box: tuple[int, int], fit: str, shortest_edge: int | None) -> None:
    """Check the pixel limits and charge the memory for scaling the files, before any is decoded."""
    most_bytes = all_pixels = 0
    for file in files:
        width = file.width
        height = file.height
        # The file's orientation may swap its sides, so allow for both cases.
        upright = _scaled_size(width, height, box, fit, shortest_edge)
        rotated = _scaled_size(height, width, box, fit, shortest_edge)
        wide, high = max(upright, rotated, key=lambda size: size[0] * size[1])
        check_pixels(f"{file.name}, scaled for its crop,", high, wide)
        # Pillow scales the width first, which makes an image of the new width and the old height.
        scaled_pixels = wide * high + max(upright[0] * height, rotated[0] * width) // 4
        most_bytes = max(most_bytes, file.working_bytes + working_bytes(scaled_pixels, wide, high))
        all_pixels += max(file.pixels, scaled_pixels)
    check_pixels_in_all(all_pixels)
    charge_memory(most_bytes)


def _crop_offset(excess: int, fit: str) -> int:
    """Return where a centred box starts on an axis that is `excess` pixels longer than the box."""
    return round(excess / 2) if fit == "pad" else excess // 2


def decode_image(
    out: Array | None = None, *, x: Array, fit: str, shortest_edge: int | None, resample: str
) -> list[Array]:
    """Decode the files into `out`. If `out` is None, the images keep their own size, which must be the same for all."""
    files = read_headers(x)
    if out is None:
        return [_at_their_own_size(files)]
    box = out.shape[2], out.shape[1]
    _plan_scaling(files, box, fit, shortest_edge)
    for at, file in enumerate(files):
        image = file.upright_rgb()
        size = _scaled_size(image.width, image.height, box, fit, shortest_edge)
        image = image.resize(size, Image.Resampling[resample.upper()])
        left = _crop_offset(image.width - box[0], fit)
        top = _crop_offset(image.height - box[1], fit)
        out[at] = image.crop((left, top, left + box[0], top + box[1]))  # What lies outside the image is black.
    return [out]


def _nearest(old: int, new: int) -> Array:
    """Return the positions that Pillow's nearest-neighbour filter picks when it resizes an axis."""
    positions = Image.fromarray(np.arange(old, dtype=INT32)[None])
    return np.asarray(positions.resize((new, 1), Image.Resampling.NEAREST)).ravel()


@np.errstate(all="ignore")
def resize(out: Array, x: Array, resample: str) -> None:
    count, height, width, channels = x.shape
    new_height, new_width = out.shape[1:3]
    if resample == "nearest":
        charge_memory(out.nbytes + 16 * (height + width + new_height + new_width))
        out[...] = x[:, _nearest(height, new_height)[:, None], _nearest(width, new_width)]
        return
    pixels = height * width + (height + new_height) * new_width
    charge_memory(working_bytes(pixels, height, width, new_height, new_width))
    for at, channel in np.ndindex(count, channels):
        check_wanted()
        plane = Image.fromarray(np.ascontiguousarray(x[at, ..., channel], UINT8 if x.dtype == UINT8 else FP32))
        out[at, ..., channel] = np.asarray(plane.resize((new_width, new_height), Image.Resampling[resample.upper()]))
