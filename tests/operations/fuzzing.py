"""Seeded fuzzing of the decoders, through a real server: python -m tests.operations.fuzzing COUNT [SEED]"""

import copy
import gzip
import json
import random
import re
import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support import models
from tests.support.server import HEADER_LENGTH, Server, binary_request, json_tensor, model_step, npy, step

X, IDS = np.arange(12, dtype=np.float32).reshape(3, 4), np.array([2, 0, 1])
NUMBERS = [0, 1, -1, 2, 3, 12, 33, 48, 255, 2**31, 2**32, 2**53 + 1, 2**63, -(2**63) - 1, 10**30, 0.5, 3.0, 1e308]
WORDS = [
    *("", "x", "y", "out", "indices", "dims", "axis", "k", "shape", "name", "data", "args", "op", "model", "version"),
    *("parameters", "binary_data_size", "binary_data_output", "timeout", "if_version", "backend", "pipeline", "inputs"),
    *(
        "FP32",
        "FP64",
        "INT64",
        "BOOL",
        "BYTES",
        "BF16",
        "sum",
        "gather",
        "top_k",
        "reshape",
        "full",
        "equal_",
        "double",
    ),
    *("$x", "$rows", "$best.values", "$best.", "$", "@table", "@", "@none", "NaN", "0,1", "1e999", "true", "ort-cpu"),
    *("\ud800", "\x00", "é", "a\r\nb: c", "9" * 5000),
]
PIECES = [
    *(b"\r\n", b"\n", b"--", b"--edge", b'"', b"'", b"(", b")", b"[", b"]", b"{", b"}", b",", b";", b"=", b"*", b"\\"),
    *(b"\x00", b"\xff", b"-", b"L", b"True", b"None", b"<f8", b">f4", b"|O", b"<U3", b"|S0", b"<M8", b"\x93NUMPY"),
    *(b"name*=", b"utf-8''", b"nothing''%ff", b"filename=", b"9" * 30, b"[('a','<f4')]", b"('<f4',(2,))"),
]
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


def any_value(rng, depth=0):
    match rng.randrange(7 if depth < 2 else 5):
        case 0 | 1:
            return rng.choice(NUMBERS)
        case 2 | 3:
            return rng.choice(WORDS)
        case 4:
            return rng.choice([None, True, False, float("nan")])
        case 5:
            return [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return {rng.choice(WORDS): any_value(rng, depth + 1) for _ in range(rng.randrange(3))}


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in ((value, key), *places(value[key]))]


def changed_json(rng, document):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 3])):
        spots = places(document)
        holder, key = rng.choice(spots or [({"": 0}, "")])
        match rng.randrange(6):
            case 0:
                del holder[key]
            case 1 if isinstance(holder, dict):
                holder[rng.choice(WORDS)] = any_value(rng)
            case 1:
                holder.insert(key, copy.deepcopy(rng.choice(holder)))
            case 2 if spots:
                other, other_key = rng.choice(spots)
                holder[key] = copy.deepcopy(other[other_key])
            case _:
                holder[key] = any_value(rng)
    return json.dumps(document).encode()


def changed_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([0, 1, 1, 1, 2, 5])):
        at, numbers = rng.randrange(len(data) + 1), list(re.finditer(rb"\d+", bytes(data)))
        match rng.randrange(7):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                del data[at : at + rng.choice([1, 2, 8, 999])]
            case 2:
                data[at:at] = data[rng.randrange(len(data) + 1) :][: rng.randrange(60)]
            case 3 if numbers:
                data[slice(*rng.choice(numbers).span())] = str(rng.choice(NUMBERS)).encode()
            case 4:
                data[at:at] = rng.choice(PIECES)
            case _:
                piece = rng.choice(PIECES)
                data[at : at + len(piece)] = piece
    return bytes(data)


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


MAKERS = (binary, binary, json_only, npy_file, npy_file, form, form, pipeline, pipeline, compressed)


def fuzz(count, seed=0):
    """The replies by kind of input and status, and the inputs that were answered wrongly. A hang or a crash raises."""
    statuses, faults = Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        models.fill_folder(Path(folder))
        np.save(Path(folder) / "table.npy", X)
        with Server("--models", folder, "--max-memory-bytes", 1 << 26) as server:
            connection = server.connect()
            for number in range(count):
                rng = random.Random(f"{seed} {number}")
                path, body, headers = (make := rng.choice(MAKERS))(rng)
                headers["Accept"] = rng.choice(["*/*", "*/*", "application/json", "application/x-npy"])
                connection.request("PUT" if "tensors" in path else "POST", path, body, headers)
                with connection.getresponse() as response:
                    status, reply = response.status, response.read()
                statuses[make.__name__, status] += 1
                # A 504 is the right answer to a timeout of a few microseconds.
                if status != 200 and (status in (500, 503) or set(json.loads(reply)) != {"error", "code"}):
                    faults.append((number, path, headers, body[:600], reply))
            connection.close()
            server.wait_for("memory_request_bytes", 0)
            if faults:
                print(*faults[:20], sep="\n")
    return statuses, faults


if __name__ == "__main__":
    statuses, faults = fuzz(*map(int, sys.argv[1:]))
    for (kind, status), count in sorted(statuses.items()):
        print(f"{kind:<12}{status} {count:>7}")
    print(f"{statuses.total()} inputs, {len(faults)} faults")
    sys.exit(bool(faults))
