"""`opserve import`, and what the pipelines that it writes answer."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from opserve_client import Client, InvalidArgumentError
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
    assert imported.get("/v2/models/mean.model/config").json["max_batch_size"] == 1024
    outputs = imported.get("/v2/models/mean").json["outputs"]
    assert {each["name"]: each["shape"] for each in outputs} == {
        "embedding": [-1, 8],
        "tokens": [-1],
        "truncated": [-1],
    }
    assert {row["state"] for row in imported.post("/v2/repository/index").json} == {"READY"}


def test_reranking(client):
    got = client.infer("ranker", {"text": ["the cat"] * 4, "text_pair": TEXTS})
    logits = np.array([hidden_states("the cat", text).sum(0) @ HEAD[:, 0] / 9 for text in TEXTS])
    np.testing.assert_allclose(got["score"], 1 / (1 + np.exp(-logits)), rtol=1e-5)
    np.testing.assert_allclose(got["logit"], logits, rtol=1e-5)
    assert got["tokens"].tolist() == [8, 5, 11, 6]
    np.testing.assert_equal(client.infer("ranker", {"text": ["the cat"], "text_pair": TEXTS}), got)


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
    deit = {"image_processor_type": "DeiTImageProcessor", "resample": 2}
    ways = {
        "stretch": ({"size": 12, "feature_extractor_type": "ViTFeatureExtractor"}, (12, 12), (0, 0, 12, 12)),
        "centre": (deit | {"size": square, "crop_size": crop}, (12, 12), (2, 3, 10, 9)),
        "uncut": (deit | {"size": square, "crop_size": crop, "do_center_crop": False}, (12, 12), (0, 0, 12, 12)),
        "edge": (deit | {"size": {"shortest_edge": 12}, "crop_size": 10}, (18, 12), (4, 1, 14, 11)),
        "levit": (
            {"image_processor_type": "LevitImageProcessor", "resample": 2, "size": 14, "crop_size": 14},
            (24, 16),
            (5, 1, 19, 15),
        ),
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


def remove(*names):
    return lambda source: [(source / name).unlink() for name in names]


def replace(name, text):
    return lambda source: (source / name).write_text(text)


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (remove("1_Pooling/config.json", "modules.json"), [], "--task"),
        (remove("1_Pooling/config.json"), ["--task", "embed"], "--pooling"),
        (replace("1_Pooling/config.json", '{"pooling_mode": "max"}'), [], "its pooling is max"),
        (remove("onnx/model.onnx"), [], "no model.safetensors"),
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
        (replace("modules.json", "[{},]"), [], "modules.json is not valid"),
        (lambda source: hub_folders.modules(source, "Transformer", "Pooling", "LayerNorm"), [], "module LayerNorm"),
        (
            lambda source: hub_folders.modules(source, "Transformer", "Pooling", "Dense"),
            [],
            "2_Dense/model.safetensors",
        ),
        (replace("modules.json", '[{"type": "custom_st.Transformer"}]'), [], "custom_st.Transformer"),
        (replace("sentence_bert_config.json", '{"query_length": 8}'), [], "sets query_length"),
        (replace("tokenizer_config.json", '{"add_eos_token": true, "eos_token": "cat"}'), [], "sets add_eos_token"),
        (replace("tokenizer_config.json", '{"split_special_tokens": true}'), [], "sets split_special_tokens"),
        (replace("config_sentence_transformers.json", '{"truncate_dim": 4}'), [], "truncate_dim"),
        (replace("config_sentence_transformers.json", '{"default_prompt_name": "x"}'), [], "no such prompt"),
        (replace("config_sentence_transformers.json", '{"model_type": "SparseEncoder"}'), [], "SparseEncoder"),
        (
            replace("1_Pooling/config.json", '{"pooling_mode": "mean", "include_prompt": false}'),
            ["--prompt", "q=a"],
            "include_prompt",
        ),
        (replace("config.json", '{"pretrained_cfg": {}}'), [], "timm"),
        (lambda source: (source / "onnx/model.onnx").rename(source / "pytorch_model.bin"), [], "never opened"),
        (lambda source: (source / "onnx/model.onnx").rename(source / "model.safetensors"), [], "opserve[export]"),
        (lambda source: None, ["--precision", "fp16"], "only an export can make it fp16"),
        (lambda source: None, ["--task", "rerank", "--normalize"], "takes no --normalize"),
        (lambda source: None, ["--max-length", 2], "must be above 2"),
        (lambda source: models.scale(source / "onnx/model.onnx", 2), [], "no tokenizer gives"),
        (remove("modules.json"), ["--task", "rerank"], "'logits'"),
        (lambda source: None, ["--max-length", 65], "only 64 positions"),
        (lambda source: None, ["--name", "../up"], "--name"),
    ],
)
def test_a_refusal_names_the_cause_and_leaves_nothing(tmp_path, import_model, change, flags, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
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


@pytest.mark.parametrize(
    ("preprocessor", "words"),
    [
        ({"image_processor_type": "MobileViTImageProcessor"}, "MobileViTImageProcessor"),
        ({"size": 8, "do_flip_channel_order": True}, "do_flip_channel_order"),
        ({"size": {"shortest_edge": 8, "longest_edge": 9}}, "longest_edge"),
        ({"size": 8, "resample": 1}, "filter"),
    ],
)
def test_an_image_processor_that_is_not_known_is_named(tmp_path, import_model, preprocessor, words):
    done = import_model(hub_folders.image_classifier(tmp_path / "net", **preprocessor), tmp_path / "models")
    assert (done.exit_code, words in done.output) == (1, True), done.output


def test_a_load_and_an_unload_take_an_imports_parts(tmp_path, import_model):
    folder = tmp_path / "models"
    folder.mkdir()
    with InProcess(models=folder) as server:
        import_model(hub_folders.text_classifier(tmp_path / "net", ["a", "b"]), folder)
        assert server.client.load_model("net") is None
        before = server.client.infer("net", {"text": TEXTS})

        # A part that does not load leaves all the old ones served.
        tokenizer = json.loads((folder / "net.tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= {"cat": 6, "dog": 5}
        hub_folders.write(folder, "net.tokenizer.json", tokenizer)
        (folder / "net.model/model.onnx").write_text("broken")
        assert server.post("/v2/repository/models/net/load").is_invalid("net.model")
        np.testing.assert_equal(server.client.infer("net", {"text": TEXTS}), before)

        assert (
            server.post("/v2/repository/models/net/unload", {"parameters": {"unload_dependents": True}}).status == 200
        )
        assert server.get("/v2/models").json == {"models": []}


def test_a_folder_that_the_first_release_imported_keeps_its_answers():
    with InProcess(models=Path(__file__).with_name("imported_by_0_1"), strict_readiness=True) as server:
        expected = [unit(hidden_states(text).mean(0)) for text in TEXTS]
        np.testing.assert_allclose(server.client.embed("mean", TEXTS, input_type="query"), expected, atol=1e-6)
        reply = server.post("/v1/embeddings", {"model": "mean", "input": TEXTS, "input_type": "query"}).json
        np.testing.assert_allclose([each["embedding"] for each in reply["data"]], expected, atol=1e-6)
        for options, words in (({"truncate": False}, "import it again"), ({"prompt_name": "query"}, "no prompt")):
            assert (
                words
                in server.post("/v1/embeddings", {"model": "mean", "input": "a", **options}).json["error"]["message"]
            )
        with pytest.raises(InvalidArgumentError, match="prompt_name"):
            server.client.embed("mean", TEXTS, prompt_name="query")

        logits = np.array([hidden_states("cat", text).sum(0) @ HEAD[:, 0] / 9 for text in TEXTS])
        assert [each.index for each in server.client.rerank("ranker", "cat", TEXTS)] == np.argsort(-logits).tolist()
        scores = softmax(np.array([hidden_states(text).sum(0) @ HEAD[:, :2] / 9 for text in TEXTS]))
        np.testing.assert_allclose(server.client.infer("tags", {"text": TEXTS})["scores"], -np.sort(-scores), rtol=1e-5)
