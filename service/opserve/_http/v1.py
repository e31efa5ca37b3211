"""OpenAI's embeddings and the common form of reranking, as translations onto saved pipelines."""

import base64
import json
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from opserve._core.context import RequestContext
from opserve._core.messages import Reply, Request
from opserve._dataplane.endpoints import Endpoints
from opserve._dataplane.plane import exchange
from opserve._dataplane.refusals import Refusal
from opserve._errors import NotFoundError
from opserve._formats.documents import Document, validate
from opserve._formats.request_json import parse_request_json
from opserve._http.bodies.encode import JSON, Encoded
from opserve._http.responses import json_reply
from opserve._models.tokenizer import check_text_size
from opserve._pipelines.saved import LOGITS, SavedPipeline
from opserve._repository.repository import Model, Repository
from opserve_client._wire.tensors import BYTES, UnrepresentableError
from opserve_kernels._api import (
    FP32,
    TEXT_COST,
    Array,
    InvalidArgumentError,
    UnsupportedError,
    call,
    charge_memory,
    may_scan,
    show,
)

MAX_TEXTS = 4096
_BATCH = 32  # A run's memory grows with its rows and the square of its longest text, so long lists go in parts.
_BYTES_PER_NUMBER = 50
_NOTES = ("user", "priority")  # Other servers' clients send these, and they change no answer.
# Other servers have these options. Each is taken with the values that ask for what is done here anyway.
_AS_DONE_HERE: dict[str, tuple[Any, ...]] = {
    "truncate": (True, "END"),
    "truncation": (True,),
    "rank_fields": (["text"],),
    "normalized": (True,),
    "embedding_type": ("float",),
    "late_chunking": (False,),
    "add_special_tokens": (True,),
    "max_chunks_per_doc": (1,),
    "raw_scores": (False,),
}


def _listed(given: Any) -> Any:
    items = [given] if isinstance(given, str) else given
    if isinstance(items, list) and items and isinstance(items[0], int | list):
        raise ValueError(
            "must be text, not token ids, which would be another tokenizer's;"
            " give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False"
        )
    if isinstance(items, list) and not 0 < len(items) <= MAX_TEXTS:
        raise ValueError(f"must hold 1 to {MAX_TEXTS} texts, not {len(items)}")
    return items


def _texts_of_documents(given: Any) -> Any:
    items = given if given == [] else _listed(given)
    return [each.get("text") if isinstance(each, dict) else each for each in items] if type(items) is list else items


def _encoded(what: str, text: str) -> bytes:
    try:
        check_text_size(what, encoded := text.encode())
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} is not valid Unicode: it holds half of a surrogate pair") from None
    return encoded


def _column(name: str, texts: list[str]) -> Array:
    return np.array([_encoded(f"{name}[{at}]", text) for at, text in enumerate(texts)], BYTES)


def _check_finite(result: Array) -> None:
    if not np.isfinite(result).all():
        raise UnrepresentableError("the pipeline gave NaN or an infinity, which JSON cannot hold")


class _Task(Document):
    """A request's body, and how it maps onto a pipeline's signature."""

    takes: ClassVar[tuple[str, ...]]
    gives: ClassVar[str]
    rank: ClassVar[int]
    model: str

    @classmethod
    def suits(cls, model: Model) -> bool:
        if not isinstance(model, SavedPipeline) or cls.gives not in model.definition.outputs:
            return False
        return {port.name: port.dtype for port in model.inputs} == dict.fromkeys(cls.takes, BYTES)

    @abstractmethod
    def inputs(self) -> dict[str, Array]: ...

    @abstractmethod
    def reply(self, outputs: dict[str, Array], tokens: int) -> Encoded: ...


