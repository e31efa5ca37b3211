"""What could change an answer is honoured or refused, and what a caller sent stays out of the log."""

import numpy as np
import pytest

from tests.support import models
from tests.support.server import Server, json_tensor, npy
from tests.support.tables import docs_table

X = np.float32([1, 2])
INPUT = json_tensor("x", [1, 2])


def test_every_route_refuses_an_unknown_query_parameter(server, name):
    docs_table(server, name)
    server.put(name, X)
    bodies = {"/infer": npy(X), "/sum": npy(X), "/tensors/{name}": npy(X)}
    tried = 0
    for path, methods in server.get("/openapi.json").json["paths"].items():
        if not path.startswith(("/v1", "/v2")) or (path.startswith("/v2/ops/") and not path.endswith(("/sum", "}"))):
            continue
        url = path.format(name="double" if "models" in path else name, version=1, op="sum", column="vector")
        for method in map(str.upper, methods):
            body = next((each for end, each in bodies.items() if path.endswith(end)), None)
            reply = server.send(method, f"{url}?limit_to=1", body if method in ("POST", "PUT") else None)
            assert reply.status == (200 if "health" in path else 400), (method, path, reply.body)
            assert "health" in path or path == "/v2/pipeline" or b"limit_to" in reply.body, (method, path)
            tried += 1
    assert tried > 40
    assert server.get(f"/v2/tables/{name}").json["rows"] == 5
    assert server.post(f"/v2/tables/{name}/lookup?keys=10&$filter=x").is_invalid("$filter")


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"parameters": {"X": 3}}, "looks like 'x'"),
        ({"parameters": {"version": "2"}}, "no effect"),
        ({"parameters": {"if_verison": 2}}, "if_version"),
        ({"parameters": {"content_type": "base64"}}, "not decoded"),
        ({"inputs": [INPUT | {"order": "F"}]}, "no member 'order'"),
        ({"inputs": [INPUT | {"parameters": {"scale": 2}}]}, "no parameter 'scale'"),
        ({"inputs": [INPUT | {"parameters": {"content_type": "datetime"}}]}, "not decoded"),
        ({"outputs": [{"name": "y", "datatype": "FP16"}]}, "no member 'datatype'"),
        ({"outputs": [{"name": "y", "parameters": {"clasification": 1}}]}, "classification"),
        ({"model_name": "triple"}, "the body 'triple'"),
    ],
)
def test_a_member_that_would_have_no_effect_is_refused(server, members, words):
    reply = server.post("/v2/models/double/infer", {"inputs": [INPUT]} | members)
    assert (reply.status, words in reply.json["error"]) == (400, True), reply.body


def test_a_callers_own_notes_pass(server):
    body = {"inputs": [INPUT | {"parameters": {"content_type": "np"}}], "parameters": {"trace_id": "7"}}
    assert server.post("/v2/models/double/infer", body | {"model_name": "alias"}).outputs["y"].tolist() == [2, 4]


def test_a_version_in_the_body_is_honoured(server):
    body = {"inputs": [INPUT], "model_version": "2"}
    assert server.post("/v2/models/versioned/infer", body).outputs["y"].tolist() == [2, 4]
    assert server.post("/v2/models/versioned/versions/1/infer", body).is_invalid("version 1", "'2'")


def test_an_unload_of_one_version_is_refused(server):
    path = "/v2/repository/models/versioned/unload"
    assert server.post(path, {"parameters": {"version": "2"}}).is_error(400, "unsupported", "'version'")
    assert server.post(path, {"version": "2"}).is_invalid("no member 'version'")
    assert server.post("/v2/repository/index", {"name": "double"}).is_invalid("no member 'name'")
    assert server.get("/v2/models/versioned").json["versions"] == ["1", "2", "10"]


def test_no_delete_or_write_does_more_than_was_asked(server, name):
    table = docs_table(server, name)
    server.put(name, X)
    for path in (f"/v2/tensors/{name}%2F", f"/v2/tensors%2f{name}", f"{table.path}%2F"):
        assert server.send("DELETE", path).is_error(404, "not_found", "slash")
    assert server.send("DELETE", table.path, {"inputs": [json_tensor("keys", [10], "INT64")]}).is_invalid("verb delete")
    for header in ({"If-None-Match": "*"}, {"If-Match": '"1"'}, {"Content-Range": "bytes 4-7/8"}):
        assert server.put(name, X * 2, headers=header).is_error(400, "unsupported")
    assert server.send("GET", f"{table.path}/rows", {"filter": []}).is_invalid("no body")
    assert (server.fetch(name).tolist(), len(table.contents())) == ([1, 2], 5)


def test_the_log_has_none_of_a_callers_values(tmp_path):
    secret = "jane@example.com"
    models.save(tmp_path / "parse.onnx", "parse (string[n] a) => (float[n] b) { b = Cast<to = 1>(a) }")
    with Server("--models", tmp_path) as server:
        replies = [
            server.post(f"/v2/ops/sum?x={secret}"),
            server.post("/v1/embeddings", {"model": "m", "input": {"text": secret}}),
            server.post("/v1/embeddings", {"model": secret, "input": "a"}),
            server.post("/v2/ops/sum", {"inputs": [json_tensor("x", [secret])]}),
        ]
        assert all(secret.encode() in reply.body for reply in replies)
        server.wait_for("requests_in_flight", 0)
        server.process.terminate()
        server.process.wait()
        assert (server.log.count("code="), secret in server.log) == (4, False)
