"""Tokenizers and labels in the models folder."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from opserve_client import Client, OpserveError
from tests.support import models
from tests.support.hub_folders import CLS, PAD, SEP, UNKNOWN, word_tokenizer
from tests.support.server import InProcess, Server


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models"), word_tokenizer()
    (folder / "weights").mkdir()
    save_file({"w": np.ones(2)}, folder / "weights/model.safetensors")
    (folder / "weights/tokenizer.json").write_text(tokenizer.to_str(), "utf-8-sig")
    tokenizer.enable_truncation(4, stride=1)
    tokenizer.enable_padding(direction="left", pad_id=9, length=30)
    tokenizer.save(str(folder / "Short.Tokenizer.JSON"))
    (folder / "pets.labels.txt").write_bytes("\ufeffcat\r\n\r\nbig dög\r\n".encode())
    with Server("--models", folder, "--max-memory-bytes", 1 << 28) as server, Client(server.url) as client:
        yield server, client


def tokens(client, model="weights", **inputs):
    return {name: each.tolist() for name, each in client.infer(f"{model}.tokenizer", inputs).items()}


def test_texts_and_pairs_are_padded_to_the_longest(served):
    assert tokens(served[1], text=["é Cat", ""]) == {
        "input_ids": [[CLS, UNKNOWN, 5, SEP], [CLS, SEP, PAD, PAD]],
        "attention_mask": [[1, 1, 1, 1], [1, 1, 0, 0]],
        "token_type_ids": [[0] * 4] * 2,
        "offsets": [[[0, 0], [0, 1], [2, 5], [0, 0]], [[0, 0]] * 4],
        "truncated": [False, False],
        "prompt_length": [0, 0],
    }
    assert tokens(served[1], text=["cat"], text_pair=["dog"])["token_type_ids"] == [[0, 0, 0, 1, 1]]
    assert served[1].infer("weights.tokenizer", {"text": np.empty(0, object)})["offsets"].shape == (0, 0, 2)


def test_text_is_cut_as_the_file_says_or_else_at_512(served):
    assert tokens(served[1], "Short", text=["cat dog sat", "cat"])["input_ids"] == [[CLS, 5, 6, SEP], [9, CLS, 5, SEP]]
    assert tokens(served[1], text=["cat " * 600])["input_ids"] == [[CLS, *[5] * 510, SEP]]


def test_pairs_are_cut_where_the_library_cuts_them(served):
    library, rng = word_tokenizer(), np.random.default_rng(0)
    library.enable_truncation(512)
    lengths = [0, 1, 254, 255, 256, 509, 512, 513, 514, 600]
    for pair in ([" ".join(rng.choice(["cat", "dog"], n)) for n in (a, b)] for a in lengths for b in lengths):
        got, expected = tokens(served[1], text=pair[:1], text_pair=pair[1:]), library.encode(*pair)
        assert (got["input_ids"], got["token_type_ids"]) == ([expected.ids], [expected.type_ids])
        assert got["offsets"] == [[[*each] for each in expected.offsets]]


def test_a_pair_of_long_texts_costs_no_more_than_their_length(served):
    before = served[0].memory("VmHWM")
    got = tokens(served[1], text=["cat " * 30_000], text_pair=["dog " * 40_000])["input_ids"]
    assert got == [[CLS, *[5] * 254, SEP, *[6] * 255, SEP]]
    assert served[0].memory("VmHWM") - before < 1 << 28


@pytest.mark.parametrize(
    ("inputs", "code", "words"),
    [
        ({"text": [b"a", b"\xff"]}, "invalid_argument", r"text\[1\] must be UTF-8"),
        ({"text": ["a", "b"], "text_pair": ["c"]}, "invalid_argument", "text_pair has 1"),
        ({"text": [1]}, "invalid_argument", "must be BYTES"),
        ({"text": ["a"], "text_pair": ["b" * (2**20 + 1)]}, "too_large", r"text_pair\[0\] has 1048577 bytes"),
        ({"text": ["a " * 600] + [""] * 20_000}, "too_large", "--max-memory-bytes"),
    ],
    ids=["bytes", "lengths", "numbers", "long", "budget"],
)
def test_refusals(served, inputs, code, words):
    with pytest.raises(OpserveError, match=words) as raised:
        tokens(served[1], **inputs)
    assert raised.value.code == code


def test_a_folder_of_weights_is_still_a_table(served):
    assert served[0].fetch("weights.w").tolist() == [1, 1]


def test_labels_are_a_read_only_table_of_text(served):
    server, client = served
    labels = client.tensor("pets.labels")
    assert labels.numpy().tolist() == [b"cat", b"", "big dög".encode()]
    assert labels[[[2], [0]]].numpy().tolist() == [["big dög".encode()], [b"cat"]]
    assert server.post("/v2/ops/gather?x=@pets.labels&indices=-1").json["outputs"][0]["data"] == ["big dög"]
    assert server.op("gather", x="@pets.labels", indices=0, out="@copy").is_invalid("BYTES")
    assert server.op("gather", x="@pets.labels", indices=0, backend="ort-cpu").is_error(400, "unsupported")
    assert server.op("sum", x="@pets.labels").is_invalid("BYTES")
    assert server.delete("pets.labels").is_error(409, "conflict")


def test_a_tokenizer_does_not_make_a_server_of_broken_models_ready(tmp_path):
    (tmp_path / "model.onnx").write_text("broken")
    word_tokenizer().save(str(tmp_path / "tokenizer.json"))
    with InProcess(models=tmp_path, model_name="net") as server:
        assert server.get("/v2/models").json == {"models": ["net.tokenizer"]}
        assert server.get("/v2/health/ready").status == 503
        models.scale(tmp_path / "model.onnx", 2)
        assert server.post("/v2/repository/models/net/load").status == 200
        assert server.get("/v2/health/ready").status == 200
