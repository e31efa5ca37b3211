"""A table of texts, tags, dates and nulls is held against a dict, through downloads, restarts and kills."""

import json
import threading
from contextlib import suppress

import pytest

from tests.support.documents import DocumentModel, Documents
from tests.support.server import Reply, Server
from tests.tables.test_against_a_dict import LOST


def write_during_a_download(table, model, count):
    """Begin a download, leave it unread while writes go on, and see that it has none of them."""
    before = dict(model.rows)
    connection = table.server.connect()
    connection.request("GET", f"{table.path}/rows")
    response = connection.getresponse()
    for _ in range(count):
        model.write(table)
        model.check_reads(table)
    outputs = Reply(response.status, response.headers, response.read()).outputs
    connection.close()
    keys = [key.decode() if isinstance(key, bytes) else key for key in outputs["keys"].tolist()]
    assert sorted(keys) == sorted(before)
    for at, key in enumerate(keys):
        row = before[key]
        assert outputs["columns.filler"][at].decode() == row["filler"]
        assert json.loads(outputs["columns.tags"][at]) == row["tags"]
        assert (outputs["columns.note"][at].decode() if outputs["valid.note"][at] else None) == row["note"]


@pytest.mark.parametrize("key_datatype", ["BYTES", "INT64"])
def test_documents_in_memory(server, name, key_datatype):
    model = DocumentModel(1, key_datatype)
    table = model.create(server, name)
    for _ in range(4):
        write_during_a_download(table, model, 25)
    assert table.records() == model.passing([])


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.thorough)])
def test_documents_through_restarts_kills_and_checkpoints(tmp_path, seed):
    model = DocumentModel(seed)
    unsure = None
    snapshots = set()
    for life in range(4):
        with Server("--data", tmp_path) as server:
            table = Documents(server, "t") if life else model.create(server, "t")
            if unsure is not None:  # It may have been made before the kill. Either way, it is now there once.
                model.send(table, *unsure)
                model.apply(*unsure)
            assert table.records(limit=50) == model.passing([])
            write_during_a_download(table, model, 10)
            for _ in range(70):
                model.write(table)
            unsure = None
            if life != 1:
                killer = threading.Timer(model.random.random() * 0.3, server.kill)
                killer.start()
                with suppress(*LOST):
                    while True:
                        unsure = model.random_write()
                        model.send(table, *unsure)
                        model.apply(*unsure)
                killer.join()
        snapshots |= {path.name for path in (tmp_path / "snapshots").iterdir()}
    assert len(snapshots) >= 3
