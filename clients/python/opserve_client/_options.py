"""The keyword arguments that every op method takes."""

from typing import TYPE_CHECKING, TypedDict

from opserve_client._values import TensorLike

if TYPE_CHECKING:
    from opserve_client._reference import Reference


class Options(TypedDict, total=False):
    input: TensorLike  # an alias of x
    other: TensorLike  # an alias of y
    out: "TensorLike | Reference | str | None"  # a local tensor to fill, or the resident tensor to write
    if_version: int | None
    backend: str | None
    timeout: float | None  # seconds
    name: str | None  # accepted for code written against Paddle, and ignored
