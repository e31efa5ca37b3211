"""The inputs that a config.pbtxt's `model_warmup` asks to have run before the model is served."""

import math
from typing import Any

import numpy as np

from opserve._models.configuration import Configuration
from opserve._models.settings import within_folder
from opserve_client._wire.tensors import BYTES, DATATYPES, from_bytes
from opserve_kernels._api import Array

_MAX_ELEMENTS = 1 << 28


def datatype_of(entry: Any) -> str:
    """Return the protocol's name for the `data_type` of a config's tensor."""
    value = entry.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number.get(entry.data_type)
    return str(value.name if value else entry.data_type).removeprefix("TYPE_").replace("STRING", "BYTES")


def _item(entry: Any, configuration: Configuration) -> Array:
    dtype = DATATYPES[datatype_of(entry)]
    shape = tuple(entry.dims)
    if entry.input_data_file:
        file = configuration.folder / "warmup" / within_folder(entry.input_data_file)
        return from_bytes(memoryview(file.read_bytes()), dtype, shape)
    if dtype == BYTES:
        return np.full(shape, b"", dtype)
    if entry.random_data:
        return np.random.default_rng(0).random(shape, np.float32).astype(dtype)
    return np.zeros(shape).astype(dtype)


def inputs_of(sample: Any, configuration: Configuration) -> dict[str, Array]:
    rows = max(sample.batch_size, 1)
    if rows * sum(abs(math.prod(entry.dims)) for entry in sample.inputs.values()) > _MAX_ELEMENTS:
        raise ValueError(f"it has more than {_MAX_ELEMENTS} elements")
    items = {name: _item(entry, configuration) for name, entry in sample.inputs.items()}
    return {name: item[None].repeat(rows, 0) if configuration.batch_axes else item for name, item in items.items()}
