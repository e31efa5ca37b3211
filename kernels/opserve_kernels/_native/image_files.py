"""Reads image files with Pillow. Size limits are checked from a file's header, before it is decoded."""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from opserve_kernels._caller import check_wanted
from opserve_kernels._catalogue.images import MAX_PIXELS, check_pixels
from opserve_kernels._datatypes import UINT8, Array
from opserve_kernels._errors import InvalidArgumentError, OpError, TooLargeError
from opserve_kernels._memory import charge_memory

MAX_PIXELS_IN_ALL = 1 << 30
MAX_SCANS = 100  # Each scan of a JPEG is a pass over the whole picture, and takes only a few bytes. Ten are usual.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")
_BYTES_PER_PIXEL = 16  # Pillow holds a pixel in four bytes, and decoding, rotating and converting may each copy it.
_BYTES_PER_LINE = 64  # It also keeps a pointer to each row, and a filter's weights for each row and column.
_SCAN_HEADER = re.compile(rb"\xff\xda\x00(?:\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_QUARTER_TURNS = (5, 6, 7, 8)  # These values of EXIF's orientation swap the width and the height.


def working_bytes(pixels: int, *sides: int) -> int:
    return _BYTES_PER_PIXEL * pixels + _BYTES_PER_LINE * sum(sides)


def check_pixels_in_all(pixels: int) -> None:
    if pixels > MAX_PIXELS_IN_ALL:
        raise TooLargeError(f"the images have over {MAX_PIXELS_IN_ALL} pixels in all; send fewer in one request")


@contextmanager
def _translating_errors(at: int) -> Iterator[None]:
    """Turn Pillow's errors into errors that name the file `x[at]`."""
    try:
        yield
    except (OpError, MemoryError):
        raise
    except UnidentifiedImageError:
        formats = "JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF"
        raise InvalidArgumentError(f"x[{at}] is not a {formats} file, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise TooLargeError(f"x[{at}] has more pixels than the limit of {MAX_PIXELS}") from None
    except Exception as error:  # Pillow's parsers raise errors of many types.
        raise InvalidArgumentError(f"x[{at}] is a damaged image: {error}") from None


def _contents(file: bytes) -> bytes:
    return base64.b64decode(file.partition(b",")[2]) if file.startswith(b"data:") else file


def _opened(contents: bytes) -> Image.Image:
    """Read the header alone."""
    return Image.open(io.BytesIO(contents), formats=_FORMATS)


def _tiff_tile_pixels(image: Any, what: str) -> int:
    """Check a TIFF file's tags. A tile is decoded whole, and may be larger than the picture."""
    tags = image.tag_v2
    names = ExifTags.Base
    if image.mode in ("I", "F") or (image.mode.startswith("I;") and tags[names.BitsPerSample] != (16,)):
        raise InvalidArgumentError(f"{what} has values of neither 8 nor 16 unsigned bits, so their range is unknown")
    height = tags.get(names.TileLength, 0)
    width = tags.get(names.TileWidth, 0)
    check_pixels(f"a tile of {what}", height, width)
    return int(height * width)


def _has_too_many_scans(jpeg: bytes) -> bool:
    scans_over_limit = islice(_SCAN_HEADER.finditer(jpeg), MAX_SCANS, None)
    return next(scans_over_limit, None) is not None


class ImageFile:
    """One file of a tensor, with its header checked."""

    def __init__(self, at: int, file: bytes) -> None:
        self.name = f"x[{at}]"
        self._at = at
        self._file = file
        with _translating_errors(at):
            contents = _contents(file)
            image = _opened(contents)
            self.width, self.height = image.size
            check_pixels(self.name, self.height, self.width)
            tile_pixels = _tiff_tile_pixels(image, self.name) if image.format == "TIFF" else 0
        self._is_jpeg = image.format in ("JPEG", "MPO")
        if self._is_jpeg and _has_too_many_scans(contents):
            raise TooLargeError(f"{self.name} has more scans than the limit of {MAX_SCANS}")
        self.pixels = self.width * self.height + tile_pixels
        self.working_bytes = working_bytes(self.pixels, self.width, self.height) + len(file)

    def upright_rgb(self) -> Image.Image:
        """Decode the picture, or the first one if the file has several."""
        check_wanted()
        with _translating_errors(self._at):
            image = _opened(_contents(self._file))
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # `convert` would clip 16-bit grey.
                image = Image.fromarray((np.asarray(image) >> 8).astype(UINT8))
            image.info.pop("transparency", None)
            return image if image.mode == "RGB" else image.convert("RGB")

    def upright_size(self) -> tuple[int, int]:
        """Return the height and the width. Only a JPEG is sure to have its orientation in its header."""
        if not self._is_jpeg:
            return self.upright_rgb().size[::-1]
        with _translating_errors(self._at):
            orientation = _opened(_contents(self._file)).getexif().get(ExifTags.Base.Orientation)
        return (self.width, self.height) if orientation in _QUARTER_TURNS else (self.height, self.width)


def read_headers(x: Array) -> list[ImageFile]:
    files = []
    pixels = 0
    for at, file in enumerate(x.flat):
        check_wanted()
        files.append(ImageFile(at, file))
        pixels += files[-1].pixels
        check_pixels_in_all(pixels)
    return files


def image_size(out: Array, x: Array) -> None:
    files = read_headers(x)
    charge_memory(max(file.working_bytes for file in files))
    out[...] = [file.upright_size() for file in files]
