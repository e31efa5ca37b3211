"""The OpenAPI document: the table of routes, and a path for each op and for each verb of a table."""

import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from opserve._http.bodies.encode import JSON, NPY, Encoded
from opserve._tables.verbs import VERBS, Verb
from opserve_client._wire.tensors import DATATYPES, NAMES
from opserve_kernels._api import BACKENDS, VARIANTS, OpVariant, names_of

if TYPE_CHECKING:
    from opserve._http.routes import Route

_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5/swagger-ui"
_STRING = {"type": "string"}
_FILE = {"type": "string", "format": "binary"}


def _reference(name: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{name}"}


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def _list(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


_SCHEMAS = {
    "Tensor": _object(
        "name",
        "datatype",
        "shape",
        name=_STRING,
        datatype={"type": "string", "enum": list(DATATYPES)},
        shape=_list({"type": "integer", "minimum": 0}),
        data=_list({}),
        parameters=_object(binary_data_size={"type": "integer"}),
    ),
    "Request": _object(
        id=_STRING,
        inputs=_list(_reference("Tensor")),
        parameters=_object(),
        pipeline=_object(
            "steps",
            steps=_list(
                _object("name", name=_STRING, op=_STRING, table=_STRING, model=_STRING, version=_STRING, args=_object())
            ),
            outputs=_object(),
        ),
        outputs=_list(_object("name", name=_STRING, parameters=_object(binary_data={"type": "boolean"}))),
    ),
    "Reply": _object(
        model_name=_STRING, model_version=_STRING, id=_STRING, parameters=_object(), outputs=_list(_reference("Tensor"))
    ),
    "Error": _object("error", "code", error=_STRING, code=_STRING),
}
_ERROR = {"description": "A refusal", "content": {JSON: {"schema": _reference("Error")}}}
_RESULT = {"description": "The outputs", "content": {JSON: {"schema": _reference("Reply")}, NPY: {"schema": _FILE}}}
_BODIES: dict[str, Any] = {JSON: {"schema": _reference("Request")}, NPY: {"schema": _FILE}}
_SUCCESS = {"description": "Success", "content": {JSON: {"schema": {}}}}


def _query(name: str, description: str, schema: Any) -> dict[str, Any]:
    return {"name": name, "in": "query", "description": description, "schema": schema}


def _op_operation(variant: OpVariant) -> dict[str, Any]:
    op = variant.op
    given = (tensor for tensor in op.tensors if tensor.name in op.example)
    tensors = {tensor.name: np.asarray(op.example[tensor.name], tensor.list_type) for tensor in given}
    example = {
        "inputs": [
            {
                "name": name,
                "datatype": NAMES.get(tensor.dtype, "BYTES"),
                "shape": tensor.shape,
                "data": tensor.ravel().tolist(),
            }
            for name, tensor in tensors.items()
        ],
        "parameters": {name: value for name, value in op.example.items() if name not in tensors},
    }
    files = {tensor.name: _FILE | {"description": ", ".join(names_of(tensor.datatypes))} for tensor in op.tensors}
    bodies = _BODIES | {JSON: _BODIES[JSON] | {"example": example}, "multipart/form-data": {"schema": _object(**files)}}
    return {
        "operationId": variant.name,
        "summary": variant.doc,
        "tags": ["ops"],
        "parameters": [
            *(
                _query(each.name, f"{each.doc} Default: {each.default_text}.", each.kind.schema)
                for each in op.parameters
            ),
            _query("backend", "The back end for this request.", {"type": "string", "enum": list(BACKENDS)}),
            *(_query(name, 'A resident tensor, as "@name", or a number.', _STRING) for name in op.tensor_names),
            _query("out", 'Store the result as the resident tensor "@name".', _STRING),
            _query("if_version", "Write only over this version; 0 means a new name.", {"type": "integer"}),
        ],
        "requestBody": {"content": bodies},
        "responses": {"200": _RESULT, "default": _ERROR},
    }


def _verb_operation(verb: Verb) -> dict[str, Any]:
    tensors = [*verb.tensors, *["columns.NAME"] * verb.takes_columns]
    return {
        "operationId": f"table_{verb.name}",
        "summary": verb.doc,
        "description": f"Tensors: {', '.join(tensors)}.",
        "tags": ["tables"],
        "parameters": [
            {"name": "name", "in": "path", "required": True, "schema": _STRING},
            *(_query(each.name, each.doc, each.kind.schema) for each in verb.parameters),
        ],
        "requestBody": {"content": _BODIES},
        "responses": {"200": _RESULT, "default": _ERROR},
    }


def _operation(route: "Route") -> dict[str, Any]:
    name, in_path = route.handler.__name__, re.findall("{(.*?)}", route.path)
    operation: dict[str, Any] = {
        "operationId": re.sub(r"\W", "_", f"{name}{route.path}_{route.method.lower()}"),
        "summary": name.replace("_", " ").title(),
        "tags": [route.tag],
        "parameters": [{"name": each, "in": "path", "required": True, "schema": _STRING} for each in in_path],
        "responses": {"200": _RESULT if route.takes_tensors else _SUCCESS, "default": _ERROR},
    }
    if route.body is not None:
        return operation | {"requestBody": {"content": {JSON: {"schema": route.body.model_json_schema()}}}}
    return operation | {"requestBody": {"content": _BODIES}} if route.takes_tensors else operation


def document(routes: Iterable["Route"]) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    paths |= {f"/v2/ops/{name}": {"post": _op_operation(variant)} for name, variant in VARIANTS.items()}
    paths |= {f"/v2/tables/{{name}}/{name}": {"post": _verb_operation(verb)} for name, verb in VERBS.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": "opserve", "version": version("opserve")},
        "servers": [{"url": "."}],
        "paths": paths,
        "components": {"schemas": _SCHEMAS},
    }


def swagger_page(root: str) -> Encoded:
    """Return the page for /docs. `root` is relative, so that the page works behind a proxy that strips a prefix."""
    page = f"""<!DOCTYPE html><title>opserve</title><link rel="stylesheet" href="{_SWAGGER}.css"><div id="api"></div>
<script src="{_SWAGGER}-bundle.js"></script>
<script>SwaggerUIBundle({{url: '{root}openapi.json', dom_id: '#api', deepLinking: true}})</script>"""
    return Encoded([page.encode()], {"content-type": "text/html; charset=utf-8"})
