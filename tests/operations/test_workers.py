"""`--workers`: callers cannot tell it from one process, through writes, reloads and deaths."""

import json
import os
import re
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from opserve_client import Client
from tests.support import models
from tests.support.server import (
    Server,
    binary_request,
    head,
    json_tensor,
    model_step,
    npy,
    read_reply,
    run_cli,
    self_signed,
    step,
    wait_until,
)
from tests.support.tables import docs_table
from tests.support.triton import Triton

ONE = np.float32([1])


class Workers(Server):
    """Connections go to the workers in turn, and each call here makes a new one."""

    def __init__(self, *flags, count=3, **options):
        super().__init__("--workers", count, *flags, **options)
        self.count = count

    def pid(self, number):
        return int(re.findall(rf"worker {number} is process (\d+)", self.log)[-1])

    def on_each(self, ask):
        return [ask() for _ in range(self.count)]

    def factor_on_each(self, model):
        """Return what a model makes of 1, or None where it is not served."""
        replies = self.on_each(lambda: self.infer(model, x=ONE))
        return {None if reply.status == 404 else reply.outputs["y"].item() for reply in replies}

    def kill_worker(self, number):
        deaths = self.log.count("is being replaced")
        os.kill(self.pid(number), signal.SIGKILL)
        wait_until(lambda: self.log.count("is being replaced") > deaths)

    def replace_worker(self, number):
        starts = self.log.count(f"worker {number} is serving")
        self.kill_worker(number)
        wait_until(lambda: self.log.count(f"worker {number} is serving") > starts)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def fill(folder):
    models.scale(folder / "double.onnx", 2)
    models.counter(folder / "counter.onnx")
    np.save(folder / "file.npy", np.float32([1, 2, 3]))
    for name, steps in (
        ("inner", [step("s", "add", x="@shift", y="$x")]),
        ("outer", [model_step("s", "inner", x="$x")]),
    ):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [-1]}]
        saved = {"inputs": inputs, "steps": steps, "outputs": {"y": "$s"}}
        (folder / f"{name}.pipeline.json").write_text(json.dumps(saved))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def three(folder, tmp_path_factory):
    flags = "--models", folder, "--data", tmp_path_factory.mktemp("data"), "--grpc-port", 0
    keys = "--api-key", "full", "--read-key", "read", "--max-memory-bytes", 100_000_000
    with Workers(*flags, *keys, headers={"Authorization": "Bearer full"}) as server:
        yield server


def test_every_worker_sees_each_write_at_once(three, name):
    for value in range(4):
        assert three.put(name, np.float32([value])).status == 200
        assert three.put("shift", np.float32([value])).status == 200
        for ask in (
            lambda: three.fetch(name),
            lambda: three.op("sum", x=f"@{name}").out,
            lambda: three.infer("double", x=f"@{name}").outputs["y"] / 2,
            lambda: three.infer("outer", x=ONE).outputs["y"] - 1,
            lambda: three.pipeline([model_step("s", "outer", x="$x")], {"out": "$s"}, x=ONE).out - 1,
            lambda: three.pipeline([step("s", "sum", x="$x")], {"out": f"@{name}"}, x=ONE).out,
        ):
            assert three.on_each(ask) == [value] * 3
    versions = three.on_each(lambda: three.op("add", x=ONE, y=1, out=f"@{name}").version)
    assert versions == list(range(versions[0], versions[0] + 3))
    table = docs_table(three, name)
    assert three.on_each(lambda: table.found([1, 0], k=2)) == [[50, 40]] * 3
    assert len(set(three.on_each(lambda: three.get("/v2").json["instance"]))) == 1


def test_forwarding_keeps_the_request_and_the_reply_as_they_are(three, name):
    three.put(name, np.float32([1, 5, 3]))
    body = {"id": "q", "inputs": [json_tensor("y", [2, "NaN", 2])], "parameters": {"x": f"@{name}"}}
    for reply in three.on_each(lambda: three.post("/v2/ops/less_than", body, {"X-Request-Id": "mine"})):
        assert (reply.json["id"], reply.json["outputs"][0]["data"]) == ("q", [True, False, False])
        assert reply.headers.get_all("x-request-id") == ["mine"]
    once = {"Idempotency-Key": name}
    assert len(set(three.on_each(lambda: three.post(f"/v2/ops/sum?out=@{name}", npy(ONE), once).version))) == 1
    for reply in three.on_each(lambda: three.put(name, ONE, headers={"Authorization": "Bearer read"})):
        assert reply.is_error(403, "forbidden")
    chunked = three.on_each(lambda: three.send("PUT", f"/v2/tensors/{name}", iter([npy(ONE)[:9], npy(ONE)[9:]])))
    assert {reply.status for reply in chunked} == {200}
    sizes = three.on_each(lambda: three.send("HEAD", f"/v2/tensors/{name}").headers["content-length"])
    assert set(sizes) == {str(len(three.get(f"/v2/tensors/{name}").body))}


