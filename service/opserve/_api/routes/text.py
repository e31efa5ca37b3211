"""Embeddings and reranking, as OpenAI's and Cohere's clients ask for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opserve._api import schemas
from opserve._api.bodies import text_tasks
from opserve._api.bodies.encode import Encoded
from opserve._api.bodies.text_tasks import Embeddings, Rerank, Task
from opserve._api.forwarding import forward, forward_body
from opserve._api.openapi import json_body
from opserve._api.receiving import read_body
from opserve._api.responses import json_reply
from opserve._api.route import Call, new_router, traits
from opserve._repository.repository import Repository
from opserve._runtime.record import DECODING
from opserve._server.exchange import exchange
from opserve_kernels._api import text_cost

router = new_router("text", schemas.OpenAIError)


async def _answer(call: Call, kind: type[Task]) -> Encoded | None:
    context = call.context
    body = await read_body(call)
    context.record.enter(DECODING)
    task, request = await context.run(partial(text_tasks.read_task, kind, body), text_cost(len(body)))
    owner = call.plane.owner
    if owner is not None and owner.is_needed(task.model):
        await forward_body(call, [body])
        return None
    handle = partial(text_tasks.run_task, task, call.endpoints)
    return await exchange(request, handle, partial(text_tasks.write_reply, task, context), context)


@router.post("/v1/embeddings", response_model=schemas.EmbeddingList, dependencies=json_body(Embeddings))
@traits("model")
async def embeddings(call: Call) -> Encoded | None:
    return await _answer(call, Embeddings)


@router.post(
    "/v2/rerank",
    name="rerank_v2",
    response_model=schemas.Ranking,
    responses={"default": {"model": schemas.Error, "description": "A refusal"}},
    dependencies=json_body(Rerank),
)
@router.post("/v1/rerank", response_model=schemas.Ranking, dependencies=json_body(Rerank))
@traits("model")
async def rerank(call: Call) -> Encoded | None:
    return await _answer(call, Rerank)


async def _describe(call: Call, describe: Callable[[Repository], Any]) -> Encoded | None:
    if call.plane.owner is not None and call.plane.owner.runs_everything:
        await forward(call)
        return None
    return json_reply(describe(call.endpoints.repository))


@router.get("/v1/models", response_model=schemas.TextModelList)
async def list_text_models(call: Call) -> Encoded | None:
    return await _describe(call, lambda repository: {"object": "list", "data": text_tasks.models(repository)})


@router.get("/v1/models/{name}", response_model=schemas.TextModel)
async def text_model(call: Call, name: str) -> Encoded | None:
    return await _describe(call, lambda repository: text_tasks.model(repository, name))
