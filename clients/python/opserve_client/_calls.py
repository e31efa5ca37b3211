"""Each SDK call as a request and a parser for its reply. Both clients share them, and only `Call.run` does I/O."""

import json
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote

import numpy as np

from opserve_client._errors import (
    DeadlineError,
    IncompleteError,
    InvalidArgumentError,
    OpserveError,
    TransportError,
    error_from_reply,
)
from opserve_client._handle_methods import OUTPUTS
from opserve_client._operands import model_arguments, op_arguments, resolve_aliases
from opserve_client._options import Options
from opserve_client._owners import check_same_server
from opserve_client._pipelines import PipelineWriter
from opserve_client._reference import Node, Reference, is_tensor, model_node
from opserve_client._targets import fill, is_fillable
from opserve_client._transport import CallContext, Request, Response, Transport
from opserve_client._values import TensorLike, Untyped, as_parameter, as_tensor
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import HEADER_LENGTH, parameters_of, read_message, write_message
from opserve_client._wire.tensors import NAMES, Array

T = TypeVar("T")
H = TypeVar("H", bound=Reference)


@dataclass(frozen=True, slots=True)
class Call(Generic[T]):
    request: Request
    read: Callable[[Response], "T | Call[T]"]  # It may return a further call, which runs under the same deadline.
    arguments: Iterable[Any] = ()  # Any handles among these must belong to the server that gets the request.
    delay: float = 0.0  # A call that polls waits for so many seconds first.

    def attach_to(self, error: OpserveError) -> None:
        """If this call is a write, record it on `error`, so that the client's `finish` can send it again."""
        key = self.request.headers.get("idempotency-key")
        if key:
            error.idempotency_key = key
            error._unfinished = self

    def run(self, transport: Transport, context: CallContext) -> T:
        result = self._exchange(transport, context)
        while isinstance(result, Call):
            result = result._exchange(transport, context)
        return result

    def _exchange(self, transport: Transport, context: CallContext) -> "T | Call[T]":
        context.call = self
        if self.delay:
            time.sleep(self.delay)
        check_same_server(transport, self.arguments, context)
        try:
            response = transport.send(self.request, context)
            if response.status != 200:
                raise error_from_reply(response.status, bytes(response.body))
        except (DeadlineError, IncompleteError, TransportError) as error:
            self.attach_to(error)
            raise
        try:
            return self.read(response)
        except InvalidArgumentError:
            raise
        except (ValueError, KeyError) as error:
            raise TransportError(f"the reply is not one of opserve's: {error}", response.status) from None


def inference(
    path: str, inputs: Mapping[str, Array], parameters: Mapping[str, Any], *, writes: bool = False, **members: Any
) -> Request:
    """Build an Open Inference Protocol request. A write gets an idempotency key, which makes it safe to retry."""
    json_parameters = {name: as_parameter(name, value) for name, value in parameters.items() if value is not None}
    json_parameters["binary_data_output"] = True
    untyped = [name for name, tensor in inputs.items() if isinstance(tensor, Untyped)]
    if untyped:
        json_parameters["opserve_untyped"] = untyped
    members["parameters"] = json_parameters
    # A list in a pipeline step may hold an infinity. That is not standard JSON, but the server accepts it.
    parts, header_length = write_message(members, "inputs", inputs, binary=inputs, allow_nan=True)
    headers = {}
    if header_length is not None:
        headers[HEADER_LENGTH] = str(header_length)
    if writes:
        headers["idempotency-key"] = os.urandom(16).hex()
    return Request("POST", path, parts, headers)


def unfinished(error: OpserveError) -> Call[Any]:
    """Return the write that `Call.attach_to` recorded on `error`."""
    if not isinstance(error._unfinished, Call):
        raise InvalidArgumentError("this error is not that of an unfinished write in this process")
    return error._unfinished


def outputs_of(response: Response) -> dict[str, Array]:
    _, outputs = read_message(response.body, response.header_length, "outputs")
    return outputs


def response_parameters(response: Response) -> dict[str, Any]:
    return parameters_of(parse_object(response.body[: response.header_length]))


