"""Keyed tables."""

from functools import partial

from opserve._api import schemas
from opserve._api.bodies.encode import Encoded, accepted_form
from opserve._api.inference import answer_inference, answer_with_copy, stream_download
from opserve._api.openapi import IF_VERSION, TENSOR_REPLY, json_body
from opserve._api.receiving import read_control_json
from opserve._api.responses import json_reply
from opserve._api.route import Call, new_router, traits
from opserve._runtime.names import stored_table_name
from opserve._storage.formats.table_schema import read_schema

router = new_router("tables")


@router.post("/v2/tables/{name}/{verb}", response_model=None, include_in_schema=False)  # Each verb has its own entry.
@traits("table", reads_query=True, on_owner=True)
async def run_verb(call: Call, name: str, verb: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.verb, call.context, name, verb))


@router.get("/v2/tables", response_model=schemas.TableList)
@traits("table", "get", on_owner=True)
async def list_tables(call: Call) -> Encoded:
    return json_reply({"tables": await call.endpoints.tables.describe_all(call.context)})


@router.get("/v2/tables/{name}", response_model=schemas.TableDescription)
@traits("table", "get", on_owner=True)
async def table_metadata(call: Call, name: str) -> Encoded:
    return json_reply(await call.endpoints.tables.describe(stored_table_name(name), call.context))


@router.get("/v2/tables/{name}/rows", **TENSOR_REPLY)
@traits("table", "rows", on_owner=True)
async def download_rows(call: Call, name: str) -> Encoded | None:
    tables = call.endpoints.tables
    stored_name = stored_table_name(name)
    if accepted_form(call.headers.get("accept", "")) is not None:
        return await answer_with_copy(call, await tables.copy_rows(stored_name, call.context))
    await stream_download(call, partial(tables.open_rows, stored_name, call.context))
    return None


@router.put("/v2/tables/{name}", response_model=schemas.TableDescription, dependencies=json_body(schemas.TableSchema))
@traits("table", "create", on_owner=True)
async def make_table(call: Call, name: str) -> Encoded:
    call.context.check_may_write()
    schema = read_schema(await read_control_json(call))
    return json_reply(await call.endpoints.create_table(call.context, name, schema))


@router.delete("/v2/tables/{name}", response_model=schemas.InferenceReply, openapi_extra={"parameters": [IF_VERSION]})
@traits("table", "drop", reads_query=True, on_owner=True)
async def drop_table(call: Call, name: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.table_drop, call.context, name))


@router.get("/v2/cluster", response_model=schemas.Cluster)
@traits("table", "cluster", on_owner=True)
async def describe_cluster(call: Call) -> Encoded:
    return json_reply(await call.endpoints.tables.describe_cluster(call.context))
