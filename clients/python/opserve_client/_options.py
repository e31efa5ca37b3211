"""The keyword arguments that every op method takes."""

from typing import TYPE_CHECKING, TypedDict

from opserve_client._values import TensorLike

if TYPE_CHECKING:
    from opserve_client._reference import Reference


class Options(TypedDict, total=False):
    input: TensorLike  # This is an alias of x.
    other: TensorLike  # This is an alias of y.
    out: "TensorLike | Reference | str | None"  # This is a local tensor to fill or a resident tensor to write.
    if_version: int | None
    backend: str | None
    timeout: float | None  # The timeout is in seconds.
    name: str | None  # This is ignored. It is accepted so that code written for Paddle runs.