def downloaded_version(response: Response) -> int:
    """Return the version of a downloaded tensor or table, which the reply gives as NAME:VERSION."""
    _, _, version = response_parameters(response)["versions"].partition(":")
    return int(version)


def _tensor_path(handle: Reference) -> str:
    return f"/v2/tensors/{quote(handle.name, safe='')}"


def put(
    handle: H, tensor: TensorLike, if_version: int | None, progress: Callable[[int, int], object] | None
) -> Call[H]:
    inputs = {"tensor": as_tensor("tensor", tensor)}
    request = inference(_tensor_path(handle), inputs, {"if_version": if_version}, writes=True)
    return Call(
        request._replace(method="PUT", progress=progress),
        lambda reply: handle._update_metadata(response_parameters(reply)),
    )


def refresh(handle: H) -> Call[H]:
    return Call(
        Request("GET", f"{_tensor_path(handle)}/metadata"),
        lambda reply: handle._update_metadata(parse_object(reply.body)),
    )


def _download(handle: Reference) -> Call[Array]:
    def read(response: Response) -> Array:
        values = outputs_of(response)["out"]
        version = downloaded_version(response)
        handle._update_metadata({"shape": values.shape, "datatype": NAMES[values.dtype], "version": version})
        return values

    return Call(Request("GET", _tensor_path(handle)), read)


def pipeline(outputs: Mapping[str, Reference], last: Node | None = None, backend: str | None = None) -> Request:
    """Build a pipeline request that computes `outputs`, or that ends with the write step `last`."""
    writer = PipelineWriter()
    document = writer.document(outputs, last)
    writes = last is not None or writer.writes
    return inference("/v2/pipeline", writer.inputs, {"backend": backend}, writes=writes, pipeline=document)


def fetch(handles: Sequence[Reference], backend: str | None) -> Call[tuple[Array, ...]]:
    if not all(map(is_tensor, handles)):
        raise InvalidArgumentError("fetch takes handles")
    request = pipeline({str(position): handle for position, handle in enumerate(handles)}, backend=backend)
    return Call(request, lambda response: tuple(outputs_of(response).values()), handles)


def fetch_one(handle: Reference, backend: str | None) -> Call[Array]:
    if handle._is_resident:
        return _download(handle)
    return Call(pipeline({"out": handle}, backend=backend), lambda response: outputs_of(response)["out"], [handle])


def delete(handle: Reference, if_version: int | None) -> Call[None]:
    request = inference(_tensor_path(handle), {}, {"if_version": if_version}, writes=True)
    return Call(request._replace(method="DELETE"), lambda response: None)


def list_tensors() -> Call[list[dict[str, Any]]]:
    return Call(Request("GET", "/v2/tensors"), lambda response: list(parse_object(response.body)["tensors"]))


def direct(path: str, arguments: Mapping[str, Any], **options: Any) -> Request:
    """Build a request that needs no pipeline. Arrays become its inputs, and all other arguments its parameters."""
    inputs = {}
    parameters = {}
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            inputs[name] = value
        elif is_tensor(value):
            parameters[name] = f"@{value.name}"
        else:
            parameters[name] = value
    return inference(path, inputs, parameters, **options)


def is_lazy(values: Iterable[Any]) -> bool:
    """Return whether any value is a handle to something other than a resident tensor, and so needs a pipeline."""
    return any(is_tensor(value) and not value._is_resident for value in values)


def _written_handle(op: str, x: Any, out: Any) -> Reference | None:
    """Return the resident tensor that the op writes, if any. An op whose name ends in `_` writes x in place."""
    if out is not None:
        is_valid = out._is_resident if is_tensor(out) else is_fillable("out", out)
        if not is_valid:
            raise InvalidArgumentError(f"out must be an array, a resident tensor's handle or a name, not {out!r:.80}")
    if op.endswith("_") and is_tensor(x) and x._is_resident:
        if out is not None and not is_tensor(out):
            raise InvalidArgumentError(f"{op} writes @{x.name}, so it cannot also fill an array")
        return x
    return out if is_tensor(out) else None


