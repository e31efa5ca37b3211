"""Makers of HTTP requests. Each returns a path, a body and headers."""

import gzip
import json
import re
import zlib

import numpy as np
from PIL import Image

from opserve_kernels._catalogue import OPS
from tests.fuzzing.changes import changed_bytes, changed_json
from tests.support.hub_folders import image_file
from tests.support.server import HEADER_LENGTH, binary_request, json_tensor, model_step, npy, step
from tests.support.tables import DOCS

X, IDS = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([2, 0, 1])
PIPELINE = {
    "format": 1,
    "inputs": [{"name": "x", "datatype": "INT64", "shape": [-1]}],
    "steps": [
        step("rows", "gather", x="@table", indices="$x", axis=0),
        step("bags", "segment_sum", data="$rows", segment_ids=[0, 0, 1], num_segments=2),
        step("flat", "reshape", x="$bags", shape=[-1]),
        model_step("net", "double", x="$flat"),
        step("best", "top_k", x="$net.y", k=2),
        step("kept", "add", x="$best.values", y=1, out="@kept"),
    ],
    "outputs": {"out": "$best.indices"},
}


def binary(rng):
    path, (body, headers) = rng.choice(
        [
            (
                "/v2/ops/gather",
                binary_request({"x": X, "indices": IDS}, {"axis": 0}, outputs=[{"name": "out"}], id="a"),
            ),
            ("/v2/tensors/sent", binary_request({"x": X}, {"timeout": 10**9})),
            ("/v2/models/double/infer", binary_request({"x": X[0]})),
        ]
    )
    length = int(headers[HEADER_LENGTH])
    header, tensors = changed_json(rng, json.loads(body[:length])), body[length:]
    length = rng.choice([len(header)] * 20 + [0, len(header) - 1, len(header) + 1, -1, "x", 2**70])
    return (
        path,
        changed_bytes(rng, header + tensors) if rng.random() < 0.3 else header + tensors,
        {HEADER_LENGTH: length},
    )


def json_only(rng):
    path, tensor = rng.choice(
        [
            ("/v2/ops/sum", json_tensor("x", X.tolist())),
            ("/v2/models/text/infer", json_tensor("a", ["b", "c"], "BYTES")),
        ]
    )
    return path, changed_json(rng, {"inputs": [tensor], "parameters": {"dims": [0], "keep_dim": True}}), {}


def npy_file(rng):
    file = npy(rng.choice([X, X.T, X.astype(">f4"), X[0, 0], X[:0], np.array(["ab", "c"])]))
    if rng.random() < 0.5:  # Keep the header's length true, so that the change reaches its parser.
        end = file.index(b"\n") + 1
        text = changed_bytes(rng, file[10:end].rstrip()) + b"\n"
        file = file[:8] + len(text).to_bytes(2, "little") + text + file[end:]
    else:
        file = changed_bytes(rng, file)
    return rng.choice(["/v2/ops/sum", "/v2/tensors/sent", "/v2/models/text/infer"]), file, {}


def form(rng):
    parts = ((b'"x"; filename="x.npy"', npy(X)), (b"indices", npy(IDS)), (b'"axis"', b"0"))
    body = b"".join(b"--edge\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n" % part for part in parts)
    kind = b"multipart/form-data; boundary=edge"
    kind = re.sub(rb"[\x00-\x1f\x7f]", b"", changed_bytes(rng, kind)).strip() if rng.random() < 0.2 else kind
    return "/v2/ops/gather", changed_bytes(rng, body + b"--edge--\r\n"), {"Content-Type": kind}


def pipeline(rng):
    document = json.loads(changed_json(rng, PIPELINE))
    headers = {"Idempotency-Key": str(rng.random())} if rng.random() < 0.3 else {}
    return (
        "/v2/pipeline",
        json.dumps({"inputs": [json_tensor("x", IDS.tolist(), "INT64")], "pipeline": document}),
        headers,
    )


def compressed(rng):
    coding, compress = rng.choice([("gzip", lambda data: gzip.compress(data, mtime=0)), ("deflate", zlib.compress)])
    return "/v2/ops/sum", changed_bytes(rng, compress(npy(X))), {"Content-Encoding": coding}


def v1(rng):
    path, body = rng.choice(
        [
            (
                "/v1/embeddings",
                {"model": "embedder", "input": ["cat", ""], "encoding_format": "float", "dimensions": 3},
            ),
            ("/v1/rerank", {"model": "ranker", "query": "a", "documents": ["cat", {"text": "b"}], "top_n": 1}),
        ]
    )
    text = changed_json(rng, body)
    return path, changed_bytes(rng, text) if rng.random() < 0.3 else text, {}


