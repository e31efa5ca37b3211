"""Public models, imported and served, against their own libraries from the same raw input: make test-real-models"""

import base64
import io

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps
from sentence_transformers import SentenceTransformer

from opserve._cli import main
from opserve_client import Client
from tests.support.hub_folders import image_file
from tests.support.server import Server

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
TEXTS = [
    "Hello",
    "",
    "Bakers buy flour for their bread.",
    "What a wonderful film 😀🎬, I'd see it again!",
    "Ça, c'était DÉCEVANT.\r\n東京は雨です。",
    "Bread is made of flour, water and salt. " * 400,
]


def assert_close(got, expected):
    print(f"The largest difference is {np.abs(np.subtract(got, expected)).max():.1e}.")
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)


def export(model, processor, example, folder):
    shapes = {name: dict(enumerate(["n", "length"][: 1 + (each.ndim == 2)])) for name, each in example.items()}
    for part in (model.config, processor):
        part.save_pretrained(folder)
    torch.onnx.export(
        model, (), folder / "model.onnx", kwargs=dict(example), dynamic_shapes=shapes, output_names=["logits"]
    )
    return folder


@pytest.fixture
def serve(tmp_path):
    def start(source, *flags):
        main(
            ["import", str(source), "--models", str(tmp_path / "models"), "--name", "m", *flags], standalone_mode=False
        )
        server = Server("--models", tmp_path / "models")
        if reasons := [row["reason"] for row in server.post("/v2/repository/index").json if row["reason"]]:
            server.kill()
            pytest.fail(f"A real export must be served, and its requests merged: {reasons}")
        return server

    return start


def text_classifier(repository):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository).eval()
    return model, transformers.AutoTokenizer.from_pretrained(repository)


def logits_of(model, inputs):
    with torch.no_grad():
        return model(**inputs).logits


def assert_best_labels(reply, model, logits):
    best = logits.softmax(-1).topk(min(5, logits.shape[-1]))
    assert_close(reply["scores"], best.values.numpy())
    assert reply["labels"].tolist() == [
        [model.config.id2label[at].encode() for at in row] for row in best.indices.tolist()
    ]


def test_minilm(serve):
    expected = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").encode(TEXTS)
    with serve("Xenova/all-MiniLM-L6-v2", "--pooling", "mean", "--max-length", "256") as server:
        reply = server.post("/v1/embeddings", {"model": "m", "input": TEXTS, "encoding_format": "base64"}).json
    assert_close([np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]], expected)


def test_reranker(serve, tmp_path):
    model, tokenizer = text_classifier(RERANKER)
    query = "What is bread made of?"
    inputs = tokenizer([query] * len(TEXTS), TEXTS, padding=True, truncation=True, return_tensors="pt")
    expected = logits_of(model, inputs)[:, 0].sigmoid().numpy()
    example = {name: each[:2, :9].clone() for name, each in inputs.items()}
    with serve(export(model, tokenizer, example, tmp_path / "exported")) as server:
        results = server.post("/v1/rerank", {"model": "m", "query": query, "documents": TEXTS}).json["results"]
    order = [each["index"] for each in results]
    assert order == np.argsort(-expected).tolist()
    assert_close([each["relevance_score"] for each in results], expected[order])
    # Most scores are near 0, where any small number would pass.
    np.testing.assert_allclose([each["relevance_score"] for each in results], expected[order], rtol=1e-4)


def test_sentiment(serve, tmp_path):
    model, tokenizer = text_classifier(SENTIMENT)
    inputs = tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt", return_token_type_ids=False)
    example = {name: each[:2, :9].clone() for name, each in inputs.items()}
    with serve(export(model, tokenizer, example, tmp_path / "exported")) as server, Client(server.url) as client:
        assert_best_labels(client.infer("m", {"text": TEXTS}), model, logits_of(model, inputs))


def test_resnet(serve, tmp_path):
    model = transformers.AutoModelForImageClassification.from_pretrained(RESNET).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(RESNET, backend="pil")
    fractal = ImageOps.colorize(Image.effect_mandelbrot((641, 427), (-2, -1, 1, 1), 60), "navy", "orange")
    blots = Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 6, 3), dtype=np.uint8)).resize((333, 500))
    files = [image_file(fractal, "JPEG"), image_file(blots), image_file(fractal.convert("L").resize((90, 70)), "WEBP")]
    inputs = processor([Image.open(io.BytesIO(file)).convert("RGB") for file in files], return_tensors="pt")
    with serve(export(model, processor, inputs, tmp_path / "exported")) as server, Client(server.url) as client:
        assert_best_labels(client.infer("m", {"image": files}), model, logits_of(model, inputs))
