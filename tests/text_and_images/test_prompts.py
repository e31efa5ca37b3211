"""Prompts and truncation, on /v1, on /v2, within a pipeline and through the SDK."""

import asyncio
import json

import numpy as np
import pytest

from opserve_client import AsyncClient, InvalidArgumentError
from tests.support import hub_folders
from tests.support.hub_folders import HEAD, hidden_states, write
from tests.support.server import InProcess, json_tensor

TEXTS = ["cat sat", "ran"]
LONG = "cat " * 63


@pytest.fixture(scope="module")
def prompted(tmp_path_factory, import_model):
    folder = tmp_path_factory.mktemp("prompted")
    source = hub_folders.encoder(folder / "net")
    config = {"prompts": {"query": "the ", "document": "", "sort": "away away "}, "default_prompt_name": "sort"}
    write(source, "config_sentence_transformers.json", config)
    done = import_model(source, folder / "models", "--prompt", "passage=dog = ")
    assert done.exit_code == 0, done.output
    with InProcess(models=folder / "models") as server:
        yield server


def embeddings(prompt, texts=TEXTS):
    means = np.array([hidden_states(prompt + text).mean(0) for text in texts])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({}, "away away "),
        ({"prompt_name": "query"}, "the "),
        ({"prompt_name": "document"}, ""),
        ({"input_type": "query"}, "the "),
        ({"input_type": "search_query", "prompt_name": "query"}, "the "),
        *(({"input_type": each}, "dog = ") for each in ("passage", "document", "search_document")),
    ],
)
def test_every_way_in_chooses_the_same_prompt(prompted, options, prompt):
    client = prompted.client
    by_v1 = prompted.post("/v1/embeddings", {"model": "net", "input": TEXTS, **options}).json["data"]
    query = "&".join(f"{name}={value}" for name, value in options.items())
    body = {"inputs": [json_tensor("text", TEXTS, "BYTES")], "outputs": [{"name": "embedding"}]}
    for got in (
        [each["embedding"] for each in by_v1],
        prompted.post(f"/v2/models/net/infer?{query}", body).outputs["embedding"],
        client.infer("net", {"text": TEXTS, **options})["embedding"],
        client.lazy_infer("net", {"text": TEXTS, **options})["embedding"].numpy(),
        client.embed("net", TEXTS, **options),
    ):
        np.testing.assert_allclose(got, embeddings(prompt), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"prompt_name": "qeury"}, "did you mean 'query'"),
        ({"input_type": "clustering"}, "input_type must be one of"),
        ({"input_type": "query", "prompt_name": "sort"}, "different prompts"),
        ({"prompt_name": 3}, "must be a string"),
    ],
)
def test_a_prompt_that_cannot_be_chosen_is_refused(prompted, options, words):
    reply = prompted.post("/v1/embeddings", {"model": "net", "input": TEXTS, **options})
    assert (reply.status, words in reply.json["error"]["message"]) == (400, True)
    with pytest.raises(InvalidArgumentError, match=words):
        prompted.client.embed("net", TEXTS, **options)


def test_a_model_without_prompts_ignores_only_the_input_type(client):
    np.testing.assert_allclose(client.embed("mean", TEXTS, input_type="search_query"), embeddings(""), atol=1e-6)
    with pytest.raises(InvalidArgumentError, match="it has none"):
        client.embed("mean", TEXTS, prompt_name="query")


def test_prompts_that_cannot_be_read_stop_the_tokenizer(tmp_path):
    hub_folders.word_tokenizer().save(str(tmp_path / "a.tokenizer.json"))
    (tmp_path / "a.tokenizer.opserve.json").write_text(json.dumps({"prompt": {"query": "the "}}))
    with InProcess(models=tmp_path) as server:
        assert server.get("/v2/models/a.tokenizer").is_error(404, "not_found", "did you mean 'prompts'")


def test_cut_texts_are_counted_or_refused(imported, client):
    texts = ["cat", LONG, "cat " * 62, LONG * 9]  # The model takes 64 tokens, of which two are special.
    body = {"model": "mean", "input": texts}
    assert imported.post("/v1/embeddings", body).json["usage"] == {
        "prompt_tokens": 195,
        "total_tokens": 195,
        "truncated": 2,
    }
    assert client.infer("mean", {"text": texts})["truncated"].tolist() == [False, True, False, True]
    for option in ({"truncate": False}, {"truncate": "NONE"}, {"truncation": False}):
        reply = imported.post("/v1/embeddings", body | option)
        assert (reply.status, "input[1] has more tokens" in reply.json["error"]["message"]) == (400, True)
        assert imported.post("/v1/embeddings", body | option | {"input": texts[::2]}).json["usage"]["truncated"] == 0
    with pytest.raises(InvalidArgumentError, match="row 1 has 65 tokens, but the model takes 64"):
        client.embed("mean", texts, truncate=False)
    with pytest.raises(InvalidArgumentError, match="truncate is false"):
        client.lazy_infer("mean", {"text": texts, "truncate": False})["embedding"].numpy()


def test_a_prompt_counts_toward_the_length(prompted):
    assert prompted.client.infer("net", {"text": ["cat " * 60, "cat " * 61]})["truncated"].tolist() == [False, True]


def test_a_pair_is_cut_as_a_whole(imported):
    body = {"model": "ranker", "query": "cat " * 500, "documents": ["dog " * 9, "dog " * 10]}
    assert imported.post("/v1/rerank", body).json["usage"]["truncated"] == 1
    assert "documents[1]" in imported.post("/v1/rerank", body | {"truncate": False}).json["error"]["message"]


def test_the_sdk_embeds_and_reranks(imported, client):
    np.testing.assert_allclose(client.embed("mean", "cat sat"), embeddings("")[0], atol=1e-6)
    np.testing.assert_allclose(client.embed("mean", iter(TEXTS)), embeddings(""), atol=1e-6)
    assert client.embed("mean", []).shape == (0, 8)
    assert client.embed("mean", ["@x", "$y"] * 3000).shape == (6000, 8)
    with pytest.raises(InvalidArgumentError, match=r"texts\[1\] must be a string, not nan"):
        client.embed("mean", ["a", np.nan])

    documents = ["dog ran", "", "cat sat away", "the the the"]
    scores = 1 / (1 + np.exp([-hidden_states("cat", each).sum(0) @ HEAD[:, 0] / 9 for each in documents]))
    expected = [(at, pytest.approx(scores[at], rel=1e-5), documents[at]) for at in np.argsort(-scores)]
    assert client.rerank("ranker", "cat", documents) == expected
    assert client.rerank("ranker", "cat", []) == []

    async def ask():
        async with AsyncClient(imported.url) as other:
            return await other.embed("mean", TEXTS), await other.rerank("ranker", "cat", documents, top_n=2)

    vectors, best = asyncio.run(ask())
    np.testing.assert_allclose(vectors, embeddings(""), atol=1e-6)
    assert best == expected[:2]
