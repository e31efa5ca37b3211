"""Ops and pipelines."""

from functools import partial

from opserve._api import schemas
from opserve._api.bodies.encode import Encoded
from opserve._api.inference import answer_inference
from opserve._api.openapi import takes_tensors
from opserve._api.responses import json_reply
from opserve._api.route import Call, new_router, traits
from opserve._server.metadata import describe_op
from opserve_kernels._api import find_op

router = new_router("ops")


@router.post("/v2/ops/{op}", response_model=None, include_in_schema=False)  # The document has a path for each op.
@traits("op", reads_query=True)
async def run_op(call: Call, op: str) -> Encoded | None:
    return await answer_inference(call, partial(call.endpoints.op, call.context, op))


@router.post("/v2/pipeline", **takes_tensors(schemas.PipelineRequest))
@traits("pipeline", reads_query=True)
async def run_pipeline(call: Call) -> Encoded | None:
    return await answer_inference(call, lambda: call.endpoints.pipeline)


@router.get("/v2/ops", response_model=schemas.OpList)
async def list_ops(call: Call) -> Encoded:
    return json_reply({"ops": [describe_op(variant) for variant in call.endpoints.ops.values()]})


@router.get("/v2/ops/{op}", response_model=schemas.OpDescription)
async def explain_op(call: Call, op: str) -> Encoded:
    return json_reply(describe_op(find_op(op, call.endpoints.ops)))
