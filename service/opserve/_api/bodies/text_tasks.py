"""OpenAI's embeddings and the common form of reranking, as translations onto saved pipelines."""

import base64
import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool

from opserve._api.bodies.encode import JSON, Encoded
from opserve._api.responses import json_reply
from opserve._models.tokenizer import check_text_size
from opserve._pipelines.saved import LOGITS, SavedPipeline
from opserve._repository.repository import Model, Repository
from opserve._runtime.context import RequestContext
from opserve._runtime.errors import NotFoundError
from opserve._runtime.messages import Reply, Request
from opserve._server.endpoints import Endpoints
from opserve._storage.formats.documents import Document, validate
from opserve._storage.formats.request_json import parse_request_json
from opserve_client._wire.tensors import BYTES, UnrepresentableError
from opserve_kernels._api import (
    BOOL,
    FP32,
    TEXT_COST,
    Array,
    Cost,
    InvalidArgumentError,
    UnsupportedError,
    call,
    charge_memory,
    show,
    text_cost,
)

MAX_TEXTS = 4096
# A pipeline may hold a vector for each token, so long lists go in parts. Short texts go in larger ones.
_MIN_PART_ROWS = 32
_PART_BYTES = 1 << 16
_BYTES_PER_NUMBER = 50
_NOTES = ("user", "priority")  # Other servers' clients send these, and they change no answer.
# Other servers have these options. Each is taken with the values that ask for what is done here anyway.
_AS_DONE_HERE: dict[str, tuple[Any, ...]] = {
    "rank_fields": (["text"],),
    "embedding_type": ("float",),
    "late_chunking": (False,),
    "add_special_tokens": (True,),
    "max_chunks_per_doc": (1,),
    "raw_scores": (False,),
}


def _as_truth(given: Any) -> Any:
    """Read Cohere's words for `truncate`."""
    return {"END": True, "NONE": False}.get(given, given) if isinstance(given, str) else given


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
        encoded = text.encode()
        check_text_size(what, encoded)
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} is not valid Unicode: it holds half of a surrogate pair") from None
    return encoded


def _column(name: str, texts: list[str]) -> Array:
    return np.array([_encoded(f"{name}[{at}]", text) for at, text in enumerate(texts)], BYTES)


def _check_finite(result: Array) -> None:
    if not np.isfinite(result).all():
        raise UnrepresentableError("the pipeline gave NaN or an infinity, which JSON cannot hold")


class Task(Document):
    """A request's body, and how it maps onto a pipeline's signature."""

    takes: ClassVar[tuple[str, ...]]
    gives: ClassVar[str]
    rank: ClassVar[int]
    list_name: ClassVar[str]
    model: str
    prompt_name: str | None = None
    truncate: Annotated[StrictBool, BeforeValidator(_as_truth)] = True
    truncation: StrictBool = True  # This is Voyage's word for `truncate`.

    @classmethod
    def suits(cls, model: Model) -> bool:
        if not isinstance(model, SavedPipeline) or cls.gives not in model.definition.outputs:
            return False
        return {port.name: port.dtype for port in model.inputs if not port.optional} == dict.fromkeys(cls.takes, BYTES)

    @abstractmethod
    def inputs(self) -> dict[str, Array]: ...

    def options(self, model: SavedPipeline) -> dict[str, Array]:
        """Return the pipeline's optional inputs. Refuse what it could not honour."""
        if not (self.truncate and self.truncation) and "truncated" not in model.definition.outputs:
            raise UnsupportedError(f"truncate is false, but {self.model!r} does not say what it cuts; import it again")
        if self.prompt_name is None:
            return {}
        if all(port.name != "prompt_name" for port in model.inputs):
            raise InvalidArgumentError(f"the model has no prompt {show(self.prompt_name)} (it has none)")
        return {"prompt_name": np.array(_encoded("prompt_name", self.prompt_name), BYTES)}

    def reply_cost(self, result: Array) -> Cost:
        return text_cost(_BYTES_PER_NUMBER * result.size)

    @abstractmethod
    def reply(self, outputs: dict[str, Array], usage: dict[str, int]) -> Encoded: ...


