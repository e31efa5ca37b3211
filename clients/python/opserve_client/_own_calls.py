"""The calls whose arguments the SDK cannot know beforehand: a server's own ops, and a model's records."""

import base64
import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from opserve_client._calls import Call, direct, is_lazy, model_path, outputs_of, pipeline, response_parameters
from opserve_client._errors import InvalidArgumentError
from opserve_client._reference import Node, Reference, is_tensor
from opserve_client._transport import Request, Response
from opserve_client._values import as_model_input, as_parameter, is_bare_number
from opserve_client._wire.json_data import parse_object

_PANDAS_MISSING = ("NAType", "NaTType")


def op_node(client: Any, op: str, arguments: Mapping[str, Any]) -> Node:
    """Return an op as a step. A list stays as it is, since only the server knows whether it is a tensor."""
    args: dict[str, Any] = {}
    for name, value in arguments.items():
        if is_tensor(value):
            args[name] = value
        elif isinstance(value, str | list | tuple | range) or is_bare_number(value):
            args[name] = as_parameter(name, value)
        elif value is not None:
            args[name] = as_model_input(name, value)
    return Node({"op": op}, args, client)


def call(client: Any, op: str, arguments: Mapping[str, Any]) -> Call[Any]:
    out = arguments.get("out")
    if isinstance(out, str):
        out = client._handle_type(client, out)
    if out is not None and not (is_tensor(out) and out._is_resident):
        raise InvalidArgumentError(f"out must be a resident tensor's handle or a name, not {out!r:.80}")
    node = op_node(client, op, {**arguments, "out": out})

    def read(response: Response) -> Any:
        if out is not None:
            return out._update_metadata(response_parameters(response))
        outputs = outputs_of(response)
        return outputs["out"] if outputs.keys() == {"out"} else outputs

    if not is_lazy(node.args.values()):
        sent = {
            name: as_model_input(name, each) if isinstance(each, list) else each for name, each in node.args.items()
        }
        request = direct(f"/v2/ops/{quote(op, safe='')}", sent, writes=out is not None)
    elif out is None:
        request = pipeline({"out": Reference(None, node, "out")})
    else:
        request = pipeline({}, node)
    return Call(request, read, node.args.values())


def _plain(value: Any) -> Any:
    if isinstance(value, bytes | bytearray):
        return {"b64": base64.b64encode(value).decode()}
    if type(value).__name__ in _PANDAS_MISSING:
        return None
    if hasattr(value, "tolist"):
        return value.tolist()
    raise InvalidArgumentError(f"a row holds a {type(value).__name__}, which is no number, text or list")


def _listed(rows: Any) -> list[Any]:
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):
        if not rows.columns.is_unique:
            raise InvalidArgumentError("the data frame has two columns of one name")
        return list(rows.to_dict("records"))
    for method in ("to_dicts", "to_pylist", "tolist"):  # These are Polars's, Arrow's and NumPy's.
        if hasattr(rows, method):
            return list(getattr(rows, method)())
    if isinstance(rows, Mapping | str | bytes):
        raise InvalidArgumentError("rows must be a list of rows or a data frame; put a lone row in a list")
    return list(rows)


def predict(model: str, rows: Any, version: int | str | None) -> Call[list[Any]]:
    body = json.dumps({"instances": _listed(rows)}, default=_plain).encode()
    request = Request(
        "POST", f"{model_path(model, version, '/v1')}:predict", [body], {"content-type": "application/json"}
    )
    return Call(request, lambda response: list(parse_object(response.body)["predictions"]))
