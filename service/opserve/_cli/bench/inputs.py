"""The inputs of a load test: those that the user gives, and random ones for the rest."""

import io
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from opserve._cli.call import load_npy
from opserve._tensors.fitting import fitted
from opserve_client._wire.tensors import BYTES, DATATYPES, canonical
from opserve_kernels._api import INEXACT, Array, Shape, suggest

_FREE_SIZE = 32  # An axis of any size, other than the first, gets this.
_PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff")
_WORDS = (
    "the a of to and in is for on with that as at by from people time water city music table market winter letter"
    " garden question answer morning river engine story number family school travel paper light small early open"
    " build carry follow measure remember change"
)


def _sentence(rng: np.random.Generator) -> bytes:
    return " ".join(rng.choice(_WORDS.split(), rng.integers(3, 41))).encode()


def _photo(rng: np.random.Generator) -> bytes:
    """Return a JPEG file that is as smooth, and so as large, as a photograph of its size."""
    from PIL import Image  # Other commands should not wait for this.

    file = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8)).resize((640, 480)).save(file, "JPEG")
    return file.getvalue()


def _random(port: Mapping[str, Any], shape: Shape) -> Iterator[Array]:
    rng = np.random.default_rng(list(port["name"].encode()))
    dtype = DATATYPES[port["datatype"]]
    while True:
        if dtype == BYTES:
            make = _photo if "image" in port["name"].lower() else _sentence
            yield np.array([make(rng) for _ in range(int(np.prod(shape)))], BYTES).reshape(shape)
        elif "mask" in port["name"].lower():  # Masked positions may be skipped, which would flatter the model.
            yield np.ones(shape, dtype)
        elif dtype in INEXACT:
            yield np.asarray(rng.standard_normal(shape)).astype(dtype)
        else:  # These are valid as ids of any table, and as token types.
            yield np.asarray(rng.integers(2, size=shape)).astype(dtype)


def _in_turn(items: Sequence[bytes], shape: Shape) -> Iterator[Array]:
    coming = itertools.cycle(items)
    while True:
        yield np.fromiter(coming, BYTES, int(np.prod(shape))).reshape(shape)


def _given(port: Mapping[str, Any], shape: Shape, text: str) -> Iterator[Array]:
    dtype = DATATYPES[port["datatype"]]
    path = Path(text).expanduser()
    suffix = path.suffix.lower()
    if suffix == ".npy":
        tensor = canonical(load_npy(path))
        return itertools.repeat(tensor if dtype == BYTES else fitted(port["name"], tensor, dtype))
    if dtype != BYTES:
        try:
            tensor = fitted(port["name"], json.loads(text), dtype)
        except json.JSONDecodeError:
            raise ValueError(f"{port['name']} takes a .npy file, a JSON list or a number, not {text!r}") from None
        return itertools.repeat(tensor if tensor.ndim else np.full(shape, tensor))
    if suffix == ".txt":
        lines = [line.encode() for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
        if not lines:
            raise ValueError(f"{path} has no text")
        return _in_turn(lines, shape)
    return _in_turn([path.read_bytes() if suffix in _PICTURES else text.encode()], shape)


def _shape(port: Mapping[str, Any], batch_size: int | None, given: str | None) -> Shape:
    if given is not None:
        sizes = given.replace("x", ",").split(",")
        if not all(size.strip().isdecimal() for size in sizes):
            raise click.UsageError(f"--shape takes sizes such as 1,3,224,224, not {given!r}")
        return tuple(map(int, sizes))
    shape = [_FREE_SIZE if size < 0 else size for size in port["shape"]]
    if port["shape"][:1] == [-1]:
        shape[0] = batch_size or 1
    return tuple(shape)


def requests_inputs(
    ports: Sequence[Mapping[str, Any]], given: Mapping[str, str], shapes: Mapping[str, str], batch_size: int | None
) -> Iterator[dict[str, Array]]:
    """Yield the inputs of one request after another. `ports` is as in a model's metadata."""
    names = [port["name"] for port in ports]
    for name in (*given, *shapes):
        if name not in names:
            raise click.UsageError(f"the model has no input {name!r} (it has {', '.join(names)}){suggest(name, names)}")
    if batch_size and not any(port["shape"][:1] == [-1] and port["name"] not in shapes for port in ports):
        raise click.UsageError("--batch-size would change nothing, since no input is left with a free first axis")
    sources = {}
    for name, port in zip(names, ports, strict=True):
        if port["datatype"] not in DATATYPES:
            raise click.UsageError(f"the model does not say which datatype {name!r} has")
        shape = _shape(port, batch_size, shapes.get(name))
        if name in given:
            sources[name] = _given(port, shape, given[name])
        elif not port.get("parameters", {}).get("optional"):
            sources[name] = _random(port, shape)
    while True:
        yield {name: next(source) for name, source in sources.items()}
