"""The /v1 routes, through OpenAI's own client and plain HTTP."""

import sys

import numpy as np
import openai
import pytest

from tests.support import models
from tests.support.hub_folders import HEAD, hidden_states, text_classifier, write
from tests.support.server import InProcess, Server, step


@pytest.fixture
def ai(imported):
    with openai.OpenAI(base_url=f"{imported.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def embedding(text, dimensions=None):
    mean = hidden_states(text).mean(0)[:dimensions]
    return mean / np.linalg.norm(mean)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "someone"}, {"dimensions": 3}])
def test_embeddings_come_in_the_order_of_a_long_list(ai, options):
    texts = ["", "🐈", *(" ".join(["cat"] * (at * 7 % 20) + ["dog"] * (at % 3)) for at in range(70))]
    reply = ai.embeddings.create(model="mean", input=texts, **options)
    expected = [embedding(text, options.get("dimensions")) for text in texts]
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-6)
    assert [each.index for each in reply.data] == [*range(72)]
    assert (reply.model, reply.usage.total_tokens) == ("mean", sum(len(text.split()) + 2 for text in texts))


def test_text_far_past_the_models_length_is_cut(ai):
    reply = ai.embeddings.create(model="mean", input="cat " * 62 + "dog " * 50_000)
    np.testing.assert_allclose(reply.data[0].embedding, embedding("cat " * 62), atol=1e-6)
    assert reply.usage.prompt_tokens == 64


def test_the_models_are_those_that_the_routes_can_call(ai):
    assert [each.id for each in ai.models.list()] == ["cls", "last", "mean", "ranker"]
    assert ai.models.retrieve("mean").object == "model"
    with pytest.raises(openai.NotFoundError, match="neither embeds nor reranks"):
        ai.models.retrieve("animals")
    with pytest.raises(openai.NotFoundError) as raised:
        ai.embeddings.create(model="maen", input="a")
    assert (raised.value.code, "did you mean 'mean'" in raised.value.body["message"]) == ("not_found", True)


def test_rerank(imported):
    documents = ["dog ran", "", "cat sat away", "the the the"]
    scores = 1 / (1 + np.exp([-hidden_states("cat", each).sum(0) @ HEAD[:, 0] / 9 for each in documents]))
    body, best = {"model": "ranker", "query": "cat", "documents": documents}, np.argsort(-scores).tolist()
    reply = imported.post("/v1/rerank", body).json
    assert ([each["index"] for each in reply["results"]], reply["usage"]) == (
        best,
        {"total_tokens": 24, "truncated": 0},
    )
    np.testing.assert_allclose([each["relevance_score"] for each in reply["results"]], scores[best], rtol=1e-5)
    more = {"documents": [{"text": each} for each in documents], "top_n": 2, "return_documents": True}
    results = imported.post("/v1/rerank", body | more).json["results"]
    assert [each["document"]["text"] for each in results] == [documents[at] for at in best[:2]]


def test_coheres_second_route_and_no_documents(imported):
    body = {"model": "ranker", "query": "cat", "documents": ["dog", "cat"], "rank_fields": ["text"], "priority": 0}
    assert imported.post("/v2/rerank", body).json["results"] == imported.post("/v1/rerank", body).json["results"]
    assert imported.post("/v2/rerank", body | {"documents": []}).json["results"] == []


def test_scores_that_round_to_one_are_ranked_by_their_logits(tmp_path):
    models.save(tmp_path / "parse.onnx", "parse (string[n] a) => (float[n] b) { b = Cast<to = 1>(a) }")
    steps = [{"name": "logit", "model": "parse", "args": {"a": "$text_pair"}}, step("score", "sigmoid", x="$logit")]
    inputs = [{"name": name, "datatype": "BYTES", "shape": [-1]} for name in ("text", "text_pair")]
    write(tmp_path, "r.pipeline.json", {"inputs": inputs, "steps": steps, "outputs": {"score": "$score"}})
    with InProcess(models=tmp_path) as server:
        reply = server.post("/v1/rerank", {"model": "r", "query": "", "documents": ["17.5", "-3", "18.5", "20"]})
        assert [each["index"] for each in reply.json["results"]] == [3, 2, 0, 1]


