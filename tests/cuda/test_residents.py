"""Resident tensors and keyed tables on `cuda`. Their copies follow every write, and cost only its rows."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from examples import minilm
from tests.support.documents import DocumentModel
from tests.support.server import Server, json_tensor, step, wait_until
from tests.support.tables import Remote

COLUMNS = {
    "vector": {"datatype": "FP16", "shape": [12]},
    "place": {"datatype": "FP64", "shape": [2]},
    "year": {"datatype": "INT32", "shape": []},
    "is_new": {"datatype": "BOOL", "shape": []},
}


def copied(server):
    return server.metrics()["device_copied_bytes_total",]


@pytest.fixture(params=["in memory", "on disk"])
def flags(request, tmp_path):
    return ["--data", tmp_path / "data"] if request.param == "on disk" else []


def test_a_write_sends_the_card_only_its_rows(card_server, flags):
    x = np.arange(6000, dtype=np.float32).reshape(100, 6, 10)
    with card_server(*flags) as server:

        def cost_of_reading():
            before = copied(server)
            np.testing.assert_array_equal(server.op("add", x="@x", y=0, backend="cuda").out, x)
            return copied(server) - before

        server.put("x", x)
        assert [cost_of_reading(), cost_of_reading()] == [x.nbytes, 0]
        for op, index in (("update", [[-1], [3], [-1]]), ("add", [[3, 2]]), ("add", [[7, 0, 1], [7, 0, 1]])):
            at = tuple(np.array(index).T)
            server.op(f"scatter_nd_{op}_", x="@x", index=np.array(index), updates=np.ones_like(x[at]))
            x.__setitem__(at, 1) if op == "update" else np.add.at(x, at, 1)
        assert [cost_of_reading(), cost_of_reading()] == [4 * (2 * 60 + 10 + 1), 0]
        server.put("x", x := x[:50] + 1)
        assert (cost_of_reading(), server.metrics()["device_resident_bytes",]) == (x.nbytes, x.nbytes)
        server.delete("x")
        assert server.metrics()["device_resident_bytes",] == 0


def test_a_copy_that_cannot_be_patched_is_sent_whole(watched_server, tmp_path):
    x = np.zeros(1 << 21, np.int8)
    with watched_server(env={"SWITCHES": str(tmp_path)}) as server:

        def write_and_read(rows):
            server.op("scatter_nd_add_", x="@x", index=rows[:, None], updates=np.ones(rows.size, np.int8))
            x[rows] += 1
            before = copied(server)
            assert server.op("sum", x="@x").out == x.sum()
            return copied(server) - before

        server.put("x", x)
        assert [write_and_read(np.arange(3)), write_and_read(np.arange(3))] == [x.nbytes, 3]
        assert write_and_read(np.arange(1 << 20)) == x.nbytes  # Notes of so many rows would take too much memory.
        (tmp_path / "no-PutRows").touch()
        assert write_and_read(np.arange(3)) == x.nbytes


def assert_same_on_native(table, verb, **arguments):
    on_cuda, on_native = (table.verb(verb, backend=backend, **arguments) for backend in (None, "native"))
    assert on_cuda.status == on_native.status
    if on_native.status != 200:
        assert on_cuda.body == on_native.body
        return on_cuda
    assert (list(on_cuda.outputs), on_native.headers["Opserve-Backend"]) == (list(on_native.outputs), "native")
    for output, expected in on_native.outputs.items():
        np.testing.assert_array_equal(on_cuda.outputs[output], expected, strict=True)
    return on_cuda


@pytest.mark.parametrize("key_type", ["INT64", "UINT64"])
def test_a_table_answers_as_on_native_across_writes(card_server, flags, key_type):
    rng = np.random.default_rng(0)
    universe = rng.integers(0, 2**64, 1500, np.uint64).astype(key_type.lower())

    def keys(count):
        return rng.choice(universe, count)

    def vectors(count):
        return rng.integers(-2, 3, (count, 12)).astype(np.float16)

    with card_server(*flags) as server:
        table = Remote(server, "docs", COLUMNS, key_datatype=key_type)
        for turn in range(14):
            filters = [["year", ">=", 2005], ["is_new", "==", True]], [["year", "not in", [2001, 2007]]], []
            search = {"queries": vectors(3), "filter": filters[turn % 3], "metric": ("dot", "l2")[turn % 2]}
            replies = [
                assert_same_on_native(table, "search", k=(5, 40, 300)[turn % 5 % 3], columns=["year"], **search),
                assert_same_on_native(table, "search", column="place", queries=np.array([0.5, 2.0]), k=3),
                assert_same_on_native(table, "lookup", keys=keys(20).reshape(4, 5), missing="zero"),
                assert_same_on_native(table, "bag", keys=keys(60).reshape(4, 15), column="vector", missing="skip"),
            ]
            assert turn == 0 or {reply.headers["Opserve-Backend"] for reply in replies} == {"cuda"}
            assert_same_on_native(table, "lookup", keys=keys(20))
            count = int(rng.choice([1, 30, 600])) if turn else 100
            values = {"vector": vectors(count), "year": rng.integers(2000, 2010, count)}
            values |= {"is_new": rng.random(count) < 0.7, "place": rng.integers(0, 50, (count, 2)) / 4}
            assert table.verb("upsert", values, keys=keys(count)).status == 200
            assert table.verb("add", {"vector": vectors(9)}, keys=keys(9)).status == 200
            assert table.verb("delete", keys=keys(int(rng.choice([0, 1, 200])))).status == 200
        assert table.verb("delete", keys=keys(1), backend="cuda").is_error(400, "unsupported", "on the host")


def test_a_growing_column_is_not_sent_again(card_server):
    with card_server() as server:
        table = Remote(server, "docs", {"v": {"datatype": "FP32", "shape": [4]}})
        for first in range(0, 1000, 50):
            keys = np.arange(first, first + 50)
            table.verb("upsert", {"v": np.float32(keys)[:, None].repeat(4, 1)}, keys=keys)
            assert table.verb("lookup", keys=np.array([1, first + 49])).outputs["columns.v"][:, 0].tolist() == [
                1,
                first + 49,
            ]
        assert copied(server) == 1000 * 16


def test_waiting_searches_share_a_pass_and_each_gets_its_own_answer(watched_server, tmp_path):
    rng = np.random.default_rng(0)
    rows, keys = rng.integers(-9, 10, (8192, 64)).astype(np.float32), np.arange(8192)[::-1] * 3
    with watched_server(env={"SWITCHES": str(tmp_path)}) as server, ThreadPoolExecutor(8) as callers:
        table = Remote(server, "t", {"v": {"datatype": "FP32", "shape": [64]}})
        table.verb("upsert", {"v": rows}, keys=keys.copy())

        def search(at, **options):
            conditions = [["key", "<", 3000 * at]] if at % 2 else []
            return table.found(rows[at : at + 1 + at % 3], k=3 + at, filter=conditions, **options)

        (tmp_path / "hold").touch()
        answers = [callers.submit(search, 0)]
        wait_until(lambda: "gpu pass" in server.log)
        answers += [callers.submit(search, at) for at in range(1, 8)]
        server.wait_for("requests_queued", 7)
        (tmp_path / "hold").unlink()
        assert [answer.result() for answer in answers] == [search(at, backend="native") for at in range(8)]
        assert re.findall(r"gpu pass (\d+)", server.log) == ["1", "7"]


@pytest.mark.download
@pytest.mark.usefixtures("minilm_is_at_hand")
@pytest.mark.thorough
def test_a_filtered_search_of_real_embeddings_equals_natives_across_writes(card_server, tmp_path):
    times = ["At dawn", "Last week", "In 1998", "After the storm", "Every Sunday", "Much later", "Today", "By night"]
    places = ["in Lisbon", "at home", "by the river", "on the radio", "in the valley", "downtown", "abroad", "at sea"]
    texts = [f"{time}, {place}: {each}" for time in times for place in places for each in minilm.SENTENCES]
    texts += [
        f"{first} {second} {time}." for first in minilm.SENTENCES for second in minilm.SENTENCES for time in times
    ]
    keys, years = np.arange(len(texts)) * 11, 2000 + np.arange(len(texts)) % 7
    folder = minilm.import_minilm(str(tmp_path))
    with card_server("--models", folder) as cuda, Server() as native:

        def embed(sentences):
            reply = cuda.post("/v2/models/minilm/infer", {"inputs": [json_tensor("text", sentences, "BYTES")]})
            assert "cuda" in reply.headers["Opserve-Backend"].split(",")
            return reply.outputs["embedding"]

        vectors = np.concatenate([embed(texts[at : at + 96]) for at in range(0, len(texts), 96)])
        queries = embed(minilm.QUERIES)
        columns = {"vector": {"datatype": "FP32", "shape": [384]}, "year": {"datatype": "INT32", "shape": []}}
        tables = [Remote(server, "docs", columns) for server in (cuda, native)]

        def best_after(verb, values=None, **arguments):
            for table in tables:
                assert table.verb(verb, values, **arguments).status == 200
            search = {"queries": queries, "k": 5, "metric": "cosine", "filter": [["year", ">=", 2003]]}
            got, expected = (table.verb("search", **search) for table in tables)
            assert got.headers["Opserve-Backend"] == "cuda"
            for output in ("keys", "scores"):
                np.testing.assert_array_equal(got.outputs[output], expected.outputs[output])
            return got.outputs["keys"]

        best_after("upsert", {"vector": vectors[:500], "year": years[:500]}, keys=keys[:500])
        best = best_after("upsert", {"vector": vectors[500:], "year": years[500:]}, keys=keys[500:])
        assert "dough" in texts[best[0, 0] // 11]
        assert best_after("delete", keys=best[:, 0].copy())[:, 0].tolist() == best[:, 1].tolist()
        assert best_after("upsert", {"year": 1990}, keys=best[:, 1].copy())[:, 0].tolist() == best[:, 2].tolist()
        assert best_after("upsert", {"vector": queries[:1], "year": 2020}, keys=np.array([5]))[0, 0] == 5

        steps = [
            {"name": "asked", "model": "minilm", "args": {"text": "$text"}},
            {"table": "docs", **step("hits", "search", queries="$asked.embedding", k=1, metric="cosine")},
        ]
        document = {"steps": steps, "outputs": {"keys": "$hits.keys"}}
        inputs = [json_tensor("text", minilm.QUERIES[:1], "BYTES")]
        assert cuda.post("/v2/pipeline", {"pipeline": document, "inputs": inputs}).outputs["keys"].tolist() == [[5]]


def test_texts_dates_and_nulls_beside_columns_on_the_card(card_server):
    model = DocumentModel(3)
    with card_server() as server:
        table = model.create(server, "t")
        for _ in range(42):
            model.write(table)
            if model.writes % 3 == 0:
                model.check_reads(table)
        reply = table.verb("search", queries=[1, 0, 0], filter=[["text", ">", "a"]], backend="cuda")
        assert reply.json["parameters"]["backend"] == "cuda"
