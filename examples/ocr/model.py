"""A picture of a page in, and its lines of text out, on PaddleOCR's detector and recogniser."""

import math
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pyclipper
from numpy.typing import NDArray

import opserve
from opserve_client import Client

Array = NDArray[Any]
# The recogniser's class 0 is a blank, which separates repeated characters.
CHARACTERS = ["", *Path(__file__).with_name("characters.txt").read_text("utf-8").split("\n"), " "]
SHORT_SIDE = 736
LONG_SIDE = 2000
LINE_HEIGHT = 48
MIN_LINE_WIDTH = 320
MARGIN = 1.6  # The detector marks only a line's core, so each box grows by this many times its area over its perimeter.
SAME_ROW_PIXELS = 10
BATCH = 6


def planes(picture: Array) -> Array:
    scaled: Array = picture.transpose(2, 0, 1).astype(np.float32, order="C") / 127.5 - 1
    return scaled


def for_detector(page: Array) -> Array:
    scale = min(max(SHORT_SIDE / min(page.shape[:2]), 1), LONG_SIDE / max(page.shape[:2]))
    height, width = (max(round(side * scale / 32), 1) * 32 for side in page.shape[:2])
    return planes(cv2.resize(page, (width, height)))[None]


def clockwise(corners: Array) -> Array:
    """Order a box's corners from the top left."""
    by_x = corners[corners[:, 0].argsort()]
    top_left, bottom_left = sorted(by_x[:2], key=lambda corner: corner[1])
    top_right, bottom_right = sorted(by_x[2:], key=lambda corner: corner[1])
    return np.array([top_left, top_right, bottom_right, bottom_left], np.float32)


def grown(corners: Array, distance: float) -> Array:
    offset = pyclipper.PyclipperOffset()
    offset.AddPath(corners, pyclipper.JT_ROUND, pyclipper.ET_CLOSEDPOLYGON)
    [outline] = offset.Execute(distance)
    larger: Array = cv2.boxPoints(cv2.minAreaRect(np.array(outline, np.int32)))
    return larger


def find_boxes(chances: Array, page: Array) -> list[Array]:
    """Return the boxes of a map that gives each pixel's chance of being text."""
    mask = cv2.dilate((chances > 0.3).astype(np.uint8), np.ones((2, 2), np.uint8))
    outlines, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    page_size = np.array(page.shape[1::-1])
    boxes = []
    for outline in outlines:
        centre, (width, height), angle = cv2.minAreaRect(outline)
        left, top, across, down = cv2.boundingRect(outline)
        region = np.s_[top : top + down, left : left + across]
        if min(width, height) < 3 or chances[region][mask[region] > 0].mean() < 0.5:
            continue
        corners = grown(
            cv2.boxPoints((centre, (width, height), angle)), MARGIN * width * height / (2 * (width + height))
        )
        on_page = np.round(corners / chances.shape[::-1] * page_size)
        boxes.append(clockwise(on_page.clip(0, page_size - 1)))
    return boxes


def in_reading_order(boxes: list[Array]) -> list[Array]:
    rows: list[list[Array]] = []
    for box in sorted(boxes, key=lambda box: box[0, 1]):
        if not rows or box[0, 1] - rows[-1][0][0, 1] >= SAME_ROW_PIXELS:
            rows.append([])
        rows[-1].append(box)
    return [box for row in rows for box in sorted(row, key=lambda box: box[0, 0])]


def cut_out(page: Array, box: Array) -> Array:
    width = max(int(np.linalg.norm(box[1] - box[0])), 1)
    height = max(int(np.linalg.norm(box[3] - box[0])), 1)
    upright = np.array([[0, 0], [width, 0], [width, height], [0, height]], np.float32)
    warp = cv2.getPerspectiveTransform(box, upright)
    line: Array = cv2.warpPerspective(
        page, warp, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return line


def scaled_width(line: Array) -> float:
    return float(LINE_HEIGHT * line.shape[1] / line.shape[0])


def for_recogniser(lines: list[Array]) -> Array:
    """Make a batch. Its padding can change a space in the text, so this pads just as PaddleOCR does."""
    batch_width = int(max(MIN_LINE_WIDTH, *map(scaled_width, lines)))
    batch = np.zeros((len(lines), 3, LINE_HEIGHT, batch_width), np.float32)
    for row, line in zip(batch, lines, strict=True):
        width = min(math.ceil(scaled_width(line)), batch_width)
        row[..., :width] = planes(cv2.resize(line, (width, LINE_HEIGHT)))
    return batch


def text_of(chances: Array) -> str:
    """Return a line's text, or nothing if the recogniser is unsure of it."""
    best = chances.argmax(axis=1)
    is_kept = (best != 0) & (np.diff(best, prepend=0) != 0)
    if not is_kept.any() or chances[is_kept].max(axis=1).mean() < 0.5:
        return ""
    return "".join(CHARACTERS[at] for at in best[is_kept])


def read(client: Client, lines: list[Array]) -> list[str]:
    """Read lines of like widths together."""
    texts = [""] * len(lines)
    by_width = sorted(range(len(lines)), key=lambda at: scaled_width(lines[at]))
    for start in range(0, len(lines), BATCH):
        group = by_width[start : start + BATCH]
        batch = for_recogniser([lines[at] for at in group])
        [chances] = client.infer("recogniser", {"x": batch}).values()
        for at, own in zip(group, chances, strict=True):
            texts[at] = text_of(own)
    return texts


@opserve.model(inputs={"image": ("BYTES", [1])}, outputs={"lines": ("BYTES", [-1])})
def ocr(image: Array, *, client: Client) -> dict[str, list[str]]:
    rgb = client.decode_image(image)[0]  # The server's own decoder has its limits on a picture's size.
    page = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    [chances] = client.infer("detector", {"x": for_detector(page)}).values()
    boxes = in_reading_order(find_boxes(chances[0, 0], page))
    lines = read(client, [cut_out(page, box) for box in boxes])
    return {"lines": [line for line in lines if line]}
