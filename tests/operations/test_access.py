"""Keys, web pages and TLS."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from opserve_client import Client, ForbiddenError, TransportError, UnauthenticatedError
from tests.support import models
from tests.support.server import Server, head, json_tensor, npy, read_reply, run_cli, self_signed, step, wait_until
from tools.generate import ROOT

FULL, READ = "full-7c1e9b", "read-52d0aa"
X = np.float32([1, 2, 3])


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models.scale(folder / "double.onnx", 2)
    writer = {"inputs": [], "steps": [step("s", "add", x="@t", y=1, out="@t")]}
    (folder / "writer.pipeline.json").write_text(json.dumps(writer))
    flags = "--models", folder, "--read-key", READ, "--log-format", "json"
    with Server(*flags, env={"OPSERVE_API_KEY": FULL + "\n"}, headers=bearer(FULL)) as server:
        assert server.put("t", X).status == 200
        yield server
        assert FULL not in server.log
        assert READ not in server.log


def test_every_route_but_health_and_the_docs_needs_a_key(keyed):
    paths = keyed.get("/openapi.json").json["paths"]
    routes = [(method.upper(), path.replace("{name}", "t")) for path in paths for method in paths[path]]
    assert ("GET", "/metrics") in routes
    for method, path in [*routes, ("GET", "/nowhere")]:
        reply = keyed.send(method, path, None, {"Authorization": ""})
        if path.startswith("/v2/health/"):
            assert reply.status == 200
            continue
        if path.startswith("/v1/") and not path.endswith(":predict"):
            assert (reply.status, reply.json["error"]["code"]) == (401, "unauthenticated"), path
        else:
            assert reply.is_error(401, "unauthenticated", "Bearer"), path
        assert reply.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("given", ["Bearer", "Bearer  ", f"Bearer {FULL}x", f"Bearer {FULL[:-1]}", FULL, "Bearer é"])
def test_a_wrong_key(keyed, given):
    assert keyed.get("/v2", {"Authorization": given}).is_error(401, "unauthenticated")


@pytest.mark.parametrize("given", [f"bearer {FULL}", f"BEARER   {READ}"])
def test_either_key_reads_the_metrics(keyed, given):
    assert keyed.get("/metrics", {"Authorization": given}).status == 200


@pytest.mark.parametrize(("key", "status"), [("wrong", 401), (READ, 403)])
def test_a_key_is_checked_before_the_body_is_read(keyed, key, status):
    with keyed.socket(head("PUT", "/v2/tensors/t", content_length=10**9, authorization=f"Bearer {key}")) as link:
        assert read_reply(link).status == status


INDEX = {"inputs": [json_tensor("index", [[0]], "INT64")], "parameters": {"x": "@t", "updates": 1}}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("PUT", "/v2/tensors/t", npy(X)),
        ("DELETE", "/v2/tensors/t", None),
        ("POST", "/v2/ops/sum?out=@new", npy(X)),
        ("POST", "/v2/ops/scatter_nd_add_", INDEX),
        ("POST", "/v2/models/ops.scatter_nd_add_/versions/1/infer", INDEX),
        ("POST", "/v2/ops/equal_?x=@t&y=1", None),
        ("POST", "/v2/pipeline", {"pipeline": {"steps": [step("s", "equal_", x="@t", y=1)]}}),
        ("POST", "/v2/pipeline", {"pipeline": {"steps": [{"name": "s", "model": "writer"}]}}),
        ("POST", "/v2/models/writer/infer", {}),
        ("POST", "/v2/repository/models/double/load", None),
        ("POST", "/v2/repository/models/double/unload", None),
    ],
)
def test_a_read_key_writes_by_no_route(keyed, method, path, body):
    before = keyed.get("/v2/tensors").json
    assert keyed.send(method, path, body, bearer(READ)).is_error(403, "forbidden", "read key")
    assert keyed.get("/v2/tensors").json == before
    assert keyed.get("/v2/models/double/ready").status == 200


def test_a_read_key_does_not_get_the_reply_to_anothers_write(keyed):
    headers = {"Idempotency-Key": "once"}
    assert keyed.post("/v2/ops/sum?out=@total", npy(X), headers).status == 200
    assert keyed.post("/v2/ops/sum?out=@total", npy(X), headers | bearer(READ)).status == 403


def test_keys_in_the_sdk_and_the_command_line(keyed):
    with Client(keyed.url, api_key=READ) as reader, Client(keyed.url) as stranger:
        assert reader.infer("double", {"x": reader.tensor("t")})["y"].tolist() == [2, 4, 6]
        assert reader.scatter_nd_add_(X.copy(), [[0]], [1]).tolist() == [2, 2, 3]
        assert reader.list_models()
        with pytest.raises(ForbiddenError):
            reader.put("t", np.zeros(50_000_000, np.uint8))
        assert stranger.is_ready()
        with pytest.raises(UnauthenticatedError):
            stranger.sum(X)
    assert "6." in run_cli("call", "sum", "x=@t", "--url", keyed.url, "--api-key", READ).stdout


def test_a_key_in_the_wrong_place_reaches_no_log(keyed):
    keyed.get(f"/v2/models/{FULL}?key={READ}", {"X-Request-Id": READ})
    wait_until(lambda: "/v2/models/[key]" in keyed.log)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--host", "0.0.0.0"], "--api-key or --read-key"),
        (["--api-key", " "], "not empty"),
        (["--api-key", "same", "--read-key", "same"], "must differ"),
        (["--ssl-keyfile", __file__], "needs --ssl-certfile"),
        (["--ssl-certfile", __file__], "must be PEM"),
    ],
)
def test_it_does_not_start_unsafely(flags, words):
    done = run_cli("serve", "--port", 0, *flags)
    assert done.returncode != 0
    assert words in done.stderr


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://site.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "site.example"},
        {"Host": "localhost.site.example:80", "Origin": "http://localhost.site.example:80"},
        {"Host": "127.0.0.1.site.example"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"},
    ],
)
def test_without_a_key_a_web_page_is_kept_out(server, name, headers):
    assert server.post(f"/v2/ops/sum?out=@{name}", npy(X), headers).is_error(403, "forbidden")
    assert server.get(f"/v2/tensors/{name}").status == 404


@pytest.mark.parametrize("host", ["localhost", "LocalHost.:8000", "127.0.0.2:1", "[::1]:8000", "app.localhost"])
def test_the_servers_own_page_is_let_in(server, host):
    assert server.get("/v2", {"Host": host, "Origin": f"http://{host}", "Sec-Fetch-Site": "same-origin"}).status == 200


def test_no_auth_allows_any_host_but_no_other_origin(keyed):
    with Server("--no-auth") as server:
        assert server.get("/v2", {"Host": "site.example"}).status == 200
        assert server.get("/v2", {"Origin": "http://site.example"}).status == 403
    assert keyed.get("/v2", {"Host": "one.example", "Origin": "http://other.example"}).status == 200


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    x = np.arange(3_000_000)
    with Server("--ssl-certfile", certificate, "--ssl-keyfile", key, "--api-key", FULL) as server:
        url = f"https://{server.address}"
        with Client(url, api_key=FULL) as client, pytest.raises(TransportError, match="certificate"):
            client.sum(X)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        with Client(url, api_key=FULL) as client, Client(url) as stranger:
            np.testing.assert_array_equal(client.add(x, 1), x + 1)
            np.testing.assert_array_equal(client.put("x", x).numpy(), x)
            with pytest.raises(UnauthenticatedError):
                stranger.sum(x)
        variables = {"OPSERVE_HTTP_PORT": str(server.port), "OPSERVE_SSL_CERTFILE": str(certificate)}
        subprocess.run([sys.executable, ROOT / "docker/healthcheck.py"], env=variables, check=True)