def test_grpc_on_every_worker(three, name):
    key = {"headers": {"authorization": "Bearer full"}}
    own_connection = [("grpc.use_local_subchannel_pool", 1)]
    for value in range(12):  # The system picks the worker.
        with Triton(three, "grpc", channel_args=own_connection) as client:
            client.run("ops.add", {"x": ONE}, parameters={"y": value, "out": f"@{name}"}, **key)
            assert three.fetch(name) == value + 1
            assert client.run("double", {}, parameters={"x": f"@{name}"}, **key).as_numpy("y") == 2 * value + 2
            assert client.get_model_repository_index(**key)["models"]
            with pytest.raises(Exception, match=r"NOT_FOUND.*absent"):
                client.run("double", {}, parameters={"x": "@absent"}, **key)


def test_resident_data_may_fill_the_whole_budget_which_all_share(three, name):
    large = np.ones(90_000_000, np.uint8)
    for _ in range(3):
        assert three.put(name, large).status == 200
        for reply in three.on_each(lambda: three.op("full", shape=[20_000_000], value=True)):
            assert reply.is_error(413, "too_large")
        assert three.delete(name).status == 200
    with three.socket(head("PUT", "/v2/tensors/t", content_length=10**9, authorization="Bearer full")) as link:
        assert read_reply(link).is_error(413, "too_large")
    assert three.metrics()["memory_budget_bytes",] == 100_000_000


def test_a_load_and_an_unload_reach_all_before_they_are_answered(three, folder):
    for factor in (3, 4, 5):
        models.scale(folder / "changing.onnx", factor)
        assert three.post("/v2/repository/models/changing/load").status == 200
        assert three.factor_on_each("changing") == {factor}
    (folder / "changing.onnx").write_bytes(b"broken")
    assert three.post("/v2/repository/models/changing/load").is_invalid("did not load")
    assert three.factor_on_each("changing") == {5}
    assert three.post("/v2/repository/models/changing/unload").status == 200
    assert three.factor_on_each("changing") == {None}


def test_a_stored_tensor_hides_a_later_file_from_every_worker(three, folder):
    three.put("both", np.float32([7]))
    np.save(folder / "both.npy", ONE)
    three.post("/v2/repository/models/both/load")
    assert three.on_each(lambda: three.op("sum", x="@both").out) == [7] * 3


def test_metrics_and_statistics_are_sums(three):
    def counts():
        requests = three.metrics().get(("requests_total", "model", "double", "200", "1"), 0)
        return requests, three.get("/v2/models/double/stats").json["model_stats"][0]["inference_count"]

    three.put("t", ONE)
    before = counts()
    three.on_each(lambda: three.infer("double", x=ONE))
    three.on_each(lambda: three.infer("double", x="@t"))
    assert three.on_each(counts) == [(before[0] + 6, before[1] + 6)] * 3
    assert three.metrics()["model_loaded", "double", "1"] == 1


def test_a_caller_who_leaves_stops_its_work_on_the_owner(three):
    three.put("t", ONE)
    body, headers = binary_request({"steps": np.array([2**60])}, {"x": "@t"})
    request = head("POST", "/v2/models/counter/infer", content_length=len(body), authorization="Bearer full", **headers)
    with ExitStack() as links:
        three.on_each(lambda: links.enter_context(three.socket(request + body)))
        three.wait_for("requests_in_flight", 3)
    three.wait_for("requests_in_flight", 0)


