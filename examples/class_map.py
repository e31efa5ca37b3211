"""Follows a small image model with `argmax` over its channels, so that only the class map comes back."""

import tempfile
from pathlib import Path

import numpy as np
import onnx.parser

from examples.local_server import local_server
from opserve_client import Client, save_pipeline

CLASSES = 21
SIDE = 256
rng = np.random.default_rng(0)
# Each class gets one of the 27 colours whose channels are 0, 0.5 or 1.
COLOURS = np.indices((3, 3, 3)).reshape(3, -1).T.astype(np.float32) / 2
PALETTE = rng.permutation(COLOURS)[:CLASSES]


def save_model(path: Path) -> None:
    """Save a stand-in for a segmenter: one convolution that scores how near each 3x3 patch is to each colour."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        segmenter (float[n, 3, h, w] image) => (float[n, {CLASSES}, h, w] logits) {{
            logits = Conv<pads = [1, 1, 1, 1]>(image, weights, bias)
        }}""")
    weights = np.tile(PALETTE[:, :, None, None] / 9, (3, 3))
    bias = -(PALETTE**2).sum(axis=1) / 2
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(bias, "bias"))
    onnx.save(model, path)


def main() -> None:
    quadrants = rng.integers(CLASSES, size=(2, 2))
    truth = quadrants.repeat(SIDE // 2, axis=0).repeat(SIDE // 2, axis=1)
    noisy = PALETTE[truth] + rng.normal(0, 0.2, (SIDE, SIDE, 3))
    image = noisy.astype(np.float32).transpose(2, 0, 1)[None]  # The model takes a batch, with channels first.
    with tempfile.TemporaryDirectory() as folder:
        save_model(Path(folder, "segmenter.onnx"))
        with local_server("--models", folder) as server, Client(server.url) as client:
            pixels = client.placeholder("image", "FP32", [-1, 3, -1, -1])
            outputs = client.lazy_infer("segmenter", {"image": pixels})
            classes = outputs["logits"].argmax(axis=1).cast(datatype="UINT8")
            save_pipeline(Path(folder, "class_map.pipeline.json"), {"classes": classes})
            client.load_model("class_map")

            found = client.infer("class_map", {"image": image})["classes"]
            logits = client.infer("segmenter", {"image": image})["logits"]
    if not np.array_equal(found, logits.argmax(axis=1)):
        raise SystemExit("the pipeline and NumPy disagree")
    print(f"The class map is right on {np.mean(found == truth):.1%} of the pixels of a noisy image.")
    print(f"It has {found.nbytes:,} bytes; the model's own output has {logits.nbytes:,}.")


if __name__ == "__main__":
    main()