def image(rng):
    kind, mode = rng.choice([("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "P"), ("PNG", "LA"), ("WEBP", "RGBA")])
    picture, exif = Image.frombytes("RGB", (9, 5), rng.randbytes(135)).convert(mode), Image.Exif()
    exif[0x0112] = rng.randrange(10)
    file = changed_bytes(rng, image_file(picture, kind, exif=exif, progressive=rng.random() < 0.5))
    return rng.choice(["/v2/models/colours/infer", "/v2/ops/decode_image?size=3,4&fit=pad"]), file, {}


def op_example(rng):
    op = rng.choice([*OPS.values()])
    document = {"steps": [step("only", op.name, **op.example)], "outputs": {"out": f"$only.{op.outputs[0]}"}}
    document["steps"][0]["args"] = json.loads(
        changed_json(rng, {each.name: None for each in op.parameters} | op.example)
    )
    return "/v2/pipeline", json.dumps({"pipeline": document}), {}


def table_schema(rng):
    return f"/v2/tables/made{rng.randrange(200)}", changed_json(rng, {"columns": DOCS, "key_datatype": "UINT64"}), {}


def table_verb(rng):
    conditions = [["year", ">=", 0], ["key", "not in", [1, 2]], ["year", "<", "$limit"]]
    verb, arguments = rng.choice(
        [
            ("upsert", {"keys": [1, 10], "columns": {"vector": [[1, 2], [3, 4]], "year": 7}}),
            ("add", {"keys": "$limit", "columns.year": [1], "if_version": None}),
            ("delete", {"keys": [[1]]}),
            ("lookup", {"keys": [[10, 20]], "columns": ["year"], "missing": "zero"}),
            ("bag", {"keys": [10, 20], "offsets": [0], "weights": [1, 2], "column": "vector", "missing": "skip"}),
            ("search", {"queries": [[1, 0]], "k": 2, "metric": "l2", "filter": conditions, "columns": "year"}),
        ]
    )
    inputs = [json_tensor("limit", [2021], "INT32")]
    if rng.random() < 0.5:
        document = {"steps": [step("only", verb, **arguments) | {"table": "docs"}]}
        document["outputs"] = {"out": "$only.columns.year" if verb in ("lookup", "search") else "$only"}
        return "/v2/pipeline", changed_json(rng, {"inputs": inputs, "pipeline": document}), {}
    first = "queries" if verb == "search" else "keys"
    values = [2021] if verb == "add" else arguments[first]
    inputs = [json_tensor(first, values, rng.choice(["INT64", "UINT8", "FP16"])), *inputs * (verb == "search")]
    others = {name: value for name, value in arguments.items() if name != first}
    return f"/v2/tables/docs/{verb}", changed_json(rng, {"inputs": inputs, "parameters": others}), {}


def document_verb(rng):
    either = {"any": [["tags", "contains", "a"], {"not": ["stars", "is null"]}, ["text", "in", {"ref": "$x"}]]}
    conditions = [["seen", ">", "2026-01-01"], either, ["key", "starts with", {"text": "$x"}]]
    values = {"text": ["a", "@table"], "tags": [["a"], []], "seen": "2026-01-31", "stars": [1, None]}
    verb, arguments = rng.choice(
        [
            ("upsert", {"keys": ["a", "$"], "columns": values, "valid": {"stars": [1, 0]}, "if_absent": "create"}),
            ("add", {"keys": {"ref": "$x"}, "columns.stars": 1, "if_absent": "skip"}),
            ("delete", {"filter": conditions}),
            ("count", {"filter": conditions}),
            ("scan", {"filter": conditions, "after": "a", "limit": 2, "columns": ["tags", "note"]}),
            ("lookup", {"keys": {"ref": "$x"}, "missing": "zero"}),
            ("search", {"queries": [1, 0, 0], "filter": conditions, "columns": ["text"], "keys_as_text": True}),
        ]
    )
    inputs = [json_tensor("x", ["a"], "BYTES")] * ('"ref"' in json.dumps(arguments))
    if rng.random() < 0.5:
        output = {"count": "$only", "lookup": "$only.valid.stars", "scan": "$only.keys", "search": "$only.keys"}
        document = {"steps": [step("only", verb, **arguments) | {"table": "texts"}]}
        document["outputs"] = {"out": output.get(verb, "$only")}
        return "/v2/pipeline", changed_json(rng, {"inputs": inputs, "pipeline": document}), {}
    return f"/v2/tables/texts/{verb}", changed_json(rng, {"inputs": inputs, "parameters": arguments}), {}


def records(rng):
    whole = {"key": "a", "vector": [1, 2, 3], "text": "b", "tags": ["a"], "seen": "2026-01-31T09:30Z", "stars": None}
    return "/v2/tables/texts/records", changed_json(rng, {"records": [whole, {"key": "b", "note": "c"}]}), {}


MAKERS = (binary, binary, json_only, npy_file, npy_file, form, form, pipeline, pipeline, compressed)
MAKERS += (v1, image, op_example, table_schema, table_verb, table_verb)
MAKERS += (document_verb, document_verb, records)
