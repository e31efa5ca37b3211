"""Resident tensors."""

from functools import partial

from opserve._api import schemas
from opserve._api.bodies.encode import JSON, Encoded, accepted_form, check_json_fits
from opserve._api.inference import answer_inference, answer_with_copy, stream_download
from opserve._api.openapi import IF_VERSION, TENSOR_REPLY, takes_tensors
from opserve._api.responses import json_reply
from opserve._api.route import Call, new_router, traits
from opserve._tensors.residents import copy_tensor, describe_tensor, open_tensor
from opserve_kernels._api import BYTES

router = new_router("tensors")


@router.get("/v2/tensors", response_model=schemas.ResidentList)
@traits("tensor", "get", on_owner=True)
async def list_tensors(call: Call) -> Encoded:
    residents = call.endpoints.store.all()
    return json_reply({"tensors": [describe_tensor(name, resident) for name, resident in residents.items()]})


@router.get("/v2/tensors/{name}/metadata", response_model=schemas.ResidentTensor)
@traits("tensor", "get", on_owner=True)
async def tensor_metadata(call: Call, name: str) -> Encoded:
    return json_reply(describe_tensor(name, call.endpoints.store.find(name)))


@router.get("/v2/tensors/{name}", **TENSOR_REPLY)
@traits("tensor", "get", on_owner=True)
async def download_tensor(call: Call, name: str) -> Encoded | None:
    store = call.endpoints.store
    context = call.context
    if accepted_form(call.headers.get("accept", "")) == JSON or store.find(name).array.dtype == BYTES:
        check_json_fits(store.find(name).array.size, store.available_bytes(context.account))
        return await answer_with_copy(call, await copy_tensor(store, name, context))
    await stream_download(call, partial(open_tensor, store, name, context))
    return None


@router.put("/v2/tensors/{name}", **takes_tensors(query=[IF_VERSION]))
@traits("tensor", "put", reads_query=True, on_owner=True)
async def upload_tensor(call: Call, name: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.upload, call.context, name), is_upload=True)


@router.delete("/v2/tensors/{name}", response_model=schemas.InferenceReply, openapi_extra={"parameters": [IF_VERSION]})
@traits("tensor", "delete", reads_query=True, on_owner=True)
async def remove_tensor(call: Call, name: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.deletion, call.context, name))