def test_a_query_is_tokenized_once(tmp_path, import_model):
    counting = """
import sys
from opserve._cli import main
from opserve._models.text_encoder import TextEncoder

def split(self, text, real=TextEncoder.split):
    print("split", len(text), file=sys.stderr, flush=True)
    return real(self, text)

TextEncoder.split = split
main()
"""
    import_model(text_classifier(tmp_path / "ranker", ["LABEL_0"]), tmp_path / "models")
    with Server("--models", tmp_path / "models", command=[sys.executable, "-c", counting]) as server:
        body = {"model": "ranker", "query": "cat " * 25_000, "documents": ["dog " * at for at in range(100)]}
        assert len(server.post("/v1/rerank", body).json["results"]) == 100
        assert server.log.count("split 100000") == 1


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("embeddings", {"model": "mean"}, 400, "input is missing"),
        ("embeddings", {"model": "mean", "input": []}, 400, "1 to 4096"),
        ("embeddings", {"model": "mean", "input": [[1, 2]]}, 400, "check_embedding_ctx_length=False"),
        ("embeddings", {"model": "mean", "input": "a", "truncate": "START"}, 400, "truncate must"),
        ("embeddings", {"model": "mean", "input": "a", "task": "query"}, 400, "no member 'task'"),
        ("rerank", {"model": "ranker", "query": "a", "documents": ["b"], "rank_fields": ["title"]}, 400, "rank_fields"),
        ("embeddings", {"model": "mean", "input": ["a", None]}, 400, "input[1] must be a string"),
        ("embeddings", {"model": "mean", "input": ["a", "\ud800"]}, 400, "input[1]"),
        ("embeddings", {"model": "mean", "input": ["a", "b" * (2**20 + 1)]}, 413, "input[1] has 1048577 bytes"),
        ("embeddings", {"model": "mean", "input": "a", "dimensions": 9}, 400, "the model gives 8"),
        ("embeddings", {"model": "mean", "input": "a", "encoding_format": "hex"}, 400, "encoding_format"),
        ("embeddings", {"model": "ranker", "input": "a"}, 400, "gives embedding"),
        ("embeddings", b"input=a", 400, "JSON"),
        ("rerank", {"model": "mean.model", "query": "a", "documents": ["b"]}, 400, "text and text_pair"),
        ("rerank", {"model": "ranker", "query": "a", "documents": ["b"], "top_n": -1}, 400, "top_n"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(imported, route, body, status, words):
    reply = imported.post(f"/v1/{route}", body)
    assert (reply.status, words in reply.json["error"]["message"]) == (status, True), reply.body


def test_any_pipeline_with_the_signature_is_called_with_a_key(tmp_path):
    models.save(tmp_path / "parse.onnx", "parse (string[n] a) => (float[n] b) { b = Cast<to = 1>(a) }")
    steps = [{"name": "read", "model": "parse", "args": {"a": "$text"}}, step("rows", "unsqueeze", x="$read", axis=1)]
    for name, output in (("own", "$rows"), ("flat", "$read")):
        inputs = [{"name": "text", "datatype": "BYTES", "shape": [-1]}]
        write(tmp_path, f"{name}.pipeline.json", {"inputs": inputs, "steps": steps, "outputs": {"embedding": output}})
    with Server("--models", tmp_path, "--api-key=secret-1") as server:
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret-1") as ai:
            reply = ai.embeddings.create(model="own", input=["25", "3"])
            assert ([each.embedding for each in reply.data], reply.usage.total_tokens) == ([[25], [3]], 0)
            with pytest.raises(openai.BadRequestError, match=r"FP32 \[n, d\]"):
                ai.embeddings.create(model="flat", input="1")
        assert server.get("/v1/models").status == 401
