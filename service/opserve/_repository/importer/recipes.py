"""The saved pipeline of each task."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve._models.signature import Port
from opserve._repository.importer.graph import EMBEDDING
from opserve._repository.importer.image_processors import Preparation
from opserve._repository.importer.source import CannotImportError
from opserve_kernels._api import FP32, INT64, NAMES

BEST = 5
_TEXT_OPTIONS = {"prompt_name": "BYTES", "input_type": "BYTES", "truncate": "BOOL"}


class Recipe:
    """A pipeline around the model `NAME.model`. Each method adds steps, and returns the reference to their result."""

    def __init__(self, name: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._name = name
        self._inputs = inputs
        self._outputs = {port.name: port for port in outputs}
        self.document: dict[str, Any] = {"format": 1, "inputs": [], "steps": [], "outputs": {}}

    def _take(self, *names: str) -> dict[str, str]:
        self.document["inputs"] = [{"name": name, "datatype": "BYTES", "shape": [-1]} for name in names]
        return {name: f"${name}" for name in names}

    def _op(self, name: str, op: str, **args: Any) -> str:
        self.document["steps"].append({"name": name, "op": op, "args": args})
        return f"${name}"

    def _model(self, part: str, args: Mapping[str, str]) -> None:
        self.document["steps"].append({"name": part, "model": f"{self._name}.{part}", "args": args})

    def _output(self, rank: int, *usual_names: str) -> tuple[str, Port]:
        """Return the model's output of some rank, in FP32."""
        fitting = [name for name, port in self._outputs.items() if port.shape is None or len(port.shape) == rank]
        usual = [name for name in usual_names if name in fitting]
        names = usual[:1] or fitting
        if len(names) != 1:
            raise CannotImportError(
                f"this task needs an output {usual_names[0]!r} of rank {rank}, but the model gives"
                f" {', '.join(self._outputs)}; check --task and --file"
            )
        port = self._outputs[names[0]]
        reference = f"$model.{names[0]}"
        if port.dtype != FP32:
            reference = self._op("widened", "cast", x=reference, datatype="FP32")
        return reference, port

    def _positions(self, first: int) -> str:
        mask = "$tokenizer.attention_mask"
        counted = self._op("counted", "cumsum", x=mask, axis=1)
        shifted = self._op("shifted", "add", x=counted, y=first - 1)
        # Padding gets the position 0, so that it can be told from text and left out of a run.
        return self._op("positions", "multiply", x=shifted, y=mask)

    def read_text(self, names: Sequence[str], first_position: int) -> None:
        texts = self._take(*names)
        for name, datatype in _TEXT_OPTIONS.items():
            self.document["inputs"].append({"name": name, "datatype": datatype, "shape": [], "optional": True})
        self._model("tokenizer", texts | {name: f"${name}" for name in _TEXT_OPTIONS})
        args = {}
        for port in self._inputs:
            given = self._positions(first_position) if port.name == "position_ids" else f"$tokenizer.{port.name}"
            if port.dtype != INT64:
                given = self._op(port.name, "cast", x=given, datatype=NAMES[port.dtype])
            args[port.name] = given
        self._model("model", args)

    def count_tokens(self) -> None:
        self.document["outputs"]["tokens"] = self._op("tokens", "sum", x="$tokenizer.attention_mask", dims=1)

    def report_truncation(self) -> None:
        self.document["outputs"]["truncated"] = "$tokenizer.truncated"

    def embed(self, needs_normalizing: bool) -> None:
        vectors, _ = self._output(2, EMBEDDING)
        if needs_normalizing:
            vectors = self._op("embedding", "normalize", x=vectors)
        self.document["outputs"]["embedding"] = vectors

    def rerank(self) -> None:
        logits, port = self._output(2, "logits")
        if port.shown_shape[-1] not in (1, -1):
            raise CannotImportError(
                f"a reranker gives one logit, but this model gives {port.shown_shape[-1]}; check --task"
            )
        logit = self._op("logit", "squeeze", x=logits, axis=1)
        self.document["outputs"] = {"score": self._op("score", "sigmoid", x=logit), "logit": logit}

    def regress(self) -> None:
        self.document["outputs"]["values"], _ = self._output(2, "logits")

    def classify(self, labels: list[str], is_multi_label: bool) -> list[str]:
        """Return the labels for the pipeline's table."""
        logits, port = self._output(2, "logits")
        count = port.shown_shape[-1]
        labels = labels or [f"LABEL_{at}" for at in range(count)]
        if not labels or count not in (len(labels), -1):
            raise CannotImportError(
                f"config.json's id2label has {len(labels)} labels, which is not what the model gives"
            )
        scores = self._op("scores", "sigmoid" if is_multi_label or len(labels) == 1 else "softmax", x=logits)
        best = self._op("best", "top_k", x=scores, k=BEST, clamp=True)
        named = self._op("labels", "gather", x=f"@{self._name}.labels", indices=f"{best}.indices")
        self.document["outputs"] = {"labels": named, "scores": f"{best}.values"}
        return labels

    def _decode(self, preparation: Preparation) -> str:
        size = preparation.size
        crop = preparation.crop
        args = {"x": self._take("image")["image"], "resample": preparation.resample}
        if size is None:
            edge = preparation.shortest_edge
            return self._op("pixels", "decode_image", **args, size=crop, fit="crop", shortest_edge=edge)
        pixels = self._op("pixels", "decode_image", **args, size=size)
        if crop is None or crop == size:
            return pixels
        starts = [(have - want) // 2 for have, want in zip(size, crop, strict=True)]
        ends = [start + want for start, want in zip(starts, crop, strict=True)]
        return self._op("centre", "slice", x=pixels, starts=starts, ends=ends, axes=[1, 2])

    def read_images(self, preparation: Preparation) -> None:
        x = self._op("planes", "transpose", x=self._decode(preparation), perm=[0, 3, 1, 2])
        x = self._op("floats", "cast", x=x, datatype="FP32")
        if preparation.rescale_factor is not None:
            x = self._op("scaled", "multiply", x=x, y=preparation.rescale_factor)
        if preparation.mean and preparation.deviation:
            x = self._op("centred", "subtract", x=x, y=[[[each]] for each in preparation.mean])
            x = self._op("standard", "divide", x=x, y=[[[each]] for each in preparation.deviation])
        [port] = self._inputs
        if port.dtype != FP32:
            x = self._op("narrowed", "cast", x=x, datatype=NAMES[port.dtype])
        self._model("model", {port.name: x})