def test_the_private_ports_need_their_key(three):
    sockets = {link.readlink().name for link in Path(f"/proc/{three.process.pid}/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    ports = {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
    assert len(ports - {three.port}) == 3
    for port in ports - {three.port}:
        with socket.create_connection(("127.0.0.1", port)) as link:
            link.sendall(head("GET", "/v2/tensors", opserve_rights="write"))
            assert read_reply(link).status == 401
    assert three.get("/v2", {"Authorization": "", "opserve-rights": "write"}).status == 401
    assert three.post("/workers/actions/served", {}).status == 404


def test_a_worker_that_dies_is_replaced_by_one_that_serves_the_same(tmp_path):
    folder = fill(tmp_path / "models")
    for name in ("unloaded", "overwritten"):
        models.scale(folder / f"{name}.onnx", 3)
    with Workers("--models", folder, "--data", tmp_path / "data", count=2) as server:
        server.post("/v2/repository/models/unloaded/unload")
        models.scale(folder / "never_loaded.onnx", 4)
        models.scale(folder / "overwritten.onnx", 5)
        server.factor_on_each("double")
        counted = server.metrics()["requests_total", "model", "double", "200", "1"]
        for number in (1, 0):
            server.replace_worker(number)
            assert server.metrics()["requests_total", "model", "double", "200", "1"] == counted
            assert [server.factor_on_each(name) for name in ("unloaded", "never_loaded")] == [{None}, {None}]
            assert server.factor_on_each("overwritten") == {5}


def test_while_the_owner_is_away_only_its_requests_get_a_503(tmp_path):
    with Workers("--models", fill(tmp_path / "models"), "--data", tmp_path / "data", count=2) as server:
        server.put("t", ONE)
        (tmp_path / "data").rename(tmp_path / "aside")
        (tmp_path / "data").touch()  # No successor can start.
        server.kill_worker(0)
        assert server.op("sum", x="@t").is_error(503, "overloaded", "restarting")
        assert server.put("u", ONE).is_error(503, "overloaded")
        assert (server.op("sum", x="@file").out, server.factor_on_each("double")) == (6, {2})
        assert server.metrics()["memory_used_bytes",] == 0
        (tmp_path / "data").unlink()
        (tmp_path / "aside").rename(tmp_path / "data")
        wait_until(lambda: server.op("sum", x="@t").status == 200)


@pytest.mark.thorough
def test_no_acknowledged_write_is_lost_or_doubled_while_workers_are_killed(tmp_path):
    done = threading.Event()

    def count_up(row):
        with Client(server.url, retries=100) as client:
            counts = client.tensor("counts")
            sent = 0
            while not done.is_set():
                counts.scatter_nd_add_([[row]], [1])
                sent += 1
            return sent

    with Workers("--data", tmp_path) as server, ThreadPoolExecutor(6) as threads:
        server.put("counts", np.zeros(6, np.int64))
        callers = [threads.submit(count_up, row) for row in range(6)]
        try:
            for number in (0, 1, 0, 2):
                before = server.fetch("counts").sum()
                wait_until(lambda before=before: server.fetch("counts").sum() > before + 50)
                server.replace_worker(number)
        finally:
            done.set()
        assert [caller.result() for caller in callers] == server.fetch("counts").tolist()


def test_without_data_the_owners_death_stops_the_server():
    with Workers(count=2) as server:
        other = server.pid(1)
        os.kill(server.pid(0), signal.SIGKILL)
        assert server.process.wait(60) == 1
        assert "--data" in server.log
        assert not is_running(other)


def test_all_end_if_their_parent_is_killed():
    with Workers(count=2) as server:
        server.kill()
        wait_until(lambda: not any(is_running(server.pid(number)) for number in (0, 1)))


def test_it_finishes_the_uploads_that_any_worker_accepted(tmp_path):
    body = npy(np.arange(10**6))
    with Workers("--data", tmp_path, count=2) as server, ExitStack() as stack:
        starts = [head("PUT", f"/v2/tensors/{name}", content_length=len(body)) + body[:99_999] for name in "ab"]
        uploads = [stack.enter_context(server.socket(start)) for start in starts]
        server.wait_for("requests_in_flight", 2)
        server.process.terminate()
        wait_until(lambda: {server.get("/v2/health/ready").status for _ in range(2)} == {503})
        for upload in uploads:
            upload.sendall(body[99_999:])
            assert read_reply(upload).status == 200
        assert server.process.wait(60) == 0


def test_polling_changes_every_worker(tmp_path):
    models.scale(tmp_path / "m.onnx", 2)
    with Workers("--models", tmp_path, "--poll-seconds", 0.1, count=2) as server:
        models.scale(tmp_path / "m.onnx", 3)
        wait_until(lambda: server.factor_on_each("m") == {3})


def test_a_wrong_start_is_reported_once(three, tmp_path):
    (tmp_path / "FORMAT").write_text("nonsense")
    done = run_cli("serve", "--workers", 3, "--port", 0, "--data", tmp_path)
    assert (done.returncode, done.stderr.count("cannot start")) == (1, 1)
    for flag, port in (("--port", three.port), ("--grpc-port", three.grpc_address.partition(":")[2])):
        done = run_cli("serve", "--workers", 2, "--port", 0, flag, port)
        assert (done.returncode, "cannot listen" in done.stderr) == (1, True)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.thorough
def test_tls(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    x = np.arange(10**6)
    with Workers("--ssl-certfile", certificate, "--ssl-keyfile", key, count=2) as server:
        for _ in range(2):
            with Client(f"https://{server.address}") as client:
                np.testing.assert_array_equal(client.put("x", x).numpy(), x)


@pytest.mark.skipif(not shutil.which("g++"), reason="the emulated GPU needs g++")
@pytest.mark.thorough
def test_with_a_gpu_only_the_owner_has_the_card_and_the_models(tmp_path):
    command = [sys.executable, "-m", "tools.emulated_cuda"]
    flags = "--backend", "cuda", "--models", fill(tmp_path), "--grpc-port", 0
    with Workers(*flags, count=2, command=command) as server:
        assert server.log.count("loaded version 1 of model 'double'") == 1
        assert server.factor_on_each("double") == {2}
        for reply in server.on_each(lambda: server.op("sum", x="@file")):
            assert (reply.out, reply.headers["opserve-backend"]) == (6, "cuda")
        assert all("double" in names for names in server.on_each(lambda: server.get("/v2/models").json["models"]))
        assert server.on_each(lambda: server.get("/v2/health/ready").status) == [200, 200]
