"""Random changes to JSON and to bytes."""

import copy
import json
import re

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
