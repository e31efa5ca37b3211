"""A table's verbs as steps of pipelines, and as models for stock clients."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton

from tests.support import models
from tests.support.server import InProcess, Server, json_tensor, model_step, step
from tests.support.tables import docs_table


def verb(name, table, op, /, **args):
    return {"name": name, "table": table.name, "op": op, "args": args}


@pytest.fixture
def docs(server, name):
    return docs_table(server, name)


def test_steps_feed_a_search_and_read_its_columns(server, docs):
    steps = [
        verb("seen", docs, "lookup", keys="$ids"),
        step("newest", "max", x="$seen.columns.year"),
        verb("taste", docs, "bag", keys="$ids", offsets=[0], mode="mean"),
        verb(
            "hits",
            docs,
            "search",
            queries="$taste",
            k="$k",
            columns=["year"],
            filter=[["key", "not in", "$ids"], ["year", ">", "$newest"]],
        ),
        step("age", "subtract", x=2025, y="$hits.columns.year"),
    ]
    reply = server.pipeline(steps, {"keys": "$hits.keys", "age": "$age"}, ids=np.array([10, 20]), k=np.array(5))
    assert {name: each.tolist() for name, each in reply.outputs.items()} == {"keys": [[40, 41]], "age": [[1, 4]]}
    assert reply.json["parameters"]["versions"].startswith(f"_tables.{docs.name}:")


def test_the_last_step_writes_once_even_if_retried(server, docs):
    steps = [
        verb("old", docs, "lookup", keys=[10]),
        model_step("net", "double", x="$x"),
        step("rows", "reshape", x="$net.y", shape=[1, 2]),
        verb("write", docs, "add", keys=[10], columns={"vector": "$rows"}, **{"columns.year": "$old.columns.year"}),
    ]
    outputs, headers = {"version": "$write", "old": "$old.columns.year"}, {"Idempotency-Key": docs.name}
    first, again = (server.pipeline(steps, outputs, None, headers, x=np.float32([1, 2])) for _ in range(2))
    assert first.body == again.body
    assert (first.outputs["version"], first.outputs["old"]) == (server.get(docs.path).json["version"], [1990])
    assert docs.contents()[10] == {"vector": [3, 4], "year": 3980}


def test_what_a_pipeline_refuses(server, docs):
    before, erase, look = docs.contents(), verb("w", docs, "delete", keys=[10]), verb("r", docs, "lookup", keys=[10])
    for steps, outputs, words in [
        ([erase, look], {"out": "$r.found"}, "only the last step may write"),
        ([look, erase], {"out": "$r.columns.nope"}, "step 'r': there is no output 'columns.nope'"),
        ([look], {"out": "$r"}, "$r.found, $r.columns.NAME"),
        ([verb("r", docs, "search", queries=[1, 0], filter=[["year", "<", "$later"]])], {"out": "$r.keys"}, "$later"),
        ([verb("r", docs, "lookup", keys=[10], if_version=1)], {"out": "$r.found"}, "if_version"),
        ([verb("w", docs, "upsert", keys=[10], columns={"year": [0.5]})], None, "step 'w': columns.year"),
        ([{"name": "r", "table": docs.name, "model": "double"}], None, "has a table"),
    ]:
        assert server.pipeline(steps, outputs).is_invalid(words)
    assert server.pipeline([look | {"table": "absent"}], {"out": "$r.found"}).is_error(404, "not_found", "step 'r'")
    assert docs.contents() == before


def test_stock_clients_reach_verbs_and_saved_pipelines(tmp_path):
    inputs = [
        {"name": "query", "datatype": "FP32", "shape": [-1, 2]},
        {"name": "where", "datatype": "BYTES", "shape": [1]},
    ]
    steps = [model_step("hits", "_tables.my.docs.search", queries="$query", k=2, filter="$where")]
    (tmp_path / "find.pipeline.json").write_text(
        json.dumps({"inputs": inputs, "steps": steps, "outputs": {"keys": "$hits.keys"}})
    )
    with (
        Server("--models", tmp_path, "--grpc-port", 0) as server,
        triton.InferenceServerClient(server.grpc_address) as client,
    ):
        assert not client.is_model_ready("_tables.my.docs.search")
        docs_table(server, "my.docs")
        assert client.is_model_ready("_tables.my.docs.search")
        sent = [json_tensor("query", [[1, 0]]), json_tensor("where", ['[["year", "<", 2021]]'], "BYTES")]
        assert server.post("/v2/models/find/infer", {"inputs": sent}).outputs["keys"].tolist() == [[50, 20]]
        assert server.get("/v2/models/find").json["outputs"] == [
            {"name": "keys", "datatype": "INT64", "shape": [-1, -1]}
        ]

        keys = triton.InferInput("keys", [1], "INT64").set_data_from_numpy(np.array([3]))
        vectors = triton.InferInput("columns.vector", [1, 2], "FP32").set_data_from_numpy(np.float32([[9, 0]]))
        client.infer("_tables.my.docs.upsert", [keys, vectors])
        queries = triton.InferInput("queries", [1, 2], "FP32").set_data_from_numpy(np.float32([[1, 0]]))
        parameters = {"k": 2, "columns": "year", "filter": '[["key", "<", 45]]'}
        hits = client.infer("_tables.my.docs.search", [queries], parameters=parameters)
        assert (hits.as_numpy("keys").tolist(), hits.as_numpy("columns.year").tolist()) == ([[3, 40]], [[0, 2024]])
        described = client.get_model_metadata("_tables.my.docs.lookup")
        assert [(each.name, list(each.shape)) for each in described.outputs] == [
            ("columns.vector", [-1, 2]),
            ("columns.year", [-1]),
            ("found", [-1]),
        ]
        assert client.get_model_config("_tables.my.docs.bag").config.platform == "opserve_table"
        assert (
            client.get_inference_statistics("_tables.my.docs.search").model_stats[0].inference_stats.success.count == 1
        )


def test_a_model_that_leads_up_to_a_write_does_not_hold_the_table(tmp_path):
    """The model waits for a second caller to fill its batch, and meanwhile the table can be read and written."""
    models.scale(tmp_path / "pairs.onnx", 2)
    models.settings(tmp_path / "pairs.onnx", max_batch_size=4, max_delay_ms=60_000)
    with InProcess(models=tmp_path) as server, ThreadPoolExecutor() as callers:
        docs, x = docs_table(server, "docs"), np.float32([5, 0])
        steps = [model_step("net", "pairs", x="$x"), verb("w", docs, "upsert", keys=1, columns={"vector": "$net.y"})]
        assert docs.found([1, 0], k=1) == [50]
        waiting = callers.submit(server.pipeline, steps, x=x)
        server.wait_for("requests_queued", 1)
        version = docs.verb("delete", keys=50).version
        assert docs.found([1, 0], k=1) == [40]
        assert server.infer("pairs", x=x).status == 200
        assert (waiting.result().version, docs.found([1, 0], k=1)) == (version + 1, [1])