class Embeddings(Task):
    takes = ("text",)
    gives = "embedding"
    rank = 2
    list_name = "input"
    input: Annotated[list[str], BeforeValidator(_listed)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(default=None, ge=1, strict=True)
    input_type: str | None = None
    normalized: Literal[True] | None = None  # Jina's clients ask in this way for vectors of unit length.

    def inputs(self) -> dict[str, Array]:
        return {"text": _column("input", self.input)}

    def options(self, model: SavedPipeline) -> dict[str, Array]:
        options = super().options(model)
        if self.input_type is not None and any(port.name == "input_type" for port in model.inputs):
            options["input_type"] = np.array(_encoded("input_type", self.input_type), BYTES)
        return options

    def reply_cost(self, result: Array) -> Cost:
        bytes_per_number = _BYTES_PER_NUMBER if self.encoding_format == "float" else 2
        signature = hash((self.dimensions, result.shape)) if self.dimensions or self.normalized else None
        return Cost(TEXT_COST * bytes_per_number * result.size, signature=signature)

    def reply(self, outputs: dict[str, Array], usage: dict[str, int]) -> Encoded:
        result = outputs[self.gives]
        dimensions = self.dimensions or result.shape[1]
        if dimensions > result.shape[1]:
            raise InvalidArgumentError(f"dimensions is {dimensions}, but the model gives {result.shape[1]}")
        if dimensions < result.shape[1] or self.normalized:
            result = call("normalize", x=result[:, :dimensions])
        as_text = self.encoding_format == "float"
        charge_memory((_BYTES_PER_NUMBER if as_text else 20) * result.size)
        if as_text:
            _check_finite(result)
        rows = (row.tolist() if as_text else base64.b64encode(row.astype("<f4")).decode() for row in result)
        # One call of `dumps` for everything would hold the GIL all the while.
        data = (json.dumps({"object": "embedding", "index": at, "embedding": row}) for at, row in enumerate(rows))
        rest = {"object": "list", "model": self.model, "usage": {"prompt_tokens": usage["total_tokens"], **usage}}
        return Encoded([f'{json.dumps(rest)[:-1]}, "data": [{", ".join(data)}]}}'.encode()], {"content-type": JSON})


class Rerank(Task):
    takes = ("text", "text_pair")
    gives = "score"
    rank = 1
    list_name = "documents"
    query: str
    documents: Annotated[list[str], BeforeValidator(_texts_of_documents)]
    top_n: int = Field(default=0, ge=0, strict=True)  # As in vLLM, 0 means all.
    return_documents: bool = False

    def inputs(self) -> dict[str, Array]:
        query = np.array([_encoded("query", self.query)] * len(self.documents), BYTES)
        return {"text": query, "text_pair": _column("documents", self.documents)}

    def reply(self, outputs: dict[str, Array], usage: dict[str, int]) -> Encoded:
        result = outputs[self.gives]
        _check_finite(result)
        results = []
        for at in np.argsort(-outputs.get(LOGITS, result), kind="stable")[: self.top_n or None].tolist():
            ranked = {"index": at, "relevance_score": float(result[at])}
            if self.return_documents:
                ranked["document"] = {"text": self.documents[at]}
            results.append(ranked)
        return json_reply({"model": self.model, "results": results, "usage": usage})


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


def read_task(kind: type[Task], body: memoryview) -> tuple[Task, Request]:
    task = validate(kind, _members_to_act_on(parse_request_json(body)), "the body")
    return task, Request(task.inputs(), text_bytes=len(body))


async def write_reply(task: Task, context: RequestContext, reply: Reply) -> Encoded:
    work = partial(task.reply, reply.outputs, reply.parameters)
    return await context.run(work, task.reply_cost(reply.outputs[task.gives]))


async def run_task(task: Task, endpoints: Endpoints, request: Request, context: RequestContext) -> Reply:
    version, model = endpoints.repository.find(task.model, None)
    if not isinstance(model, SavedPipeline) or not task.suits(model):
        raise InvalidArgumentError(
            f"{show(task.model)} is no saved pipeline that takes BYTES {' and '.join(task.takes)}"
            f" and gives {task.gives}; `opserve import` makes one"
        )
    options = task.options(model)
    if not len(request.inputs["text"]):
        return Reply("", "", {task.gives: np.zeros(0, FP32)}, {"total_tokens": 0})
    if isinstance(task, Rerank):
        model = model.with_logits
    wanted = [name for name in (task.gives, LOGITS, "tokens", "truncated") if name in model.definition.outputs]
    # Texts of like length share a part, so that little of it is padding.
    sizes = np.array([sum(map(len, row)) for row in zip(*request.inputs.values(), strict=True)])
    order = np.argsort(-sizes, kind="stable")
    parts = []
    for rows in _parts(order, sizes):
        part = Request({name: column[rows] for name, column in request.inputs.items()} | options, outputs=wanted)
        reply = await endpoints.saved_pipeline(task.model, version, model, part, context)
        parts.append(reply.outputs)
        _check_outputs(task, reply.outputs, rows, parts[0][task.gives].shape[1:])
    nbytes = sum(outputs[task.gives].nbytes for outputs in parts)
    context.charge(2 * nbytes)
    return await context.run(partial(_joined, parts, order), Cost(4 * nbytes))


def _parts(longest_first: Array, sizes: Array) -> Iterator[Array]:
    at = 0
    while at < len(longest_first):
        longest = max(sizes[longest_first[at]], 16)  # Even an empty text has special tokens.
        count = max(_PART_BYTES // longest, _MIN_PART_ROWS)
        yield longest_first[at : at + count]
        at += count


def _check_outputs(task: Task, outputs: dict[str, Array], rows: Array, row_shape: tuple[int, ...]) -> None:
    result = outputs[task.gives]
    if result.dtype != FP32 or result.ndim != task.rank or result.shape != (len(rows), *row_shape):
        wanted = "[n, d]" if task.rank == 2 else "[n]"
        raise InvalidArgumentError(f"{task.model!r} must give {task.gives} as FP32 {wanted}, with a row for each text")
    if "tokens" in outputs and outputs["tokens"].dtype.kind not in "iu":
        raise InvalidArgumentError(f"{task.model!r} must give tokens as integers")
    truncated = outputs.get("truncated")
    if truncated is None:
        return
    if (truncated.dtype, truncated.shape) != (BOOL, rows.shape):
        raise InvalidArgumentError(f"{task.model!r} must give truncated as BOOL [n]")
    if not (task.truncate and task.truncation) and truncated.any():
        raise InvalidArgumentError(
            f"{task.list_name}[{rows[truncated].min()}] has more tokens than the model takes, and truncate is false"
        )


def _joined(parts: list[dict[str, Array]], order: Array) -> Reply:
    """Return the outputs in the request's order, with its `usage` as the parameters."""
    usage = {"total_tokens": sum(int(part["tokens"].sum()) for part in parts if "tokens" in part)}
    if "truncated" in parts[0]:
        usage["truncated"] = sum(int(part["truncated"].sum()) for part in parts)
    names = parts[0].keys() - {"tokens", "truncated"}
    outputs = {name: np.concatenate([part[name] for part in parts])[np.argsort(order)] for name in names}
    return Reply("", "", outputs, usage)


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
