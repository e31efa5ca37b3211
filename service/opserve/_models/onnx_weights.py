"""Reads a model's external weights into memory.

ONNX Runtime would map their files. Overwriting one would then change the model's answers, or kill the server.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data


def _tensors_in(message: Any, depth: int = 0) -> Iterator[tuple[onnx.TensorProto, int]]:
    """Yield each tensor within a message. Its depth counts the graphs, functions and sparse tensors around it."""
    if isinstance(message, onnx.TensorProto):
        yield message, depth
        return
    if isinstance(message, onnx.GraphProto | onnx.FunctionProto | onnx.SparseTensorProto):
        depth += 2 if isinstance(message, onnx.FunctionProto) else 1
    for field, value in message.ListFields():
        if field.message_type and field.message_type is not onnx.ValueInfoProto.DESCRIPTOR:
            children = [value] if hasattr(value, "ListFields") else value
            for each in children:
                yield from _tensors_in(each, depth)


def external_tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Yield each tensor that lies in another file, and whether it belongs to the main graph itself."""
    return ((tensor, depth == 1) for tensor, depth in _tensors_in(model) if uses_external_data(tensor))


def _read(location: str, model_path: Path) -> bytes:
    file = (model_path.parent / location).resolve()
    # In a Hugging Face cache, the model and its weights are both links into one other folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(map(file.is_relative_to, folders)):
        raise ValueError(f"its weights file {location!r} lies outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its weights file {location!r} is missing")
    before = file.stat()
    contents = file.read_bytes()
    if (len(contents), file.stat().st_mtime_ns) != (before.st_size, before.st_mtime_ns):
        raise ValueError(f"its weights file {location!r} changed while it was being read")
    return contents


def read_external_weights(model: onnx.ModelProto, path: Path) -> dict[str, bytes]:
    """Return the contents of the model's weight files, by the names that it has for them.

    ONNX Runtime takes only the main graph's tensors from those, so any others are moved into the model.
    """
    files: dict[str, bytes] = {}
    for tensor, is_in_main_graph in external_tensors(model):
        info = ExternalDataInfo(tensor)
        if info.location not in files:
            files[info.location] = _read(info.location, path)
        start = info.offset or 0
        end = len(files[info.location]) if info.length is None else start + info.length
        if not start <= end <= len(files[info.location]):
            raise ValueError(f"its weights file {info.location!r} is cut short")
        if not is_in_main_graph:
            tensor.raw_data = files[info.location][start:end]
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]
    return files
