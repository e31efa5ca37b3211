"""Reads and writes the headers of safetensors files, and reads the index of a set of shards."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from opserve_client._wire.json_data import parse_object
from opserve_client._wire.tensors import DATATYPES, checked_shape
from opserve_kernels._api import DType, Shape, TensorSpec, show

_DTYPES = {
    name.replace("UINT", "U").replace("INT", "I").replace("FP", "F").replace("COMPLEX", "C"): dtype
    for name, dtype in DATATYPES.items()
    if name != "BYTES"
}
_MAX_HEADER_BYTES = 100_000_000  # This is the format's own limit.


class Span(NamedTuple):
    """Where a tensor lies in its file."""

    dtype: DType
    shape: Shape
    start: int
    end: int
    fortran_order: bool = False


def read_entries(data: memoryview) -> tuple[dict[str, Any], int]:
    """Return the header's entries by key, and the offset at which the tensors' bytes begin."""
    length = int.from_bytes(data[:8], "little")
    if length > min(len(data) - 8, _MAX_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    header = parse_object(data[8 : 8 + length])
    header.pop("__metadata__", None)
    return header, 8 + length


def span_of(entry: Any, data_start: int) -> Span:
    match entry:
        case {"dtype": str(name)} if name not in _DTYPES:
            raise ValueError(f"its datatype {show(name)} is not supported; save it as BF16, F16 or F32")
        case {"dtype": str(name), "shape": shape, "data_offsets": [int(start), int(end)]} if 0 <= start <= end:
            return Span(_DTYPES[name], checked_shape(shape), data_start + start, data_start + end)
    raise ValueError(f"its entry is not valid: {show(entry)}")


def write_header(specs: Mapping[str, TensorSpec]) -> tuple[bytes, dict[str, int]]:
    """Return a file's header, and where each tensor starts. Wider datatypes come first, so that all are aligned."""
    names = {dtype: name for name, dtype in _DTYPES.items()}
    starts = {}
    end = 0
    for name in sorted(specs, key=lambda name: -specs[name].dtype.itemsize):
        starts[name] = end
        end += specs[name].nbytes
    if "__metadata__" in specs:
        raise ValueError("the format reserves the name __metadata__")
    entries = {
        name: {
            "dtype": names[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [starts[name], starts[name] + spec.nbytes],
        }
        for name, spec in specs.items()
    }
    text = json.dumps(entries).encode()
    text += b" " * (-(8 + len(text)) % 64)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def read_shard_index(path: Path) -> dict[Path, list[str]]:
    """Return each shard with the keys that the index expects in it."""
    weight_map = parse_object(path.read_bytes()).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError("it has no weight_map")
    shards: dict[Path, list[str]] = {}
    for key, file in weight_map.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise ValueError(f"a shard must lie beside the index, but {show(key)} is in {show(file)}")
        shards.setdefault(path.parent / file, []).append(key)
    return shards
