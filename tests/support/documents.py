"""A table of texts, tags, dates and nulls, reached as plain JSON, and a dict that models it in plain Python."""

import json
import operator
import random
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

SCHEMA = {
    "vector": {"datatype": "FP16", "shape": [3]},
    "text": {"datatype": "BYTES"},
    "tags": {"datatype": "BYTES", "shape": [-1]},
    "seen": {"datatype": "TIMESTAMP"},
    "stars": {"datatype": "INT32", "nullable": True},
    "note": {"datatype": "BYTES", "nullable": True},
    "filler": {"datatype": "BYTES"},
}
ADDED = {"due date": {"datatype": "TIMESTAMP", "nullable": True}, "a.b/c": {"datatype": "BYTES", "shape": [-1]}}
WORDS = ["", "a", "ab", "a,b", "$a", "@a", "A", "é", "😀", "\uffff", '"', '","', "]", "\\", "a\0", "\n", "null", "1"]
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MOMENTS = [EPOCH + timedelta(days=days, microseconds=days % 7) for days in (-700_000, -1, 0, 1, 20_000, 2_900_000)]
COMPARISONS = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le}
COMPARISONS |= {">": operator.gt, ">=": operator.ge}
TESTS = COMPARISONS | {
    "in": lambda value, members: value in members,
    "not in": lambda value, others: value not in others,
}
TESTS |= {"contains": operator.contains, "starts with": str.startswith}


def iso(moment):
    return moment.isoformat(timespec="microseconds").replace("+00:00", "Z")


def empty_value(column):
    if column.get("nullable"):
        return None
    if column["datatype"] == "BYTES":
        return [] if column.get("shape") else ""
    return iso(EPOCH) if column["datatype"] == "TIMESTAMP" else [0, 0, 0]


def passes(record, member):
    """Python orders text by code point, which is the order of its UTF-8, and these dates' texts as the dates."""
    if isinstance(member, dict):
        [(kind, inner)] = member.items()
        if kind == "not":
            return not passes(record, inner)
        return {"any": any, "all": all}[kind](passes(record, each) for each in inner)
    column, word, *value = member
    if word == "is null":
        return record[column] is None
    return record[column] is not None and TESTS[word](record[column], *value)


class Documents:
    def __init__(self, server, name, **schema):
        self.server = server
        self.path = f"/v2/tables/{name}"
        if schema:
            reply = server.send("PUT", self.path, schema)
            assert reply.status == 200, reply.body

    def verb(self, verb, headers=None, **parameters):
        return self.server.post(f"{self.path}/{verb}", {"inputs": [], "parameters": parameters}, headers)

    def read(self, verb, **parameters):
        reply = self.verb(verb, **parameters)
        assert reply.status == 200, reply.body
        return {output["name"]: output["data"] for output in reply.json["outputs"]}

    def upsert(self, records, query="", headers=None):
        return self.server.post(f"{self.path}/records{query}", {"records": records}, headers)

    def records(self, **options):
        """Return the records of every page."""
        found = []
        while True:
            reply = self.server.get(f"{self.path}/records?{urlencode(options)}")
            assert reply.status == 200, reply.body
            found += reply.json["records"]
            if reply.json["next"] is None:
                return found
            options["after"] = reply.json["next"]


