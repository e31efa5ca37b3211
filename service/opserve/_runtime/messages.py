"""A request and a reply, whatever form they travel in."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from opserve_client._wire.tensors import Buffer
from opserve_kernels._api import Array, InvalidArgumentError, TensorSpec, show, suggest


@dataclass(slots=True)
class Reply:
    model_name: str
    model_version: str
    outputs: dict[str, Array]
    parameters: dict[str, Any]
    labels: Mapping[str, Sequence[bytes]] = field(default_factory=dict)  # These are for `classification`, by output.
    has_batch_axis: bool | None = None  # Only a config.pbtxt settles this.


class Download(NamedTuple):
    """A reply whose tensors come in pieces, one tensor after the other, and so need never lie in memory."""

    name: str
    parameters: dict[str, Any]
    specs: Mapping[str, TensorSpec]
    sizes: Mapping[str, int]  # The spec of a BYTES tensor does not tell its size.
    next_piece: Callable[[], Awaitable[Buffer | None]]


class Repeated(str):
    """A field that a URL or a form has several times. As text, it is its parts with commas between them."""

    parts: list[str]

    def __new__(cls, parts: list[str]) -> Self:
        joined = super().__new__(cls, ",".join(parts))
        joined.parts = parts
        return joined


@dataclass(slots=True)
class Request:
    inputs: dict[str, Array] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    query_names: frozenset[str] = frozenset()  # These parameters came from the URL.
    model_name: str | None = None  # A body may repeat what the URL says of its model.
    model_version: str | None = None
    unnamed: Array | None = None  # A lone file goes to the first tensor argument that is not given otherwise.
    raw: memoryview | None = None  # A model with one input can be sent that tensor's bytes alone.
    outputs: Sequence[str] = ()  # If this is empty, all outputs are wanted.
    class_counts: Mapping[str, int] | None = None  # These outputs are wanted as so many of their best classes.
    text_bytes: int = 0  # This is the length of the text that the parameters came from.
    idempotency_key: str | None = None
    fingerprint: bytes | None = None  # A part of a write is told from others by the digest of the whole.
    body: memoryview | None = None  # The tensors may be views of this, and an upload may keep it.
    # This raises if a reply could not be sent as asked.
    check_encodable: Callable[[Reply], Awaitable[object]] | None = None

    def assign_unnamed(self, tensor_names: Sequence[str]) -> None:
        if self.unnamed is not None:
            name = next((name for name in tensor_names if name not in self.parameters), None)
            if name is None:
                raise InvalidArgumentError("the body is a file, but no tensor argument is left for it")
            self.inputs[name] = self.unnamed
            self.unnamed = None

    def chosen_outputs(self, offered: Sequence[str]) -> Sequence[str]:
        return choose_outputs(self.outputs, offered) if self.outputs else offered


def choose_outputs(wanted: Sequence[str], offered: Sequence[str]) -> Sequence[str]:
    for name in wanted:
        if name not in offered:
            raise InvalidArgumentError(
                f"there is no output {show(name)} (there is {', '.join(offered)}){suggest(name, offered)}"
            )
    return wanted or offered