def _overwrites_local(op: str, x: Any) -> bool:
    """Return whether the op is in place and x is a tensor of the caller's, which must then receive the result."""
    if not op.endswith("_"):
        return False
    if isinstance(x, Reference | list | tuple | range | np.generic | int | float | complex | None):
        return False
    if not is_fillable("x", x):
        raise InvalidArgumentError(
            f"{op} cannot overwrite this {type(x).__name__}, which shares no writable memory;"
            f" call {op.removesuffix('_')}, and use what it returns"
        )
    return True


def run_op(
    client: Any,
    op: str,
    tensors: Mapping[str, Any],
    parameters: Mapping[str, Any],
    options: Options,
) -> Call[Any]:
    tensors, parameters = resolve_aliases(op, tensors, parameters, options)
    arguments = op_arguments(op, tensors, parameters, options)
    x = tensors.get("x")
    out = options.get("out")
    if isinstance(out, str):
        out = client._handle_type(client, out)
    if is_tensor(out):
        arguments["out"] = out
    target = _written_handle(op, x, out)
    overwrites = _overwrites_local(op, x)
    if op in OUTPUTS and out is not None:
        raise InvalidArgumentError(f"{op} has several outputs, so it takes no out")

    def read(response: Response) -> Any:
        if target is not None:
            return target._update_metadata(response_parameters(response))
        if op in OUTPUTS:
            return outputs_of(response)
        result = outputs_of(response)["out"]
        if out is not None:
            fill("out", out, result)
        if overwrites and arguments["x"].dtype == result.dtype:
            fill("x", x, result)
            if isinstance(x, np.ndarray):
                return x
        return result if out is None else out

    # Only a pipeline takes a handle for a parameter, or a plain list for a tensor.
    has_list = any(isinstance(arguments[name], list) for name in tensors)
    needs_pipeline = has_list or is_lazy(tensors.values()) or any(map(is_tensor, parameters.values()))
    if not needs_pipeline:
        request = direct(f"/v2/ops/{quote(op, safe='')}", arguments, writes=target is not None)
    elif target is not None:
        request = pipeline({}, Node({"op": op}, arguments))
    else:
        node = Node({"op": op}, arguments)
        request = pipeline({name: Reference(None, node, name) for name in OUTPUTS.get(op, ["out"])})
    return Call(request, read, arguments.values())


def model_path(model: str, version: int | str | None, prefix: str = "/v2") -> str:
    path = f"{prefix}/models/{quote(model, safe='')}"
    return path if version is None else f"{path}/versions/{quote(str(version), safe='')}"


def infer(
    client: Any, model: str, inputs: Mapping[str, TensorLike], outputs: Sequence[str] | None, version: int | str | None
) -> Call[dict[str, Array]]:
    """Build a model call. The caller must give `outputs` if any input is lazy."""
    arguments = model_arguments(inputs)
    if isinstance(outputs, str):
        outputs = [outputs]
    names = outputs or ()
    if is_lazy(arguments.values()):
        node = model_node(model, version, arguments, client)
        request = pipeline({name: Reference(None, node, name) for name in names})
    else:
        request = direct(f"{model_path(model, version)}/infer", arguments, outputs=[{"name": name} for name in names])
    return Call(request, outputs_of, arguments.values())


def model_metadata(model: str, version: int | str | None) -> Call[dict[str, Any]]:
    return Call(Request("GET", model_path(model, version)), lambda response: parse_object(response.body))


def list_models() -> Call[list[dict[str, Any]]]:
    return Call(Request("POST", "/v2/repository/index"), lambda response: json.loads(bytes(response.body)))


def manage_model(model: str, action: str) -> Call[list[str]]:
    """Build a call that loads or unloads a model and returns the server's warnings."""
    request = Request("POST", f"/v2/repository/models/{quote(model, safe='')}/{action}")
    return Call(request, lambda response: parse_object(response.body or b"{}").get("warnings", []))


def check_ready(model: str | None) -> Call[bool]:
    path = "/v2/health/ready" if model is None else f"{model_path(model, None)}/ready"
    return Call(Request("GET", path), lambda response: True)
