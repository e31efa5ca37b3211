"""Each SDK call as a request and a way to read its reply. Nothing here does I/O, so both clients share it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np

from opserve_client._errors import InvalidArgumentError, TransportError, error_from_reply
from opserve_client._op_methods import INDEX_ARGUMENTS
from opserve_client._options import Options
from opserve_client._transport import Request, Response
from opserve_client._values import TensorLike, as_indices, as_parameter, as_tensor, in_type, is_bare_number
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import HEADER_LENGTH, read_message, write_message
from opserve_client._wire.tensors import Array

T = TypeVar("T")
_ALIASES = {"input": "x", "other": "y"}


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    request: Request
    read: Callable[[Response], T]

    def finish(self, response: Response) -> T:
        if response.status != 200:
            raise error_from_reply(response.status, bytes(response.body))
        try:
            return self.read(response)
        except InvalidArgumentError:
            raise
        except (ValueError, KeyError) as error:
            raise TransportError(f"the reply is not one of opserve's: {error}", response.status) from None


def _inference(path: str, inputs: Mapping[str, Array], parameters: Mapping[str, Any], **members: Any) -> Request:
    members["parameters"] = {**parameters, "binary_data_output": True}
    parts, header_length = write_message(members, "inputs", inputs, binary=inputs)
    return Request("POST", path, parts, {} if header_length is None else {HEADER_LENGTH: str(header_length)})


def _outputs(response: Response) -> dict[str, Array]:
    return read_message(response.body, response.header_length, "outputs")[1]


def _with_aliases(op: str, tensors: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    tensors = dict(tensors)
    for option, value in options.items():
        if option not in Options.__annotations__ or (option in _ALIASES and _ALIASES[option] not in tensors):
            raise TypeError(f"{op}() got an unexpected keyword argument {option!r}")
        if option in _ALIASES:
            if tensors[_ALIASES[option]] is not None:
                raise TypeError(f"{op}() got both {_ALIASES[option]!r} and its alias {option!r}")
            tensors[_ALIASES[option]] = value
    return {name: value for name, value in tensors.items() if value is not None}


def _filled(name: str, target: Array, result: Array) -> Array:
    if (target.dtype.newbyteorder("=").name, target.shape) != (result.dtype.name, result.shape):
        raise InvalidArgumentError(
            f"{name} is {target.dtype} {list(target.shape)}, but the result is {result.dtype} {list(result.shape)}"
        )
    if not target.flags.writeable:
        raise InvalidArgumentError(f"{name} is read-only")
    target[...] = result
    return target


def run_op(op: str, tensors: Mapping[str, Any], parameters: Mapping[str, Any], options: Options) -> Call[Array]:
    tensors = _with_aliases(op, tensors, options)
    given = {**parameters, "backend": options.get("backend")}
    inputs: dict[str, Array] = {}
    for name, value in tensors.items():
        if is_bare_number(value):
            given[name] = value
        elif isinstance(value, list | tuple) and name in INDEX_ARGUMENTS:
            inputs[name] = as_indices(name, value)
        elif isinstance(value, list | tuple) and name == "updates" and "x" in inputs:
            inputs[name] = in_type(name, value, inputs["x"].dtype)
        else:
            inputs[name] = as_tensor(name, value)
    x, out = tensors.get("x"), options.get("out")
    if not isinstance(out, np.ndarray | None):
        raise InvalidArgumentError(f"out must be an array to fill, not {type(out).__name__}")

    def read(response: Response) -> Array:
        result = _outputs(response)["out"]
        if out is not None:
            result = _filled("out", out, result)
        if op.endswith("_") and isinstance(x, np.ndarray) and inputs["x"].dtype == result.dtype:
            result = _filled("x", x, result)
        return result

    sent = {name: as_parameter(name, value) for name, value in given.items() if value is not None}
    return Call(_inference(f"/v2/ops/{quote(op, safe='')}", inputs, sent), read)


def _model_path(model: str, version: int | str | None) -> str:
    path = f"/v2/models/{quote(model, safe='')}"
    return path if version is None else f"{path}/versions/{quote(str(version), safe='')}"


def infer(
    model: str, inputs: Mapping[str, TensorLike], outputs: Sequence[str] | None, version: int | str | None
) -> Call[dict[str, Array]]:
    tensors = {name: as_tensor(name, value) for name, value in inputs.items()}
    wanted = [{"name": name} for name in ([outputs] if isinstance(outputs, str) else outputs or ())]
    return Call(_inference(f"{_model_path(model, version)}/infer", tensors, {}, outputs=wanted), _outputs)


def model_metadata(model: str, version: int | str | None) -> Call[dict[str, Any]]:
    return Call(Request("GET", _model_path(model, version)), lambda response: parse_object(response.body))


def list_models() -> Call[list[dict[str, Any]]]:
    return Call(Request("POST", "/v2/repository/index"), lambda response: json.loads(bytes(response.body)))


def manage_model(model: str, action: str) -> Call[None]:
    return Call(Request("POST", f"/v2/repository/models/{quote(model, safe='')}/{action}"), lambda response: None)


def check_ready(model: str | None) -> Call[bool]:
    path = "/v2/health/ready" if model is None else f"{_model_path(model, None)}/ready"
    return Call(Request("GET", path), lambda response: True)
