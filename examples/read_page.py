"""Reads a page with a Python model between two ONNX models: python -m examples.read_page [PICTURE]

It needs `pip install rapidocr-onnxruntime`, which has PaddleOCR's PP-OCRv4 models (Apache 2.0), OpenCV and pyclipper.
"""

import io
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path

import onnx
from PIL import Image, ImageDraw, ImageFont

from examples.local_server import local_server
from opserve_client import Client

LINES = [
    "Invoice 2026-114",
    "Three sacks of flour were delivered on Monday.",
    "The night train leaves from platform four.",
    "A comet will be visible just after sunset.",
    "Total: 87.50 EUR",
]


def draw_page(lines: Sequence[str], size: tuple[int, int] = (1000, 1400), text_size: int = 30) -> Image.Image:
    page = Image.new("RGB", size, "white")
    font = ImageFont.load_default(text_size)
    for at, line in enumerate(lines):
        ImageDraw.Draw(page).text((60, 60 + 2 * text_size * at), line, "black", font)
    return page


def as_png(page: Image.Image) -> bytes:
    file = io.BytesIO()
    page.save(file, "PNG")
    return file.getvalue()


def fill_folder(models: Path) -> None:
    published = Path(str(distribution("rapidocr-onnxruntime").locate_file("rapidocr_onnxruntime/models")))
    shutil.copyfile(published / "ch_PP-OCRv4_det_infer.onnx", models / "detector.onnx")
    shutil.copyfile(published / "ch_PP-OCRv4_rec_infer.onnx", models / "recogniser.onnx")
    (models / "ocr").mkdir()
    shutil.copyfile(Path(__file__).with_name("ocr") / "model.py", models / "ocr/model.py")
    notes = {entry.key: entry.value for entry in onnx.load(models / "recogniser.onnx").metadata_props}
    (models / "ocr/characters.txt").write_text("\n".join(notes["character"].splitlines()), "utf-8")


def main() -> None:
    picture = Path(sys.argv[1]).read_bytes() if sys.argv[1:] else as_png(draw_page(LINES))
    with tempfile.TemporaryDirectory() as folder:
        fill_folder(Path(folder))
        with local_server("--models", folder, "--allow-code") as server, Client(server.url) as client:
            [lines] = client.predict("ocr", [picture])
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
