"""Keyed tables."""

from functools import partial

from opserve._api import schemas
from opserve._api.bodies.decode import query_fields
from opserve._api.bodies.encode import JSON, Encoded, accepted_form, check_json_fits, json_values_bytes
from opserve._api.inference import answer_inference, answer_with_copy, stream_download
from opserve._api.openapi import IF_VERSION, TENSOR_REPLY, json_body, verb_query
from opserve._api.receiving import read_body, read_control_json
from opserve._api.responses import json_reply
from opserve._api.route import Call, new_router, traits
from opserve._runtime.context import LONG_TEXT_BYTES
from opserve._runtime.messages import Request
from opserve._runtime.names import stored_table_name
from opserve._runtime.record import COMPUTING, DECODING, ENCODING, IN_TRANSIT
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._storage.formats.table_schema import read_index_settings, read_new_columns, read_schema
from opserve._storage.formats.texts import packed_bytes
from opserve._tables.records import read_records, upsert_of, write_page
from opserve._tables.tables import with_keys_as_asked
from opserve._tables.verbs import KEYS_AS_TEXT, VERBS
from opserve_kernels._api import InvalidArgumentError, text_cost

router = new_router("tables")


@router.post(
    "/v2/tables/{name}/records",
    response_model=schemas.TableVersion,
    dependencies=json_body(schemas.TableRecords),
    openapi_extra={"parameters": [*verb_query(VERBS["upsert"]), IF_VERSION]},
)
@traits("table", "upsert", reads_query=True, on_owner=True)
async def upsert_records(call: Call, name: str) -> Encoded:
    context = call.context
    upsert = call.endpoints.verb(context, name, "upsert")
    options = query_fields(call.query)
    refuse_unknown("this route", "query parameter", options, ["if_absent", "if_version"])
    body = await read_body(call)
    context.record.enter(DECODING)
    context.may_use_loop = len(body) <= LONG_TEXT_BYTES
    table = await call.endpoints.tables.find(stored_table_name(name), context)
    request = await context.run(lambda: upsert_of(read_records(body), table.schema), text_cost(len(body)))
    request.parameters |= options
    request.text_bytes = len(body)
    request.idempotency_key = call.headers.get("idempotency-key")
    context.record.enter(COMPUTING)
    reply = await upsert(request, context)
    context.record.enter(IN_TRANSIT)
    return json_reply({"version": reply.parameters["version"]})


@router.get(
    "/v2/tables/{name}/records",
    response_model=schemas.PageOfRecords,
    openapi_extra={"parameters": verb_query(VERBS["scan"])},
)
@traits("table", "scan", reads_query=True, on_owner=True)
async def page_records(call: Call, name: str) -> Encoded:
    context = call.context
    tables = call.endpoints.tables
    scan = call.endpoints.verb(context, name, "scan")
    fields = query_fields(call.query)
    context.record.enter(COMPUTING)
    outputs = (await scan(Request(parameters=fields, text_bytes=len(call.query)), context)).outputs
    context.record.enter(ENCODING)
    table = tables.peek(stored_table_name(name)) or await tables.find(stored_table_name(name), context)
    limit = VERBS["scan"].read_parameters({"limit": fields.get("limit")})["limit"]
    values = sum(tensor.size for tensor in outputs.values())
    check_json_fits(values, call.plane.settings.max_memory_bytes)
    context.charge(json_values_bytes(values) + len(outputs["keys"]) * sum(map(len, outputs)))
    cost = text_cost(json_values_bytes(values))
    if context.scheduler.fits_event_loop(cost):  # A few texts may still be long.
        cost = text_cost(sum(map(packed_bytes, outputs.values())))
    pieces = await context.run(partial(write_page, outputs, table.schema, limit), cost)
    context.record.enter(IN_TRANSIT)
    return Encoded([*pieces], {"content-type": JSON})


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
@traits("table", "rows", reads_query=True, on_owner=True)
async def download_rows(call: Call, name: str) -> Encoded | None:
    tables = call.endpoints.tables
    stored_name = stored_table_name(name)
    options = query_fields(call.query)
    refuse_unknown("this route", "query parameter", options, [KEYS_AS_TEXT.name])
    as_text = KEYS_AS_TEXT.read(options.get(KEYS_AS_TEXT.name, False))
    if accepted_form(call.headers.get("accept", "")) is not None:
        reply = await tables.copy_rows(stored_name, call.context)
        reply.outputs = await with_keys_as_asked(reply.outputs, as_text, call.context)
        return await answer_with_copy(call, reply)
    if as_text:
        raise InvalidArgumentError(f"keys_as_text needs the header Accept: {JSON}")
    await stream_download(call, partial(tables.open_rows, stored_name, call.context))
    return None


@router.put("/v2/tables/{name}", response_model=schemas.TableDescription, dependencies=json_body(schemas.TableSchema))
@traits("table", "create", on_owner=True)
async def make_table(call: Call, name: str) -> Encoded:
    call.context.check_may_write()
    schema = read_schema(await read_control_json(call))
    return json_reply(await call.endpoints.create_table(call.context, name, schema))


@router.patch("/v2/tables/{name}", response_model=schemas.TableDescription, dependencies=json_body(schemas.NewColumns))
@traits("table", "alter", on_owner=True)
async def add_columns(call: Call, name: str) -> Encoded:
    call.context.check_may_write()
    columns = read_new_columns(await read_control_json(call))
    return json_reply(await call.endpoints.add_columns(call.context, name, columns))


@router.put(
    "/v2/tables/{name}/indexes/{column:path}",
    response_model=schemas.TableDescription,
    dependencies=json_body(schemas.IndexSettings, is_required=False),
)
@traits("table", "alter", on_owner=True, takes_any_name=True)
async def create_index(call: Call, name: str, column: str) -> Encoded:
    call.context.check_may_write()
    settings = read_index_settings(await read_control_json(call))
    return json_reply(await call.endpoints.tables.set_index(stored_table_name(name), column, settings, call.context))


@router.delete("/v2/tables/{name}/indexes/{column:path}", response_model=schemas.TableDescription)
@traits("table", "alter", on_owner=True, takes_any_name=True)
async def drop_index(call: Call, name: str, column: str) -> Encoded:
    call.context.check_may_write()
    return json_reply(await call.endpoints.tables.set_index(stored_table_name(name), column, None, call.context))


@router.delete("/v2/tables/{name}", response_model=schemas.InferenceReply, openapi_extra={"parameters": [IF_VERSION]})
@traits("table", "drop", reads_query=True, on_owner=True)
async def drop_table(call: Call, name: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.table_drop, call.context, name))


@router.get("/v2/cluster", response_model=schemas.Cluster)
@traits("table", "cluster", on_owner=True)
async def describe_cluster(call: Call) -> Encoded:
    return json_reply(await call.endpoints.tables.describe_cluster(call.context))