class Embeddings(_Task):
    takes, gives, rank = ("text",), "embedding", 2
    input: Annotated[list[str], BeforeValidator(_listed)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, strict=True)

    def inputs(self) -> dict[str, Array]:
        return {"text": _column("input", self.input)}

    def reply(self, outputs: dict[str, Array], tokens: int) -> Encoded:
        result = outputs[self.gives]
        if self.dimensions is not None and self.dimensions != result.shape[1]:
            if self.dimensions > result.shape[1]:
                raise InvalidArgumentError(f"dimensions is {self.dimensions}, but the model gives {result.shape[1]}")
            result = call("normalize", x=result[:, : self.dimensions])
        as_text = self.encoding_format == "float"
        may_scan((_BYTES_PER_NUMBER if as_text else 2) * TEXT_COST * result.size)
        charge_memory((_BYTES_PER_NUMBER if as_text else 20) * result.size)
        if as_text:
            _check_finite(result)
        rows = (row.tolist() if as_text else base64.b64encode(row.astype("<f4")).decode() for row in result)
        # One call of `dumps` for everything would hold the GIL all the while.
        data = (json.dumps({"object": "embedding", "index": at, "embedding": row}) for at, row in enumerate(rows))
        rest = {"object": "list", "model": self.model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
        return Encoded([f'{json.dumps(rest)[:-1]}, "data": [{", ".join(data)}]}}'.encode()], {"content-type": JSON})


class Rerank(_Task):
    takes, gives, rank = ("text", "text_pair"), "score", 1
    query: str
    documents: Annotated[list[str], BeforeValidator(_texts_of_documents)]
    top_n: int = Field(default=0, ge=0, strict=True)  # As in vLLM, 0 means all.
    return_documents: bool = False

    def inputs(self) -> dict[str, Array]:
        query = np.array([_encoded("query", self.query)] * len(self.documents), BYTES)
        return {"text": query, "text_pair": _column("documents", self.documents)}

    def reply(self, outputs: dict[str, Array], tokens: int) -> Encoded:
        result = outputs[self.gives]
        _check_finite(result)
        may_scan(_BYTES_PER_NUMBER * TEXT_COST * result.size)
        results = [
            {"index": at, "relevance_score": float(result[at])}
            | ({"document": {"text": self.documents[at]}} if self.return_documents else {})
            for at in np.argsort(-outputs.get(LOGITS, result), kind="stable")[: self.top_n or None].tolist()
        ]
        return json_reply({"model": self.model, "results": results, "usage": {"total_tokens": tokens}})


def _members_to_act_on(members: dict[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, value in members.items():
        if value is None or name in _NOTES:
            continue
        if name not in _AS_DONE_HERE:
            kept[name] = value
        elif value not in _AS_DONE_HERE[name]:
            raise UnsupportedError(f"{name} can only be {json.dumps(_AS_DONE_HERE[name][0])} here, not {show(value)}")
    return kept


class _Translation:
    """One request, from its body through its pipeline to its reply."""

    def __init__(self, kind: type[_Task], endpoints: Endpoints) -> None:
        self._kind, self._endpoints = kind, endpoints

    def decode(self, body: memoryview) -> tuple[Request, Callable[[Reply], Encoded]]:
        may_scan(TEXT_COST * len(body))
        self._task = task = validate(self._kind, _members_to_act_on(parse_request_json(body)), "the body")
        return Request(task.inputs(), text_bytes=len(body)), self._encode

    def _encode(self, reply: Reply) -> Encoded:
        return self._task.reply(reply.outputs, reply.parameters["tokens"])

    async def run(self, request: Request, context: RequestContext) -> Reply:
        task = self._task
        version, model = self._endpoints.repository.find(task.model, None)
        if not isinstance(model, SavedPipeline) or not task.suits(model):
            raise InvalidArgumentError(
                f"{show(task.model)} is no saved pipeline that takes BYTES {' and '.join(task.takes)}"
                f" and gives {task.gives}; `opserve import` makes one"
            )
        if not len(request.inputs["text"]):
            return Reply("", "", {task.gives: np.zeros(0, FP32)}, {"tokens": 0})
        if isinstance(task, Rerank):
            model = model.with_logits
        infer = partial(self._endpoints.saved_pipeline, task.model, version, model)
        wanted = [name for name in (task.gives, LOGITS, "tokens") if name in model.definition.outputs]
        # Texts of like length share a part, so that little of it is padding.
        order, parts = np.argsort([*map(len, request.inputs[task.takes[-1]])], kind="stable"), []
        for rows in (order[at : at + _BATCH] for at in range(0, len(order), _BATCH)):
            inputs = {name: column[rows] for name, column in request.inputs.items()}
            parts.append(outputs := (await infer(Request(inputs, outputs=wanted), context)).outputs)
            self._check_outputs(outputs, len(rows), parts[0][task.gives].shape[1:])
        return await context.compute(partial(self._joined, parts, order))

    def _check_outputs(self, outputs: dict[str, Array], rows: int, row_shape: tuple[int, ...]) -> None:
        task, result = self._task, outputs[self._task.gives]
        if result.dtype != FP32 or result.ndim != task.rank or result.shape != (rows, *row_shape):
            wanted = "[n, d]" if task.rank == 2 else "[n]"
            raise InvalidArgumentError(
                f"{task.model!r} must give {task.gives} as FP32 {wanted}, with a row for each text"
            )
        if "tokens" in outputs and outputs["tokens"].dtype.kind not in "iu":
            raise InvalidArgumentError(f"{task.model!r} must give tokens as integers")

    def _joined(self, parts: list[dict[str, Array]], order: Array) -> Reply:
        nbytes = sum(part[self._task.gives].nbytes for part in parts)
        may_scan(4 * nbytes)
        charge_memory(2 * nbytes)
        tokens = sum(int(part["tokens"].sum()) for part in parts if "tokens" in part)
        names = parts[0].keys() - {"tokens"}
        outputs = {name: np.concatenate([part[name] for part in parts])[np.argsort(order)] for name in names}
        return Reply("", "", outputs, {"tokens": tokens})


async def answer(kind: type[_Task], endpoints: Endpoints, context: RequestContext, body: memoryview) -> Encoded:
    translation = _Translation(kind, endpoints)
    return await exchange(context, partial(translation.decode, body), translation.run)


def model(repository: Repository, name: str) -> dict[str, Any]:
    found = repository.find(name, None)[1]
    if not (isinstance(found, SavedPipeline) and (Embeddings.suits(found) or Rerank.suits(found))):
        raise NotFoundError(f"{show(name)} neither embeds nor reranks text; it is under /v2/models")
    return {"id": name, "object": "model", "created": int(found.modified), "owned_by": "opserve"}


def models(repository: Repository) -> list[dict[str, Any]]:
    listed = []
    for name in repository.names():
        with suppress(NotFoundError):
            listed.append(model(repository, name))
    return listed


def error_reply(refusal: Refusal) -> Encoded:
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    return json_reply(
        {"error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}}, refusal.status
    )
