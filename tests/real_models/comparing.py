"""Inputs that an import has not tried itself, and comparisons with transformers' pipelines."""

import io

import numpy as np
from PIL import Image, ImageOps

from tests.support.hub_folders import image_file

TEXTS = [
    "Good morning",
    "",
    "Bread is made of flour.",
    "What a wonderful film 😀🎬, I'd see it again!",
    "  Straße, naïve,\tǄ ﬁ 你好  ",
    "The cat sat, and the dog ran away. " * 400,
]
_FRACTAL = ImageOps.colorize(Image.effect_mandelbrot((611, 407), (-2, -1, 1, 1), 60), "navy", "orange")
_BLOTS = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 6, 3), dtype=np.uint8)).resize((301, 488))
FILES = [image_file(_FRACTAL, "JPEG"), image_file(_BLOTS), image_file(_FRACTAL.convert("L").resize((90, 70)), "WEBP")]
PICTURES = [Image.open(io.BytesIO(file)).convert("RGB") for file in FILES]


def assert_close(got, expected, atol=1e-4):
    print(f"The largest difference is {np.abs(np.subtract(got, expected)).max():.1e}.")
    assert np.shape(got) == np.shape(expected)
    np.testing.assert_allclose(got, expected, rtol=0, atol=atol)


def assert_same_classes(reply, expected):
    """`expected` has a pipeline's list of labels and scores for each row."""
    assert reply["labels"].tolist() == [[each["label"].encode() for each in row[:5]] for row in expected]
    np.testing.assert_allclose(reply["scores"], [[each["score"] for each in row[:5]] for row in expected], rtol=1e-3)
