"""What needs no Ray of the cluster's flags and errors. `make test-cluster` has the rest."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner

from opserve._cli import main
from opserve_client import Client, IncompleteError, OverloadedError

RAY = ["--ray", "127.0.0.1:1"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shards", "2"], "--shards needs --ray"),
        (["--shard-threads", "1"], "--shard-threads needs --ray"),
        ([*RAY, "--shards", "2"], "--ray needs --shards and --shard-data"),
        ([*RAY, "--shards", "0"], "1<=x<=1024"),
    ],
)
def test_flags_that_do_not_go_together(words, message):
    done = CliRunner().invoke(main, ["serve", *words])
    assert (done.exit_code, message in done.output) == (2, True)


@pytest.mark.parametrize("command", [["serve"], ["cluster", "stop"]])
def test_without_ray_the_flag_says_what_to_install(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    done = CliRunner().invoke(main, [*command, *RAY])
    assert (done.exit_code, "pip install 'opserve[ray]'" in done.output) == (1, True)


def test_one_server_has_no_cluster(server):
    assert server.get("/v2/cluster").is_error(404, "not_found", "--ray")


@pytest.mark.parametrize(("first", "error"), [((502, "incomplete"), IncompleteError), ((502, None), OverloadedError)])
def test_a_later_refusal_does_not_hide_that_a_write_is_incomplete(first, error):
    replies = iter([first, (503, "overloaded")])

    class Front(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["content-length"]))
            status, code = next(replies)
            body = json.dumps({"error": "why", "code": code}).encode() if code else b"A proxy's page"
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Front) as front:
        threading.Thread(target=front.serve_forever, daemon=True).start()
        with Client(f"127.0.0.1:{front.server_port}", retries=1) as client, pytest.raises(error):
            client.create_table("t", {})
        front.shutdown()
