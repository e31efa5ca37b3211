"""Keyed tables through both clients."""

import numpy as np
import pytest

from opserve_client import Client, ConflictError, InvalidArgumentError, NotFoundError, save_pipeline
from tests.support.server import InProcess

COLUMNS = {"vector": (np.float16, [2]), "year": ("INT32", [])}


@pytest.fixture
def docs(client, name, done):
    table = client.create_table(name, COLUMNS)
    done(table.upsert(range(1, 4), {"vector": [[1, 0], [2, 0.5], [3, 0]], "year": [2019, 2020, 2021]}))
    return table


def test_verbs(client, docs, done):
    assert (docs.columns, docs.key_datatype) == ({"vector": ("FP16", [2]), "year": ("INT32", [])}, "INT64")
    version = docs.version
    assert done(docs.add([3, 2**62], {"year": 1}, if_version=version)).version == version + 1
    with pytest.raises(ConflictError):
        done(docs.delete([1], if_version=version))
    done(docs.delete({1}))
    assert done(client.table(docs.name).count()) == 3
    assert [each["rows"] for each in client.list_tables() if each["name"] == docs.name] == [3]
    found = done(docs.lookup([[3, 1]], missing="zero"))
    assert (found["found"].tolist(), found["columns"]["year"].tolist()) == ([[True, False]], [[2022, 0]])
    assert done(docs.bag([2, 3], [0], [2, 1])).tolist() == [[7, 1]]
    hits = done(docs.search([1, 0], k=2, filter=[("year", ">=", np.int32(2020))], columns=["year"]))
    assert (hits["keys"].tolist(), hits["scores"].tolist(), hits["columns"]["year"].tolist()) == (
        [3, 2],
        [3, 2],
        [2022, 2020],
    )
    rows = done(docs.rows())
    assert dict(zip(rows["keys"].tolist(), rows["columns"]["year"].tolist(), strict=True)) == {
        2: 2020,
        3: 2022,
        2**62: 1,
    }
    done(docs.drop())
    with pytest.raises(NotFoundError):
        done(docs.count())


def test_a_filter_takes_lists_arrays_and_handles(client, docs, done):
    resident = client.put(docs.name, np.array([1, 3]))
    for members in ([1, 3], {1, 3}, np.array([1, 3]), resident, resident + 0, client.lazy([1, 3])):
        assert done(docs.search([[1, 0]], filter=[("key", "in", members)]))["keys"].tolist() == [[3, 1]]
    with pytest.raises(InvalidArgumentError, match=r"filter\[0\]"):
        done(docs.search([1, 0], filter=("key", "in", [1])))


def test_lazy_verbs_are_steps(client, docs, done):
    own = docs.lazy.lookup([2])["columns"]
    hits = docs.lazy.search(own["vector"], filter=[("year", "!=", own["year"])], columns=["year"])
    written = docs.lazy.upsert(hits["keys"], {"year": hits["columns"]["year"] + 10})
    version, best = client.fetch(written, hits["scores"].max())
    assert (version, best) == (docs.version + 1, 6)
    done(docs.upsert([9], {"vector": docs.lazy.bag([[1, 3]])}))
    assert docs.version == version + 1
    found = done(docs.lookup([1, 2, 9]))["columns"]
    assert (found["year"].tolist(), found["vector"][2].tolist()) == ([2029, 2020, 0], [4, 0])


def test_saved_pipelines_write_and_search(tmp_path):
    with InProcess(models=tmp_path) as server, Client(server.url) as client:
        docs = client.create_table("docs", COLUMNS, "uint64")
        keys, vectors = client.placeholder("keys", "UINT64", [-1]), client.placeholder("vectors", "FP32", [-1, 2])
        save_pipeline(tmp_path / "put.pipeline.json", {"version": docs.lazy.upsert(keys, {"vector": vectors})})
        hits = docs.lazy.search(vectors, metric="l2", filter=[("key", "not in", keys), ("key", "in", np.array([1, 2]))])
        save_pipeline(tmp_path / "find.pipeline.json", {"keys": hits["keys"]})
        for model in ("put", "find"):
            client.load_model(model)
        client.infer("put", {"keys": np.uint64([1, 2, 2**64 - 1]), "vectors": np.eye(3, 2, dtype=np.float32)})
        assert len(docs) == 3
        assert client.infer("find", {"keys": np.uint64([1]), "vectors": np.float32([[1, 0]])})["keys"].tolist() == [[2]]
