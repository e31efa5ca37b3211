"""The `client` through which a Python model calls its own server."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.service.test_batching import counts
from tests.support import models
from tests.support.python_models import write_model
from tests.support.server import InProcess, model_step, step, wait_until

X = np.float32([1, 2])
WRITER = {"Authorization": "Bearer writer"}


def calling(folder, body, **options):
    write_model(folder, body, "x, client", **options)


def test_it_has_the_sdks_methods_and_the_callers_rights(tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    body = """
        doubled = client.lazy_infer("double", {"x": client.add(x, 1)})["y"].numpy()
        table = client.create_table("t", {"v": ("FP32", [])})
        table.upsert([1, 2], {"v": doubled})
        return {"y": client.put("kept", table.lookup([2, 1])["columns"]["v"]).numpy()}
    """
    calling(tmp_path / "m", body)
    with InProcess(models=tmp_path, allow_code=True, api_key="writer", read_key="reader", headers=WRITER) as server:
        server._headers = {"Authorization": "Bearer reader"}
        assert server.infer("m", x=X).is_error(403, "forbidden", "read key")
        server._headers = WRITER
        assert server.infer("m", x=X).outputs["y"].tolist() == server.fetch("kept").tolist() == [6, 4]


def test_its_calls_join_other_callers_batches_and_have_the_callers_deadline(tmp_path):
    models.scale(tmp_path / "double.onnx", 2)
    models.settings(tmp_path / "double.onnx", max_batch_size=4, max_delay_ms=60_000)
    calling(tmp_path / "m", "return client.infer('double', {'x': x})", max_batch_size=4)
    with InProcess(models=tmp_path, allow_code=True) as server, ThreadPoolExecutor(2) as callers:
        assert "since it takes client" in server.client.list_models()[1]["reason"]
        replies = callers.map(lambda name: server.infer(name, x=X).outputs["y"].tolist(), ["m", "double"])
        assert (list(replies), counts(server, "double").tolist()) == ([[2, 4]] * 2, [4, 1])
        assert server.infer("m", x=X, timeout=200_000).is_error(504, "timeout")
        server.wait_for("requests_queued", 0)
        assert server.infer("m", x=np.tile(X, 2)).status == 200


def test_a_client_that_is_kept_is_of_no_use_to_the_next_caller(tmp_path):
    calling(tmp_path / "m", "kept.append(client)\nreturn {'y': kept[0].add(x, 1)}", top="kept = []")
    with InProcess(models=tmp_path, allow_code=True) as server:
        assert server.infer("m", x=X).status == 200
        assert server.infer("m", x=X).is_error(504, "timeout", "has ended")


def test_a_cycle_is_an_error_even_between_two_requests(tmp_path):
    calling(tmp_path / "own", "return client.infer('own', {'x': x})")
    for name, other in ("ab", "ba"):
        body = f"""
            if x[0] < 0:
                return {{"y": x}}
            client.put("{name}", x)
            while len(client.list_tensors()) < 2:
                time.sleep(0.01)
            return client.infer("{other}", {{"x": -x}})
        """
        calling(tmp_path / name, body)
    with InProcess(models=tmp_path, allow_code=True) as server, ThreadPoolExecutor(2) as callers:
        assert server.infer("own", x=X).is_error(400, "unsupported", "cycle")
        first, second = sorted(callers.map(lambda name: server.infer(name, x=X), "ab"), key=lambda reply: reply.status)
        assert first.outputs["y"].tolist() == [-1, -2]
        assert second.is_error(400, "unsupported", "cycle")


def test_nested_calls_under_load_all_end(tmp_path):
    models.scale(tmp_path / "m3.onnx", 2)
    for depth in range(3):
        calling(tmp_path / f"m{depth}", f"client.put('t', x)\nreturn client.infer('m{depth + 1}', {{'x': x + 1}})")
    with InProcess(models=tmp_path, allow_code=True, threads=1) as server, ThreadPoolExecutor(24) as callers:
        got = callers.map(lambda at: server.infer(f"m{at % 3}", x=X).outputs["y"][0], range(96))
        assert list(got) == [8, 6, 4] * 32
        wait_until(lambda: server.metrics()["memory_request_bytes",] == 0)


@pytest.fixture
def writing(tmp_path):
    calling(tmp_path / "m", "client.put('t', x + 10)\nreturn {'y': x}")
    np.save(tmp_path / "fixed.npy", X)
    with InProcess(models=tmp_path, allow_code=True) as server:
        server.put("t", X)
        yield server


def test_no_lock_is_held_for_it(writing):
    assert writing.infer("m", x="@t").is_error(400, "unsupported", "@t")
    assert writing.pipeline([model_step("m", "m", x="@t")], {"out": "$m"}).is_error(400, "unsupported", "@t")
    steps = [model_step("m", "m", x="@fixed"), step("stored", "multiply", x="$m", y="@fixed", out="@t")]
    assert writing.pipeline(steps).status == 200
    assert writing.fetch("t").tolist() == [1, 4]
