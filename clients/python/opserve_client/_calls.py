"""Each SDK call as a request and a way to read its reply. Nothing here does I/O, so both clients share it."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np

from opserve_client._errors import InvalidArgumentError, TransportError, error_from_reply
from opserve_client._op_methods import INDEX_ARGUMENTS, TYPED_LIKE_X
from opserve_client._options import Options
from opserve_client._reference import BaseHandle, is_tensor
from opserve_client._transport import Request, Response
from opserve_client._values import TensorLike, as_indices, as_parameter, as_tensor, in_type, is_bare_number
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import HEADER_LENGTH, parameters_of, read_message, write_message
from opserve_client._wire.tensors import NAMES, Array

T = TypeVar("T")
H = TypeVar("H", bound=BaseHandle)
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


def inference(
    path: str, inputs: Mapping[str, Array], parameters: Mapping[str, Any], *, writes: bool = False, **members: Any
) -> Request:
    members["parameters"] = {name: as_parameter(name, value) for name, value in parameters.items() if value is not None}
    members["parameters"]["binary_data_output"] = True
    parts, header_length = write_message(members, "inputs", inputs, binary=inputs)
    headers = {} if header_length is None else {HEADER_LENGTH: str(header_length)}
    if writes:
        headers["idempotency-key"] = os.urandom(16).hex()
    return Request("POST", path, parts, headers)


def outputs_of(response: Response) -> dict[str, Array]:
    return read_message(response.body, response.header_length, "outputs")[1]


def response_parameters(response: Response) -> dict[str, Any]:
    return parameters_of(parse_object(response.body[: response.header_length]))


def _tensor_path(handle: BaseHandle) -> str:
    return f"/v2/tensors/{quote(handle.name, safe='')}"


def put(
    handle: H, tensor: TensorLike, if_version: int | None, progress: Callable[[int, int], object] | None
) -> Call[H]:
    inputs = {"tensor": as_tensor("tensor", tensor)}
    request = inference(_tensor_path(handle), inputs, {"if_version": if_version}, writes=True)
    return Call(
        request._replace(method="PUT", progress=progress), lambda reply: handle._learn(response_parameters(reply))
    )


def refresh(handle: H) -> Call[H]:
    return Call(
        Request("GET", f"{_tensor_path(handle)}/metadata"), lambda reply: handle._learn(parse_object(reply.body))
    )


def fetch(handle: BaseHandle) -> Call[Array]:
    def read(response: Response) -> Array:
        values, version = outputs_of(response)["out"], response_parameters(response)["versions"].partition(":")[2]
        handle._learn({"shape": values.shape, "datatype": NAMES[values.dtype], "version": int(version)})
        return values

    return Call(Request("GET", _tensor_path(handle)), read)


def delete(handle: BaseHandle, if_version: int | None) -> Call[None]:
    request = inference(_tensor_path(handle), {}, {"if_version": if_version}, writes=True)
    return Call(request._replace(method="DELETE"), lambda response: None)


def list_tensors() -> Call[list[dict[str, Any]]]:
    return Call(Request("GET", "/v2/tensors"), lambda response: list(parse_object(response.body)["tensors"]))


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


def run_op(
    new_handle: Callable[[str], BaseHandle],
    op: str,
    tensors: Mapping[str, Any],
    parameters: Mapping[str, Any],
    options: Options,
) -> Call[Any]:
    tensors = _with_aliases(op, tensors, options)
    given = {"backend": options.get("backend"), "if_version": options.get("if_version"), **parameters}
    x, out = tensors.get("x"), options.get("out")
    inputs: dict[str, Array] = {}
    for name, value in tensors.items():
        if is_tensor(value):
            given[name] = f"@{value.name}"
        elif is_bare_number(value):
            given[name] = value
        elif isinstance(value, list | tuple) and name in INDEX_ARGUMENTS:
            inputs[name] = as_indices(name, value)
        elif isinstance(value, list | tuple) and name in TYPED_LIKE_X and (is_tensor(x) or "x" in inputs):
            inputs[name] = in_type(name, value, x.dtype if is_tensor(x) else inputs["x"].dtype)
        else:
            inputs[name] = as_tensor(name, value)
    if isinstance(out, str):
        out = new_handle(out)
    if is_tensor(out):
        given["out"] = f"@{out.name}"
    elif not isinstance(out, np.ndarray | None):
        raise InvalidArgumentError(f"out must be an array, a handle or a name, not {type(out).__name__}")
    target = x if op.endswith("_") and is_tensor(x) else out if is_tensor(out) else None
    if target is not None and isinstance(out, np.ndarray):
        raise InvalidArgumentError(f"{op} writes @{target.name}, so it cannot also fill an array")

    def read(response: Response) -> Any:
        if target is not None:
            return target._learn(response_parameters(response))
        result = outputs_of(response)["out"]
        if isinstance(out, np.ndarray):
            result = _filled("out", out, result)
        if op.endswith("_") and isinstance(x, np.ndarray) and inputs["x"].dtype == result.dtype:
            result = _filled("x", x, result)
        return result

    return Call(inference(f"/v2/ops/{quote(op, safe='')}", inputs, given, writes=target is not None), read)


def _model_path(model: str, version: int | str | None) -> str:
    path = f"/v2/models/{quote(model, safe='')}"
    return path if version is None else f"{path}/versions/{quote(str(version), safe='')}"


def infer(
    model: str, inputs: Mapping[str, TensorLike], outputs: Sequence[str] | None, version: int | str | None
) -> Call[dict[str, Array]]:
    tensors = {name: as_tensor(name, value) for name, value in inputs.items() if not is_tensor(value)}
    residents = {name: f"@{value.name}" for name, value in inputs.items() if is_tensor(value)}
    wanted = [{"name": name} for name in ([outputs] if isinstance(outputs, str) else outputs or ())]
    return Call(inference(f"{_model_path(model, version)}/infer", tensors, residents, outputs=wanted), outputs_of)


def model_metadata(model: str, version: int | str | None) -> Call[dict[str, Any]]:
    return Call(Request("GET", _model_path(model, version)), lambda response: parse_object(response.body))


def list_models() -> Call[list[dict[str, Any]]]:
    return Call(Request("POST", "/v2/repository/index"), lambda response: json.loads(bytes(response.body)))


def manage_model(model: str, action: str) -> Call[None]:
    return Call(Request("POST", f"/v2/repository/models/{quote(model, safe='')}/{action}"), lambda response: None)


def check_ready(model: str | None) -> Call[bool]:
    path = "/v2/health/ready" if model is None else f"{_model_path(model, None)}/ready"
    return Call(Request("GET", path), lambda response: True)
