"""`opserve import`, and what the pipelines that it writes answer."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from opserve_client import Client
from tests.support import hub_folders, models
from tests.support.hub_folders import HEAD, hidden_states, image_file
from tests.support.server import InProcess

TEXTS = ["The cat sat", "", "dog 🐕 ran away the dog", "cat"]


def unit(vector):
    return vector / np.linalg.norm(vector)


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_embeddings(client, pooling):
    got = client.infer(pooling, {"text": TEXTS})
    pool = {"mean": lambda h: h.mean(0), "cls": lambda h: h[0], "last": lambda h: h[-1]}[pooling]
    np.testing.assert_allclose(got["embedding"], [unit(pool(hidden_states(text))) for text in TEXTS], atol=1e-6)
    assert (got["embedding"].dtype, got["tokens"].tolist()) == (np.float32, [5, 2, 8, 3])


def test_callers_at_once_get_their_own_embeddings(client):
    texts = [" ".join(["cat"] * at + ["dog"] * (at % 3)) for at in range(40)]
    with ThreadPoolExecutor(16) as threads:
        got = [*threads.map(lambda text: client.infer("mean", {"text": [text]})["embedding"][0], texts)]
    np.testing.assert_allclose(got, [unit(hidden_states(text).mean(0)) for text in texts], atol=1e-6)


def test_the_files_are_plain_and_batching_is_on(imported):
    assert imported.get("/v2/models/mean.model/config").json["max_batch_size"] == 32
    outputs = imported.get("/v2/models/mean").json["outputs"]
    assert {each["name"]: each["shape"] for each in outputs} == {"embedding": [-1, 8], "tokens": [-1]}
    assert {row["state"] for row in imported.post("/v2/repository/index").json} == {"READY"}


def test_reranking(client):
    got = client.infer("ranker", {"text": ["the cat"] * 4, "text_pair": TEXTS})
    logits = np.array([hidden_states("the cat", text).sum(0) @ HEAD[:, 0] / 9 for text in TEXTS])
    np.testing.assert_allclose(got["score"], 1 / (1 + np.exp(-logits)), rtol=1e-5)
    assert got["tokens"].tolist() == [8, 5, 11, 6]


def test_classifying_text(client):
    logits = np.array([hidden_states(text).sum(0) @ HEAD / 9 for text in TEXTS])
    got, best = client.infer("animals", {"text": TEXTS}), np.argsort(-logits)[:, :5]
    names = np.array([name.encode() for name in ("ant", "bee", "cat", "dog", "eel", "fox", "gnü")])
    assert got["labels"].tolist() == names[best].tolist()
    np.testing.assert_allclose(got["scores"], np.take_along_axis(softmax(logits), best, 1), rtol=1e-5)
    independent = -np.sort(-1 / (1 + np.exp(-logits[:, :2])))
    np.testing.assert_allclose(client.infer("tags", {"text": TEXTS})["scores"], independent, rtol=1e-5)


def colour_scores(image):
    return -np.sort(-softmax((np.asarray(image).mean((0, 1)) / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.3]))


PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, [90, 255, 150], (30, 45, 3), np.uint8))


def test_classifying_an_image_sent_as_the_body(imported):
    labels, scores = imported.post("/v2/models/colours/infer", image_file(PHOTO)).json["outputs"]
    assert labels["data"] == ["green", "blue", "red"]
    expected = colour_scores(PHOTO.resize((15, 10), Image.BICUBIC).crop((3, 1, 11, 9)))
    np.testing.assert_allclose(scores["data"], expected, rtol=1e-5)


@pytest.mark.thorough
def test_other_ways_to_prepare_an_image(tmp_path, import_model):
    square, crop = {"height": 12, "width": 12}, {"height": 6, "width": 8}
    ways = {
        "stretch": ({"size": 12, "feature_extractor_type": "ViTFeatureExtractor"}, (12, 12), (0, 0, 12, 12)),
        "centre": ({"size": square, "crop_size": crop}, (12, 12), (2, 3, 10, 9)),
        "uncut": ({"size": square, "crop_size": crop, "do_center_crop": False}, (12, 12), (0, 0, 12, 12)),
        "edge": ({"size": {"shortest_edge": 12}, "crop_size": 10}, (18, 12), (4, 1, 14, 11)),
    }
    for name, (config, *_) in ways.items():
        assert import_model(hub_folders.image_classifier(tmp_path / name, **config), tmp_path / "models").exit_code == 0
    with InProcess(models=tmp_path / "models") as server, Client(server.url) as client:
        for name, (_, size, box) in ways.items():
            got = client.infer(name, {"image": [image_file(PHOTO)]})["scores"][0]
            np.testing.assert_allclose(got, colour_scores(PHOTO.resize(size, Image.BILINEAR).crop(box)), rtol=1e-5)


@pytest.mark.parametrize(
    ("files", "flags", "length"),
    [
        ({}, [], 64),
        ({"tokenizer_config.json": {"model_max_length": 10**30}}, [], 64),
        ({"tokenizer_config.json": {"model_max_length": 20}}, [], 20),
        ({"config.json": {"model_type": "roberta", "max_position_embeddings": 34}}, [], 32),
        ({"config.json": {}}, [], 512),
        ({"sentence_bert_config.json": {"max_seq_length": 16}}, [], 16),
        ({"sentence_bert_config.json": {"max_seq_length": 16}}, ["--max-length", 40], 40),
    ],
)
def test_the_length(tmp_path, import_model, files, flags, length):
    source = hub_folders.encoder(tmp_path / "net")
    for name, document in files.items():
        hub_folders.write(source, name, document)
    assert import_model(source, tmp_path / "models", *flags).exit_code == 0
    assert json.loads((tmp_path / "models/net.tokenizer.json").read_text())["truncation"]["max_length"] == length


def remove(name):
    return lambda source: (source / name).unlink()


def replace(name, text):
    return lambda source: (source / name).write_text(text)


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (remove("1_Pooling/config.json"), [], "--task"),
        (remove("1_Pooling/config.json"), ["--task", "embed"], "--pooling"),
        (replace("1_Pooling/config.json", '{"pooling_mode": "max"}'), [], "its pooling is max"),
        (remove("onnx/model.onnx"), [], "optimum-cli export onnx"),
        (
            lambda source: [(source / "onnx/model.onnx").rename(source / "a.onnx"), (source / "b.onnx").touch()],
            [],
            "--file",
        ),
        (replace("onnx/model.onnx", "version https://git-lfs.github.com/spec/v1"), [], "git lfs pull"),
        (replace("onnx/model.onnx", "<html>"), [], "not an ONNX file"),
        (remove("tokenizer.json"), [], "no tokenizer.json"),
        (replace("tokenizer.json", "{}"), [], "tokenizer.json"),
        (replace("config.json", "{"), [], "config.json"),
        (replace("modules.json", '[{"type": "sentence_transformers.models.Dense"}]'), [], "sentence_embedding"),
        (lambda source: models.scale(source / "onnx/model.onnx", 2), [], "no tokenizer gives"),
        (lambda source: None, ["--task", "rerank"], "'logits'"),
        (lambda source: None, ["--max-length", 65], "only 64 positions"),
        (lambda source: None, ["--name", "../up"], "--name"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_nothing(tmp_path, import_model, change, flags, words):
    change(source := hub_folders.encoder(tmp_path / "net"))
    done = import_model(source, tmp_path / "models", *flags)
    assert (done.exit_code, words in done.output) == (1, True), done.output
    assert [*tmp_path.glob("models/*")] == []


def test_a_name_that_is_taken_is_kept(tmp_path, import_model):
    models.scale(tmp_path / "models/net.onnx", 2)
    assert "already has net.onnx" in import_model(hub_folders.encoder(tmp_path / "net"), tmp_path / "models").output
    assert [path.name for path in tmp_path.glob("models/*")] == ["net.onnx"]


def test_a_mistyped_folder_is_not_sent_to_the_hub(tmp_path, import_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.model_info", lambda name: pytest.fail("it asked the Hub"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "exports").mkdir()
    for source in ("exports/nett", "./nett", "/no/such/folder", "~/nett"):
        assert f"there is no folder {source}" in import_model(source, "models").output
