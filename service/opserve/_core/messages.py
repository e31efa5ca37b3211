"""A request and a reply, whatever form they travel in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from opserve._store.budget import MemoryAccount
from opserve_kernels._datatypes import Array
from opserve_kernels._errors import InvalidArgumentError, show, suggest


@dataclass(slots=True)
class Request:
    inputs: dict[str, Array] = field(default_factory=dict)
    parameters: dict[str, Any] = field(default_factory=dict)
    unnamed: Array | None = None  # a lone .npy file, for the first tensor not given otherwise
    raw: memoryview | None = None  # a tensor's bytes alone, for a model with one input
    outputs: Sequence[str] = ()  # empty: all of them
    is_brief: bool = False  # whether its JSON is short enough to keep
    whole_json: bytes | None = None  # that short JSON, if no query adds to it
    idempotency_key: str | None = None
    # The rest is not decoded, but set by what received the request.
    body: memoryview = field(init=False)
    account: MemoryAccount = field(init=False)
    may_write: bool = field(init=False)
    received_at: float = field(init=False)  # on the monotonic clock
    is_cancelled: Callable[[], bool] = field(init=False)
    check_encodable: Callable[["Reply"], object] = field(init=False)  # raises if the reply could not be sent as asked

    def assign_unnamed(self, tensor_names: Sequence[str]) -> None:
        if self.unnamed is not None:
            name = next((name for name in tensor_names if name not in self.parameters), None)
            if name is None:
                raise InvalidArgumentError("the body is a .npy file, but no tensor argument is left for it")
            self.inputs[name], self.unnamed = self.unnamed, None

    def chosen_outputs(self, offered: Sequence[str]) -> Sequence[str]:
        for name in self.outputs:
            if name not in offered:
                raise InvalidArgumentError(
                    f"there is no output {show(name)} (there is {', '.join(offered)}){suggest(name, offered)}"
                )
        return self.outputs or offered


@dataclass(slots=True)
class Reply:
    model_name: str
    model_version: str
    outputs: dict[str, Array]
    parameters: dict[str, Any]
