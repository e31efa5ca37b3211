"""Reaches keyed tables over plain HTTP, and models one as a dict."""

import numpy as np

from tests.support.server import binary_request

DOCS = {"vector": {"datatype": "FP32", "shape": [2]}, "year": {"datatype": "INT32", "shape": []}}


class Remote:
    def __init__(self, server, name, columns=None, **members):
        self.server, self.name, self.path = server, name, f"/v2/tables/{name}"
        if columns is not None:
            reply = server.send("PUT", self.path, {"columns": columns, **members})
            assert reply.status == 200, reply.body

    def verb(self, verb, values=None, headers=None, **arguments):
        arguments |= {f"columns.{name}": each for name, each in (values or {}).items()}
        inputs = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        body, framing = binary_request(inputs, {name: arguments[name] for name in arguments.keys() - inputs.keys()})
        return self.server.post(f"{self.path}/{verb}", body, framing | (headers or {}))

    def found(self, queries, **arguments):
        return self.verb("search", queries=np.float32(queries), **arguments).outputs["keys"].tolist()

    def contents(self):
        return as_dict(self.server.get(f"{self.path}/rows").outputs)


def as_dict(outputs):
    """Return a download as {key: {column: value}}."""
    columns = {name.removeprefix("columns."): each.tolist() for name, each in outputs.items() if name != "keys"}
    rows = {key: {name: columns[name][at] for name in columns} for at, key in enumerate(outputs["keys"].tolist())}
    assert len(rows) == len(outputs["keys"])
    return rows


def docs_table(server, name):
    """Five documents, whose dot products with [1, 0] are 5, 4, 4, 2 and 1 for the keys 50, 41, 40, 20 and 10."""
    table = Remote(server, name, DOCS)
    values = {
        "vector": np.float32([[4, 1], [1, 0], [5, 5], [4, 0], [2, -1]]),
        "year": np.int32([2021, 1990, 2019, 2024, 2020]),
    }
    assert table.verb("upsert", values, keys=np.array([41, 10, 50, 40, 20])).status == 200
    return table
