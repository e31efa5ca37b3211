"""The keyword arguments that every op method takes."""

from typing import TypedDict

from opserve_client._values import TensorLike
from opserve_client._wire.tensors import Array


class Options(TypedDict, total=False):
    input: TensorLike  # an alias of x
    other: TensorLike  # an alias of y
    out: Array | None  # an array to fill
    backend: str | None
    timeout: float | None  # seconds
    name: str | None  # accepted for code written against Paddle, and ignored
