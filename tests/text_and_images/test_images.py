"""`decode_image` on files as cameras and editors write them, and the ways to send one."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps

from opserve_client import OpserveError
from opserve_kernels import TooLargeError, call
from tests.support.hub_folders import image_file
from tests.support.server import InProcess, json_tensor

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
GREY = PIXELS[..., :1].repeat(3, 2)
PNG = image_file(PIXELS)


def decoded(file, size=(6, 10), **options):
    return call("decode_image", x=[file], size=size, **options)[0]


def blank_png(width, height):
    """Return a file of any size in few bytes. Its pixels are missing."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_every_mode_becomes_rgb():
    palette = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(6, 10))
    palette.putpalette(PIXELS.tobytes())
    for file, expected in [
        (image_file(np.dstack([PIXELS, GREY[..., 0]])), PIXELS),
        (image_file(GREY[..., 0]), GREY),
        (image_file(PIXELS[..., :2]), GREY),
        (image_file(GREY[..., 0] > 99), (GREY > 99) * 255),
        (image_file(GREY[..., 0].astype(np.uint16) * 256 + 255), GREY),
        (image_file(palette, transparency=bytes(range(60))), PIXELS),
        (image_file(PIXELS, "WEBP", lossless=True), PIXELS),
        (f"data:image/png;base64,{base64.b64encode(PNG).decode()}", PIXELS),
    ]:
        np.testing.assert_array_equal(decoded(file), expected)
    cyan = image_file(Image.new("CMYK", (10, 6), (255, 0, 0, 0)), "JPEG", progressive=True)
    np.testing.assert_allclose(decoded(cyan), np.full((6, 10, 3), [0, 255, 255]), atol=2)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, -1)])
def test_a_photo_is_turned_upright(orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(decoded(image_file(np.rot90(PIXELS, turns), exif=exif)), PIXELS)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_a_picture_has_its_own_upright_size(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = image_file(np.rot90(PIXELS), kind, exif=exif)
    assert call("decode_image", x=[turned, PNG]).shape == (2, 6, 10, 3)
    assert call("image_size", x=[turned, image_file(PIXELS[:2], kind)]).tolist() == [[6, 10], [2, 10]]


def test_what_has_no_one_answer_is_refused():
    with pytest.raises(ValueError, match=r"x\[1\] is 2 x 10, but x\[0\] is 6 x 10"):
        call("decode_image", x=[PNG, image_file(PIXELS[:2])])
    with pytest.raises(ValueError, match="need a size"):
        call("decode_image", x=[PNG], fit="pad")
    for dtype in (np.float32, np.int32):
        with pytest.raises(ValueError, match="range is unknown"):
            decoded(image_file(GREY[..., 0].astype(dtype), "TIFF"))
    np.testing.assert_array_equal(decoded(image_file(GREY[..., 0].astype(np.uint16) * 257, "TIFF")), GREY)


def test_boxes_can_be_scaled_to_the_callers_pixels(client):
    file = client.lazy([PNG])
    corner, pixels = client.fetch(file.image_size() * [0.5, 0.5], file.decode_image().max(dims=[1, 2]))
    assert (corner.tolist(), pixels.tolist()) == ([[3, 5]], [PIXELS.max((0, 1)).tolist()])


def test_fits():
    np.testing.assert_array_equal(decoded(PNG, 6, fit="crop"), PIXELS[:, 2:8])
    np.testing.assert_array_equal(decoded(PNG, [3, 4], fit="crop", shortest_edge=6), PIXELS[1:4, 3:7])
    np.testing.assert_array_equal(decoded(PNG, 10, fit="pad"), np.pad(PIXELS, [(2, 2), (0, 0), (0, 0)]))
    for size in [(7, 7), (4, 21), (23, 9)]:
        expected = ImageOps.pad(Image.fromarray(PIXELS), size[::-1], Image.BILINEAR)
        np.testing.assert_array_equal(decoded(PNG, size, fit="pad"), expected)
    assert decoded(image_file(np.full((1, 900), 7, np.uint8)), 3, fit="pad")[:, 0, 0].tolist() == [0, 7, 0]
    with pytest.raises(TooLargeError, match="scaled for its crop"):
        decoded(blank_png(60_000, 1), 224, fit="crop")


@pytest.mark.parametrize(
    ("file", "code", "words"),
    [
        (PNG[:-60], "invalid_argument", "is a damaged image"),
        (image_file(PIXELS, "JPEG")[:-40], "invalid_argument", "is a damaged image"),
        (image_file(PIXELS, "PPM"), "invalid_argument", "is not a JPEG, PNG, WebP"),
        (b"", "invalid_argument", "is not a JPEG, PNG, WebP"),
        (blank_png(9000, 8000), "too_large", "has 8000 x 9000 pixels"),
        (blank_png(10**6, 10**6), "too_large", "has more pixels"),
    ],
    ids=["png", "jpeg", "ppm", "empty", "huge", "vast"],
)
def test_a_bad_image_is_named_and_fails_no_other_caller(client, file, code, words):
    def labels(files):
        try:
            return client.infer("colours", {"image": files})["labels"][0, 0]
        except OpserveError as error:
            return error.code, f"x[1] {words}" in str(error)

    red = image_file(Image.new("RGB", (9, 9), "red"), "JPEG")
    with ThreadPoolExecutor(8) as threads:
        assert [*threads.map(labels, [[red], [red, file]] * 4)] == [b"red", (code, True)] * 4


def test_files_in_a_form_make_a_batch(imported):
    files = [image_file(Image.new("RGB", (9, 9), colour), kind) for colour, kind in (("blue", "PNG"), ("red", "JPEG"))]
    part = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="photo"\r\n\r\n%s\r\n'
    reply = imported.post("/v2/models/colours/infer", b"".join(part % file for file in files) + b"--edge--\r\n")
    assert reply.json["outputs"][0]["data"][::3] == ["blue", "red"]


def test_an_op_takes_a_file_as_the_body_or_as_a_data_url(server):
    np.testing.assert_array_equal(server.post("/v2/ops/decode_image?size=6,10", PNG).out[0], PIXELS)
    url = json_tensor("x", [f"data:image/png;base64,{base64.b64encode(PNG).decode()}"], "BYTES")
    np.testing.assert_array_equal(server.post("/v2/ops/decode_image?size=6,10", {"inputs": [url]}).out[0], PIXELS)
    for kind in ("BMP", "TIFF", "GIF"):
        np.testing.assert_array_equal(server.post("/v2/ops/decode_image", image_file(PIXELS, kind)).out[0], PIXELS)
    grey = server.post("/v2/ops/decode_image", image_file(Image.new("RGB", (10, 6), "grey"), "AVIF")).out
    np.testing.assert_allclose(grey, np.full((1, 6, 10, 3), 128), atol=2)


@pytest.mark.thorough
def test_decoding_counts_against_the_budget():
    with InProcess(max_memory_bytes=1 << 26) as server:
        reply = server.post("/v2/ops/decode_image?size=4", blank_png(4000, 4000))
        assert reply.is_error(413, "too_large", "--max-memory-bytes")