class DocumentModel:
    def __init__(self, seed, key_datatype="BYTES"):
        self.random = random.Random(seed)
        self.schema = dict(SCHEMA)
        self.rows = {}
        self.writes = 0
        self.key_datatype = key_datatype
        self.keys = [first + second for first in WORDS for second in WORDS[:9]]
        if key_datatype != "BYTES":
            self.keys = [-(2**63), 2**63 - 1, *range(-50, 50)]

    def create(self, server, name):
        return Documents(server, name, columns=SCHEMA, key_datatype=self.key_datatype)

    def value(self, name):
        pick = self.random.choice
        column = self.schema.get(name)
        if name == "key":
            return pick(self.keys)
        if name == "filler":  # This makes the log grow fast enough for checkpoints.
            return pick(WORDS[1:]) * pick([1, 30_000, 60_000])
        if name == "vector":
            return [pick([-1, 0, 1, 2]) for _ in range(3)]
        if column.get("shape"):
            return self.random.choices(WORDS, k=pick([0, 1, 3]))
        return {"BYTES": pick(WORDS), "TIMESTAMP": iso(pick(MOMENTS)), "INT32": pick([0, 1, 5])}[column["datatype"]]

    def record(self, names):
        record = {"key": self.value("key")}
        for name in names:
            if self.random.random() < 0.9:
                is_null = self.schema[name].get("nullable") and self.random.random() < 0.3
                record[name] = None if is_null else self.value(name)
        return record

    def member(self, depth=0):
        pick = self.random.choice
        if depth < 2 and self.random.random() < 0.4:
            kind = pick(["any", "all", "not"])
            inner = [self.member(depth + 1) for _ in range(pick([1, 2, 3]))]
            return {kind: inner[0] if kind == "not" else inner}
        name = pick(["key", *(name for name in self.schema if name not in ("vector", "filler"))])
        column = self.schema.get(name, {"datatype": self.key_datatype})
        if column.get("shape"):
            return [name, "contains", pick(WORDS)]
        word = pick([*COMPARISONS, "in", "not in", "is null", *["starts with"] * (column["datatype"] == "BYTES")])
        if word == "is null":
            return [name, word]
        return [name, word, [self.value(name) for _ in range(pick([0, 3]))] if "in" in word else self.value(name)]

    def random_write(self):
        pick = self.random.choice
        self.writes += 1
        headers = {"Idempotency-Key": f"{id(self)} {self.writes}"}
        kind = pick(["records"] * 5 + ["skipping", "keys", "filter"])
        if self.writes % 40 == 0:
            return "columns", dict([pick([*ADDED.items()])]), headers
        if kind == "keys":
            return kind, self.random.choices(self.keys, k=pick([1, 30])), headers
        if kind == "filter":
            return kind, [self.member(), self.member()], headers
        names = [name for name in self.schema if self.random.random() < 0.7]
        return kind, [self.record(names) for _ in range(pick([0, 1, 7, 60]))], headers

    def send(self, table, kind, given, headers):
        if kind == "columns":
            reply = table.server.send("PATCH", table.path, {"columns": given})
        elif kind in ("keys", "filter"):
            reply = table.verb("delete", headers, **{kind: given})
        else:
            reply = table.upsert(given, "?if_absent=skip" if kind == "skipping" else "", headers)
        assert reply.status == 200, reply.body

    def apply(self, kind, given, headers):
        if kind == "columns":
            self.schema |= given
            self.rows = {key: self._blank(key) | row for key, row in self.rows.items()}
        elif kind in ("keys", "filter"):
            for key in given if kind == "keys" else [row["key"] for row in self.passing(given)]:
                self.rows.pop(key, None)
        else:
            for record in given:
                key = record["key"]
                if key in self.rows or kind == "records":
                    self.rows[key] = self.rows.get(key, self._blank(key)) | record

    def write(self, table):
        write = self.random_write()
        self.send(table, *write)
        self.apply(*write)

    def _blank(self, key):
        return {"key": key} | {name: empty_value(column) for name, column in self.schema.items()}

    def passing(self, members):
        return [row for _, row in sorted(self.rows.items()) if passes(row, {"all": members})]

    def check_reads(self, table):
        pick = self.random.choice
        members = [self.member() for _ in range(pick([0, 1, 1, 2]))]
        passing = self.passing(members)
        assert table.read("count", filter=members)["count"] == [len(passing)], members
        names = [name for name in self.schema if name != "filler"]
        found = table.records(filter=json.dumps(members), columns=",".join(names), limit=pick([37, 1000]))
        assert found == [{name: row[name] for name in ("key", *names)} for row in passing], members

        query = self.value("vector")
        k = pick([1, 4, 300])
        scores = {row["key"]: sum(map(operator.mul, row["vector"], query)) for row in passing}
        best = sorted(scores, key=lambda key: (-scores[key], key))[:k]
        hits = table.read("search", queries=query, k=k, filter=members, columns=["text", "stars"])
        assert hits["keys"] == best, members
        assert hits["scores"] == [scores[key] for key in best]
        assert hits["columns.text"] == [self.rows[key]["text"] for key in best]
        assert hits["valid.stars"] == [self.rows[key]["stars"] is not None for key in best]

        keys = self.random.choices(self.keys, k=5)
        rows = [self.rows.get(key, self._blank(key)) for key in keys]
        found = table.read("lookup", keys=keys, missing="zero", columns=["tags", "note"])
        assert found["found"] == [key in self.rows for key in keys]
        assert [json.loads(each) for each in found["columns.tags"]] == [row["tags"] for row in rows]
        assert found["columns.note"] == [row["note"] or "" for row in rows]
        assert found["valid.note"] == [row["note"] is not None for row in rows]
