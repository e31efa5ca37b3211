"""Runs an imported pipeline on samples, and compares it with the model's library, and a batch with its lone rows."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from PIL import Image

from opserve._repository.importer.facts import Facts
from opserve._repository.importer.graph import Graph
from opserve._repository.importer.source import CannotImportError
from opserve_kernels._api import BYTES, Array

Tensors: TypeAlias = Mapping[str, Array]
Answer: TypeAlias = Callable[[Tensors], Tensors]
# A difference is measured as a share of the row's largest value. A quantised file gets the widest bound.
_BOUNDS = {"fp32": 1e-3, "fp16": 3e-2, "quantised": 0.4}
_COMPARED = ("embedding", "logit", "values", "scores")
_MAX_LONG_WORDS = 2048  # Attention's memory grows with the square of the length.
_MAX_PROMPTS = 4
# Some of these are near enough in length to share a run, so that padding is tried too.
_TEXTS = (
    "Hello",
    " The cat sat. ",
    "The DOG ran away, didn't it?",
    "Bakers buy 25 kg of flour for their bread.",
    "Ça, c'était DÉCEVANT.\r\n東京は雨です 😀",
)
_QUERY = "Where did the cat sit?"


class Sample(NamedTuple):
    what: str
    inputs: Tensors

    def rows(self) -> Iterator[Tensors]:
        for at in range(max(each.size for each in self.inputs.values())):
            yield {name: each[at : at + 1] if each.ndim else each for name, each in self.inputs.items()}


def _picture(width: int, height: int, kind: str) -> bytes:
    blots = np.random.default_rng(width).integers(256, size=(9, 12, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(blots).resize((width, height)).save(file, kind)
    return file.getvalue()


def _text_inputs(task: str, texts: Sequence[str]) -> dict[str, Array]:
    column = np.array([text.encode() for text in texts], BYTES)
    if task == "rerank":
        return {"text": np.array([_QUERY.encode()] * len(texts), BYTES), "text_pair": column}
    return {"text": column}


def samples_for(facts: Facts, graph: Graph) -> list[Sample]:
    if graph.tokenizer is None:
        files = [_picture(641, 427, "JPEG"), _picture(333, 500, "PNG"), _picture(90, 71, "PNG")]
        return [Sample("pictures", {"image": np.array(files, BYTES)})]
    words = " ".join(_TEXTS).split()
    count = min(graph.tokenizer.truncation["max_length"], _MAX_LONG_WORDS) + 7
    long_text = " ".join(np.random.default_rng(0).choice(words[:-2], count))
    samples = [Sample("texts", _text_inputs(facts.task, [*_TEXTS, long_text]))]
    for name in [name for name, prompt in facts.prompts.prompts.items() if prompt][:_MAX_PROMPTS]:
        inputs = _text_inputs(facts.task, _TEXTS[1:3]) | {"prompt_name": np.array(name.encode(), BYTES)}
        samples.append(Sample(f"texts with the prompt {name!r}", inputs))
    return samples


def lone_answers(answer: Answer, sample: Sample) -> Tensors:
    rows = [answer(row) for row in sample.rows()]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}


def _difference(got: Tensors, expected: Tensors, bound: float) -> float:
    name = next(name for name in _COMPARED if name in expected)
    if got[name].shape != expected[name].shape:
        return np.inf
    ours = got[name].reshape(len(got[name]), -1)
    theirs = expected[name].reshape(ours.shape)
    if name == "scores":  # Scores near 0 or 1 hide a wrong logit, which their logarithms show.
        ours = np.log(np.maximum(ours, 1e-30))
        theirs = np.log(np.maximum(theirs, 1e-30))
    scale = np.maximum(np.abs(theirs).max(axis=1), 1e-12 if name == "embedding" else 1)
    if name == "scores" and ours.shape[1] > 1:
        is_clear = theirs[:, 0] - theirs[:, 1] > 2 * bound * scale
        if (got["labels"][is_clear, 0] != expected["labels"][is_clear, 0]).any():
            return np.inf
    return float(np.nan_to_num(np.abs(ours - theirs).max(axis=1) / scale, nan=np.inf).max())


def check(answer: Answer, samples: Sequence[Sample], expected: Sequence[Tensors] | None, precision: str) -> float:
    """Return the largest difference. Without the library's `expected` answers, lone rows stand in for them."""
    bound = _BOUNDS[precision]
    largest = 0.0
    for at, sample in enumerate(samples):
        alone = lone_answers(answer, sample)
        pairs = {"in a batch differ from its lone ones": (answer(sample.inputs), alone)}
        if expected is not None:
            pairs = {"differ from its library's": (alone, expected[at]), **pairs}
        for problem, (got, wanted) in pairs.items():
            difference = _difference(got, wanted, bound)
            if difference > bound:
                raise CannotImportError(
                    f"its answers for {sample.what} {problem} by {difference:.2g}, and {bound:g} is allowed"
                )
            largest = max(largest, difference)
    return largest
