"""What the routes tell FastAPI about their bodies, and the further routes that stand for each op and each verb."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from fastapi import Body, Depends
from pydantic import BaseModel
from starlette.routing import BaseRoute

from opserve._api.bodies.encode import JSON, NPY
from opserve._api.route import Call, new_router
from opserve._api.schemas import InferenceReply, InferenceRequest
from opserve._tables.verbs import VERBS, Verb
from opserve_client._wire.table_values import COLUMN_PREFIX
from opserve_kernels._api import BACKENDS, NAMES, Op, OpVariant, names_of

_STRING = {"type": "string"}
_FILE = {"type": "string", "format": "binary"}
# Generators know this type, and the bytes decide the form anyway.
_ANY_FILE = {"application/octet-stream": {"schema": _FILE | {"description": "A .npy file, or an image."}}}
TENSOR_REPLY: dict[str, Any] = {
    "response_model": InferenceReply,
    "responses": {200: {"description": "The outputs", "content": {NPY: {"schema": _FILE}}}},
}


def json_body(schema: type[BaseModel], is_required: bool = True) -> list[Any]:
    """Return the `dependencies` that document a route's JSON body."""

    def document(body: Any = Body(... if is_required else None)) -> None:  # noqa: B008
        pass

    document.__annotations__["body"] = schema
    return [Depends(document)]


def takes_tensors(
    schema: type[BaseModel] = InferenceRequest, content: dict[str, Any] | None = None, query: Iterable[Any] = ()
) -> dict[str, Any]:
    """Return the options of a route whose request and reply hold tensors."""
    extra = {"requestBody": {"content": _ANY_FILE | (content or {})}, "parameters": list(query)}
    return {**TENSOR_REPLY, "dependencies": json_body(schema, is_required=False), "openapi_extra": extra}


def _query(name: str, description: str, schema: Any) -> dict[str, Any]:
    return {"name": name, "in": "query", "description": description, "schema": schema}


IF_VERSION = _query("if_version", "Write only over this version; 0 means a new name.", {"type": "integer"})


def verb_query(verb: Verb) -> list[dict[str, Any]]:
    query = [_query(each.name, each.doc, each.kind.schema) for each in verb.parameters]
    if "after" in verb.tensors:
        query.append(_query("after", "The page starts after this key.", _STRING))
    return query


def _example(op: Op) -> dict[str, Any]:
    inputs = []
    for tensor in op.tensors:
        if tensor.name in op.example:
            values = np.asarray(op.example[tensor.name], tensor.list_type)
            datatype = NAMES.get(values.dtype, "BYTES")
            data = values.ravel().tolist()
            inputs.append({"name": tensor.name, "datatype": datatype, "shape": list(values.shape), "data": data})
    parameters = {name: value for name, value in op.example.items() if name not in op.tensor_names}
    return {"inputs": inputs, "parameters": parameters}


def _op_options(op: Op) -> dict[str, Any]:
    files = {tensor.name: _FILE | {"description": ", ".join(names_of(tensor.datatypes))} for tensor in op.tensors}
    content = {
        JSON: {"example": _example(op)},
        "multipart/form-data": {"schema": {"type": "object", "properties": files}},
    }
    query = [
        *(_query(each.name, f"{each.doc} Default: {each.default_text}.", each.kind.schema) for each in op.parameters),
        _query("backend", "The back end for this request.", {"type": "string", "enum": list(BACKENDS)}),
        *(_query(name, 'A resident tensor, as "@name", or a number.', _STRING) for name in op.tensor_names),
        _query("out", 'Store the result as the resident tensor "@name".', _STRING),
        IF_VERSION,
    ]
    return takes_tensors(content=content, query=query)


def _operation_id(variant: OpVariant) -> str:
    """Generators drop a trailing underscore, so an op that overwrites its tensor would take the plain one's name."""
    if variant.op.function is not None:  # It could otherwise take the id of another route.
        return f"plugin_{variant.name}"
    return f"{variant.name}in_place" if variant.mutates else variant.name


def _verb_description(verb: Verb) -> str:
    tensors = list(verb.tensors)
    if verb.takes_columns:
        tensors.append(f"{COLUMN_PREFIX}NAME")
    return f"Tensors: {', '.join(tensors) or 'none'}."


def _op_signature(call: Call) -> None:
    pass


def _verb_signature(call: Call, name: str) -> None:
    pass


def catalogue_routes(variants: Mapping[str, OpVariant]) -> Iterator[BaseRoute]:
    """Yield a route for each op and verb. They are only for the document, since one route serves each kind."""
    ops = new_router("ops")
    for name, variant in variants.items():
        register = ops.post(
            f"/v2/ops/{name}", name=_operation_id(variant), summary=variant.doc, **_op_options(variant.op)
        )
        register(_op_signature)
    verbs = new_router("tables")
    for name, verb in VERBS.items():
        options = takes_tensors(query=verb_query(verb))
        register = verbs.post(
            f"/v2/tables/{{name}}/{name}",
            name=f"table_{name}",
            summary=verb.doc,
            description=_verb_description(verb),
            **options,
        )
        register(_verb_signature)
    yield from ops.routes
    yield from verbs.routes
