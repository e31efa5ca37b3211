"""Tensors as JSON: long texts, which are read in pieces, and base64."""

import json
import random

import numpy as np
import pytest

from opserve_client._wire import json_text
from opserve_client._wire.json_data import from_json, parse_object
from opserve_client._wire.tensors import DATATYPES, WireError
from tests.support.server import json_tensor

COUNT = 600_000
LONG = {
    "flat BOOL": ("BOOL", [COUNT], [True] * COUNT),
    "nested BOOL": ("BOOL", [COUNT, 1], [[True]] * COUNT),
    "long rows": ("BOOL", [2, 1, COUNT // 2], [[[False] * (COUNT // 2)], [[True] * (COUNT // 2)]]),
    "empty lists": ("FP32", [COUNT, 1, 0], [[[]]] * COUNT),
    "strings": ("BYTES", [COUNT], ['],"\\'] * COUNT),
}


def request(datatype, shape, data):
    return {"inputs": [json_tensor("x", data, datatype, shape)]}


@pytest.mark.parametrize(("datatype", "shape", "data"), LONG.values(), ids=LONG)
@pytest.mark.thorough
def test_long_data_is_never_one_call_or_one_list(monkeypatch, datatype, shape, data):
    """Each of those would hold the GIL, so that health could not answer."""
    text, lengths, decode = json.dumps(request(datatype, shape, data)).encode(), [], json_text._decode
    monkeypatch.setattr(json_text, "_decode", lambda piece, at: lengths.append(len(piece)) or decode(piece, at))
    parsed = parse_object(text)["inputs"][0]["data"]
    assert not isinstance(parsed, list)
    tensor = from_json(parsed, DATATYPES[datatype], tuple(shape))
    assert tensor.tolist() == ([item.encode() for item in data] if datatype == "BYTES" else data)
    assert max(lengths) < len(text) / 20


def test_long_data_through_a_server(server):
    x = np.arange(COUNT).reshape(2, -1, 3)
    for data in (x.tolist(), x.ravel().tolist()):
        np.testing.assert_array_equal(server.post("/v2/ops/transpose", request("INT64", x.shape, data)).out, x.T)


@pytest.mark.parametrize(
    ("shape", "data", "words"),
    [
        ([COUNT], [None] * COUNT, "holds null"),
        ([2**50], [True] * COUNT, f"data has {COUNT}"),
        ([COUNT + 1, 1], [[True]] * COUNT, "ragged"),
        ([COUNT, 1], [[True]] * (COUNT - 1) + [[]], "ragged"),
        ([2, COUNT], [[True] * COUNT, True], "ragged"),
        ([1], [[True] * COUNT], "not BOOL"),
    ],
    ids=["null", "too few", "too few rows", "short row", "no row", "too deep"],
)
def test_long_data_is_checked(server, shape, data, words):
    assert server.post("/v2/ops/all", request("BOOL", shape, data)).is_invalid(words)


def random_value(rng, depth):
    if depth and rng.random() < 0.7:
        items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.6 else {f'{at}"]': item for at, item in enumerate(items)}
    return rng.choice([None, True, -12, 1.5e-7, "".join(rng.choices('ab\\",[]{}:é', k=rng.randrange(12)))])


@pytest.mark.parametrize("window", [1, 5, 16, 64])
def test_pieces_are_read_as_the_whole_is(monkeypatch, window):
    def outcome(text, long_text):
        monkeypatch.setattr(json_text, "_LONG_TEXT", long_text)
        try:
            return json_text.parse(text)
        except WireError:
            return "refused"

    monkeypatch.setattr(json_text, "_WINDOW", window)
    rng = random.Random(window)
    texts = [
        b'{"a": 1, "b": 2, "a": 3}',
        b"\xef\xbb\xbf[1]",
        b"[1e999]",
        b"[1, ]",
        b"[,1]",
        b"[" * 5000,
        b"[-Infinity]",
    ]
    for _ in range(300):
        text = json.dumps(random_value(rng, 4), indent=rng.choice([None, 2]), ensure_ascii=False).encode()
        at = rng.randrange(len(text))
        texts += [text, text[:at], text[:at] + bytes([rng.choice(b',[]{}":\\ 1')]) + text[at + rng.randrange(2) :]]
    for text in texts:
        assert outcome(text, 0) == outcome(text, 1 << 30), text


@pytest.mark.parametrize(
    ("datatype", "shape", "data"),
    [
        ("FP32", [2], "AACAPwAAAEA="),
        ("FP32", [1], "AACAPw=="),
        ("FP32", [2], ["AACAPwAAAEA="]),
        ("BF16", [2], "gD8AQA=="),
        ("BYTES", [2], "YWI="),
        ("BYTES", [1], [{"b64": "YWI="}]),
    ],
)
def test_base64_is_named(server, datatype, shape, data):
    assert server.post("/v2/ops/sum", request(datatype, shape, data)).is_invalid("base64", "binary")


def test_one_string_may_still_be_a_value(server):
    assert server.post("/v2/ops/sum", request("FP32", [], "Infinity")).out == np.inf
