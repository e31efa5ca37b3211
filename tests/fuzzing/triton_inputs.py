"""Makers of gRPC messages, which return a method's name and bytes, and of config.pbtxt files."""

import re
from contextlib import suppress

from tritonclient.grpc import service_pb2

from tests.fuzzing.changes import NUMBERS, WORDS, changed_bytes
from tests.fuzzing.http_inputs import IDS, X
from tests.triton import test_configs, test_ensembles

REQUESTS = [
    {
        "model_name": "ops.gather",
        "id": "a",
        "parameters": {"axis": {"int64_param": 0}, "timeout": {"int64_param": 10**9}},
        "inputs": [
            {"name": "x", "datatype": "FP32", "shape": X.shape},
            {"name": "indices", "datatype": "INT64", "shape": IDS.shape},
        ],
        "outputs": [{"name": "out", "parameters": {"classification": {"int64_param": 2}}}],
        "raw_input_contents": [X.tobytes(), IDS.tobytes()],
    },
    {
        "model_name": "ops.sum",
        "parameters": {"dims": {"string_param": "0"}, "keep_dim": {"bool_param": True}},
        "inputs": [{"name": "x", "datatype": "INT8", "shape": [2], "contents": {"int_contents": [1, 2]}}],
    },
    {
        "model_name": "text",
        "model_version": "1",
        "inputs": [{"name": "a", "datatype": "BYTES", "shape": [2]}],
        "raw_input_contents": [b"\x01\0\0\0b\x02\0\0\0cd"],
    },
]
CONFIGS = [
    test_configs.TENSORS + test_configs.UNKNOWN + test_configs.WARM_UP % ("zeros", 2, "zero_data: true"),
    test_configs.RESHAPE + test_configs.PINNED + 'default_model_filename: "model.onnx"',
    test_ensembles.ENSEMBLES["diamond"],
]
TOKENS = sorted({token for config in CONFIGS for token in re.findall(r'"[^"]*"|\w+|\S', config)})


def change_a_field(rng, message):
    field = rng.choice(message.DESCRIPTOR.fields)
    held, value = getattr(message, field.name), rng.choice([rng.choice(NUMBERS), rng.choice(WORDS)])
    value = str(value).encode(errors="replace") if field.type == field.TYPE_BYTES else value
    with suppress(TypeError, ValueError, OverflowError):  # Protobuf refuses a value of another type.
        if rng.random() < 0.15:
            message.ClearField(field.name)
        elif field.message_type and field.message_type.GetOptions().map_entry:
            change_a_field(rng, held[rng.choice([*sorted(held), rng.choice(WORDS)])])
        elif field.message_type:
            change_a_field(rng, (rng.choice(held) if held else held.add()) if field.is_repeated else held)
        elif field.is_repeated:
            held[rng.randrange(len(held) + 1) :] = [value]
        else:
            setattr(message, field.name, value)


def changed_message(rng, message):
    for _ in range(rng.choice([0, 1, 2, 4, 8])):
        change_a_field(rng, message)
    data = message.SerializeToString(deterministic=True)
    return changed_bytes(rng, data) if rng.random() < 0.3 else data


def grpc_infer(rng):
    request = service_pb2.ModelInferRequest(**rng.choice(REQUESTS))
    return rng.choice(["ModelInfer", "ModelStreamInfer"]), changed_message(rng, request)


def grpc_control(rng):
    method = rng.choice(["ModelMetadata", "ModelConfig", "ModelStatistics", "ModelReady"])
    return method, changed_message(rng, getattr(service_pb2, f"{method}Request")(name="versioned", version="2"))


def config(rng):
    tokens = re.findall(r'"[^"]*"|[-.\w]+|\S', rng.choice(CONFIGS))
    for _ in range(rng.choice([0, 1, 1, 2, 3])):
        at = rng.randrange(len(tokens))
        if tokens[at].startswith('"'):
            tokens[at] = rng.choice([f'"{rng.choice(WORDS)}"', *(each for each in TOKENS if each.startswith('"'))])
        elif tokens[at].lstrip("-").isdigit():
            tokens[at] = str(rng.choice(NUMBERS))
        else:
            tokens[at : at + rng.randrange(3)] = rng.sample(TOKENS, rng.randrange(2))
    text = " ".join(tokens).encode(errors="surrogatepass")
    return changed_bytes(rng, text) if rng.random() < 0.2 else text
