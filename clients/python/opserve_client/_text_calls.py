"""The calls for models that embed and rerank text."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opserve_client._calls import Call, direct, model_path, outputs_of
from opserve_client._errors import InvalidArgumentError
from opserve_client._transport import Response
from opserve_client._wire.tensors import BYTES, Array


class Ranked(NamedTuple):
    """A document's place in the list that was sent, its score from 0 to 1, and its text."""

    index: int  # type: ignore[assignment]
    score: float
    document: str


def _column(name: str, texts: Iterable[str]) -> Array:
    encoded = []
    for at, text in enumerate(texts):
        if not isinstance(text, str):
            raise InvalidArgumentError(f"{name}[{at}] must be a string, not {text!r:.80}")
        try:
            encoded.append(text.encode())
        except UnicodeEncodeError:
            raise InvalidArgumentError(
                f"{name}[{at}] is not valid Unicode: it holds half of a surrogate pair"
            ) from None
    return np.array(encoded, BYTES)


def _options(truncate: bool, **names: str | None) -> dict[str, Any]:
    return {"truncate": None if truncate else False, **names}


def embed(
    model: str, texts: str | Iterable[str], prompt_name: str | None, input_type: str | None, truncate: bool
) -> Call[Array]:
    is_one = isinstance(texts, str)
    arguments = {"text": _column("texts", [texts] if isinstance(texts, str) else texts)}
    options = _options(truncate, prompt_name=prompt_name, input_type=input_type)
    request = direct(f"{model_path(model, None)}/infer", arguments | options, outputs=[{"name": "embedding"}])

    def read(response: Response) -> Array:
        vectors = outputs_of(response)["embedding"]
        return vectors[0] if is_one else vectors

    return Call(request, read)


def rerank(
    model: str, query: str, documents: Iterable[str], top_n: int | None, prompt_name: str | None, truncate: bool
) -> Call[list[Ranked]]:
    if isinstance(documents, str):
        raise InvalidArgumentError("documents must be a list of strings, not one string")
    if top_n is not None and top_n < 0:
        raise InvalidArgumentError(f"top_n must not be negative, but is {top_n}")
    listed = list(documents)
    arguments = {"text": _column("query", [query]), "text_pair": _column("documents", listed)}
    request = direct(f"{model_path(model, None)}/infer", arguments | _options(truncate, prompt_name=prompt_name))

    def read(response: Response) -> list[Ranked]:
        outputs = outputs_of(response)
        scores = outputs["score"]
        order = np.argsort(-outputs.get("logit", scores), kind="stable")  # Large logits all score 1.
        return [Ranked(at, float(scores[at]), listed[at]) for at in order[:top_n].tolist()]

    return Call(request, read)
