"""Public models, imported and served, against their own libraries from the same raw input: make test-real-models"""

import base64

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from examples import minilm
from tests.real_models.comparing import FILES, PICTURES, TEXTS, assert_close, assert_same_classes

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
large = pytest.mark.large


def by_v1(server, texts):
    reply = server.post("/v1/embeddings", {"model": "m", "input": texts, "encoding_format": "base64"}).json
    return [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]]


def test_the_readmes_example(serve):
    _, _, source, _, _, _, _, *flags = minilm.IMPORT.split()
    with serve(source, *flags) as server:
        assert_close(by_v1(server, TEXTS), SentenceTransformer(MINILM, device="cpu").encode(TEXTS))


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-MiniLM-L12-v2",
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=large),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=large
        ),  # It has no Normalize.
        pytest.param(
            "sentence-transformers/distiluse-base-multilingual-cased-v2", marks=large
        ),  # It has a Dense layer.
    ],
)
def test_an_embedder(serve, repository):
    with serve(repository) as server:
        assert_close(by_v1(server, TEXTS), SentenceTransformer(repository, device="cpu").encode(TEXTS))


@large
def test_added_prompts(serve):
    library = SentenceTransformer("intfloat/e5-small-v2", device="cpu")
    with serve("intfloat/e5-small-v2", "--prompt", "query=query: ", "--prompt", "passage=passage: ") as server:
        assert_close(server.client.embed("m", TEXTS, input_type="query"), library.encode(TEXTS, prompt="query: "))
        assert_close(server.client.embed("m", TEXTS, input_type="document"), library.encode(TEXTS, prompt="passage: "))


@large
def test_half_precision(serve):
    with serve(MINILM, "--precision", "fp16") as server:
        assert_close(by_v1(server, TEXTS), SentenceTransformer(MINILM, device="cpu").encode(TEXTS), atol=2e-3)


def test_a_reranker(serve):
    repository = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "What is bread made of?"
    logits = CrossEncoder(repository, device="cpu").predict([(query, text) for text in TEXTS])
    with serve(repository) as server:
        assert_close(server.client.infer("m", {"text": [query], "text_pair": TEXTS})["logit"], logits)
        results = server.post("/v1/rerank", {"model": "m", "query": query, "documents": TEXTS}).json["results"]
    order = [each["index"] for each in results]
    assert order == np.argsort(-logits).tolist()
    np.testing.assert_allclose(
        [each["relevance_score"] for each in results], 1 / (1 + np.exp(-logits[order])), rtol=1e-4
    )


@large
def test_a_text_classifier(serve):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    expected = transformers.pipeline("text-classification", repository)(TEXTS, top_k=None, truncation=True)
    with serve(repository) as server:
        assert_same_classes(server.client.infer("m", {"text": TEXTS}), expected)


@large
@pytest.mark.parametrize("repository", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_an_image_classifier(serve, repository):
    processor = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")
    expected = transformers.pipeline("image-classification", repository, image_processor=processor)(PICTURES)
    with serve(repository) as server:
        assert_same_classes(server.client.infer("m", {"image": FILES}), expected)


@large
def test_an_image_embedder(serve):
    repository = "facebook/dinov2-small"
    pixels = transformers.AutoImageProcessor.from_pretrained(repository, backend="pil")(PICTURES, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(repository)(**pixels).pooler_output.numpy()
    with serve(repository) as server:
        assert_close(server.client.infer("m", {"image": FILES})["embedding"], expected, atol=1e-3)
