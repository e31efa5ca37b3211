"""Triton's `classification` parameter, which turns an output into its best classes as "value:index:label"."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve._runtime.messages import Reply
from opserve._runtime.unknown_fields import check_tensor_parameters
from opserve_client._wire.tensors import BYTES, NAMES
from opserve_kernels._api import (
    FREE,
    INTEGER,
    OPS,
    Array,
    Cost,
    InvalidArgumentError,
    Parameter,
    call,
    charge_memory,
)

_COUNT = Parameter("classification", INTEGER, None, "")
_BYTES_PER_CLASS = 256
_COST_PER_CLASS = 1 << 14


def class_counts(outputs: Mapping[str, Mapping[str, Any]]) -> dict[str, int]:
    """Read the parameters of a request's outputs, and return how many classes are wanted of each that asks for some."""
    counts: dict[str, int] = {}
    for name, parameters in outputs.items():
        check_tensor_parameters("output", name, parameters)
        count = _COUNT.read(parameters.get(_COUNT.name) or 0)
        if count < 0:
            raise InvalidArgumentError(f"classification must not be negative, but is {count}")
        if count:
            counts[name] = count
    return counts


def _best_classes(name: str, tensor: Array, count: int, labels: Sequence[bytes], by_row: bool) -> Array:
    if tensor.dtype not in OPS["top_k"].datatypes:
        raise InvalidArgumentError(f"output {name!r} is {NAMES[tensor.dtype]}, so it has no classification")
    rows = tensor.shape[:1] if by_row else ()
    scores = tensor.reshape(*rows, math.prod(tensor.shape[len(rows) :]))
    best = call("top_k", x=scores, k=min(count, scores.shape[-1]))
    values = best["values"]
    indices = best["indices"]
    charge_memory((_BYTES_PER_CLASS + max(map(len, labels[:1000]), default=0)) * indices.size)
    form = b"%d:%d" if tensor.dtype.kind in "iub" else b"%f:%d"
    classes = (
        form % (value, index) + (b":" + labels[index] if index < len(labels) and labels[index] else b"")
        for value, index in zip(values.ravel().tolist(), indices.ravel().tolist(), strict=True)
    )
    return np.fromiter(classes, BYTES, indices.size).reshape(indices.shape)


def classified(reply: Reply, counts: Mapping[str, int]) -> Reply:
    outputs = dict(reply.outputs)
    for name in counts.keys() & outputs.keys():
        by_row = outputs[name].ndim > 1 if reply.has_batch_axis is None else reply.has_batch_axis
        outputs[name] = _best_classes(name, outputs[name], counts[name], reply.labels.get(name, ()), by_row)
    return replace(reply, outputs=outputs)


def classification_cost(reply: Reply, counts: Mapping[str, int]) -> Cost:
    cost = FREE
    for name in counts.keys() & reply.outputs.keys():
        tensor = reply.outputs[name]
        rows = tensor.shape[0] if tensor.ndim else 1
        classes = min(rows * counts[name], tensor.size)
        signature = hash((tensor.dtype, tensor.shape, counts[name], reply.has_batch_axis))
        cost = cost.plus(Cost(tensor.nbytes + _COST_PER_CLASS * classes, signature=signature))
    return cost
