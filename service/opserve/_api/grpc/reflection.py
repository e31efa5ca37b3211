"""Answers gRPC's server reflection, so that a tool such as grpcurl needs no .proto files."""

from typing import Any

import grpc

from opserve._api.grpc.methods import HEALTH, INFERENCE
from opserve._api.grpc.tensors import parse
from opserve._storage.formats.protocol import message_class, own_pool

REFLECTION = "grpc.reflection.v1.ServerReflection"
# Older tools know it only by this name. Its messages are the same.
OLD_REFLECTION = "grpc.reflection.v1alpha.ServerReflection"
METHOD = "ServerReflectionInfo"


def _with_imports(file: Any) -> list[bytes]:
    return [file.serialized_pb, *(each for imported in file.dependencies for each in _with_imports(imported))]


def _file_with(symbol: str) -> Any:
    try:
        return own_pool().FindFileContainingSymbol(symbol)
    except KeyError:  # That look-up knows no methods.
        return own_pool().FindMethodByName(symbol).containing_service.file


def _response(request: Any) -> dict[str, Any]:
    asked = request.WhichOneof("message_request")
    if asked == "list_services":
        return {"list_services_response": {"service": [{"name": name} for name in (INFERENCE, HEALTH, REFLECTION)]}}
    if asked == "all_extension_numbers_of_type":  # No message here has extensions.
        name = own_pool().FindMessageTypeByName(request.all_extension_numbers_of_type).full_name
        return {"all_extension_numbers_response": {"base_type_name": name}}
    if asked == "file_by_filename":
        file = own_pool().FindFileByName(request.file_by_filename)
    elif asked == "file_containing_symbol":
        file = _file_with(request.file_containing_symbol)
    else:
        raise KeyError(asked)
    return {"file_descriptor_response": {"file_descriptor_proto": _with_imports(file)}}


def reflect(data: bytes) -> bytes:
    request = parse(message_class("grpc.reflection.v1.ServerReflectionRequest"), data)
    try:
        response = _response(request)
    except KeyError:
        code, message = grpc.StatusCode.NOT_FOUND.value
        response = {"error_response": {"error_code": code, "error_message": message}}
    kind = message_class("grpc.reflection.v1.ServerReflectionResponse")
    return bytes(kind(valid_host=request.host, original_request=request, **response).SerializeToString())
