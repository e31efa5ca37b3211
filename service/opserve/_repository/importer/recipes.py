"""The saved pipeline of each task."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve._models.signature import Port
from opserve._repository.importer.source import CannotImportError
from opserve_kernels._api import FP32, INT64, NAMES

_BEST = 5
_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_SQUARE_PROCESSORS = ("ViT", "DeiT", "Beit")  # For these a lone size is both sides. For others it is the short one.
_UNSUPPORTED = ("do_flip_channel_order", "include_top", "rescale_offset", "do_pad")
_CROPS_BELOW = 384  # ConvNeXt's processor stretches images from this size on.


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

    def read_text(self, *names: str) -> None:
        self._model("tokenizer", self._take(*names))
        args = {}
        for port in self._inputs:
            if port.name == "position_ids":
                counted = self._op("counted", "cumsum", x="$tokenizer.attention_mask", axis=1)
                from_zero = self._op("from_zero", "subtract", x=counted, y=1)
                # Padding gets the position 0, so that it can be told from text and left out of a run.
                args[port.name] = self._op("positions", "multiply", x=from_zero, y="$tokenizer.attention_mask")
            elif port.name in ("input_ids", "attention_mask", "token_type_ids"):
                args[port.name] = f"$tokenizer.{port.name}"
            else:
                raise CannotImportError(
                    f"the model needs {port.name!r}, which no tokenizer gives; check --task and --file"
                )
            if port.dtype != INT64:
                args[port.name] = self._op(port.name, "cast", x=args[port.name], datatype=NAMES[port.dtype])
        self._model("model", args)

    def _count_tokens(self) -> str:
        tokens = self._op("tokens", "sum", x="$tokenizer.attention_mask", dims=1)
        self.document["outputs"]["tokens"] = tokens
        return tokens

    def embed(self, pooling: str | None) -> None:
        """Pool the tokens. Without `pooling`, the model has done that itself."""
        tokens = self._count_tokens()
        self.document["outputs"]["embedding"] = "$embedding"
        if pooling is None:
            pooled, _ = self._output(2, "sentence_embedding")
        else:
            hidden, _ = self._output(3, "last_hidden_state", "token_embeddings")
            if pooling == "mean":  # Dividing by the count would not change the direction.
                mask = self._op("mask", "unsqueeze", x="$tokenizer.attention_mask", axis=-1)
                pooled = self._op("pooled", "sum", x=self._op("masked", "multiply", x=hidden, y=mask), dims=1)
            elif pooling == "cls":
                pooled = self._op("pooled", "gather", x=hidden, indices=0, axis=1)
            else:
                last = self._op("last", "subtract", x=tokens, y=1)
                pooled = self._op("pooled", "gather", x=hidden, indices=last, axis=1, batch_dims=1)
        self._op("embedding", "normalize", x=pooled)

    def rerank(self) -> None:
        logits, port = self._output(2, "logits")
        if port.shown_shape[-1] not in (1, -1):
            raise CannotImportError(
                f"a reranker gives one logit, but this model gives {port.shown_shape[-1]}; check --task"
            )
        logit = self._op("logit", "squeeze", x=logits, axis=1)
        self.document["outputs"]["score"] = self._op("score", "sigmoid", x=logit)
        self._count_tokens()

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
        best = self._op("best", "top_k", x=scores, k=_BEST, clamp=True)
        named = self._op("labels", "gather", x=f"@{self._name}.labels", indices=f"{best}.indices")
        self.document["outputs"] = {"labels": named, "scores": f"{best}.values"}
        return labels

    def _decode(self, config: Mapping[str, Any]) -> str:
        size = config["size"]
        crop = config.get("crop_size") if config.get("do_center_crop", True) else None
        if isinstance(crop, dict):
            crop = [crop["height"], crop["width"]]
        elif crop:
            crop = [crop, crop]
        if isinstance(size, int):
            kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
            is_square = kind.startswith(_SQUARE_PROCESSORS) or not (crop or "crop_pct" in config)
            size = {"height": size, "width": size} if is_square else {"shortest_edge": size}
        args = {"x": self._take("image")["image"], "resample": _FILTERS[config.get("resample", 2)]}
        edge = size.get("shortest_edge")
        if edge is None:
            whole = [size["height"], size["width"]]
            pixels = self._op("pixels", "decode_image", **args, size=whole)
            if crop in (None, whole):
                return pixels
            starts = [(have - want) // 2 for have, want in zip(whole, crop, strict=True)]
            ends = [start + want for start, want in zip(starts, crop, strict=True)]
            return self._op("centre", "slice", x=pixels, starts=starts, ends=ends, axes=[1, 2])
        if "crop_pct" in config and not crop:
            if edge >= _CROPS_BELOW:
                return self._op("pixels", "decode_image", **args, size=[edge, edge])
            crop = [edge, edge]
            edge = int(edge / config["crop_pct"])
        return self._op("pixels", "decode_image", **args, size=crop or [edge, edge], fit="crop", shortest_edge=edge)

    def read_images(self, config: Mapping[str, Any]) -> None:
        """Prepare images as preprocessor_config.json says."""
        for name in _UNSUPPORTED:
            if config.get(name):
                raise CannotImportError(f"preprocessor_config.json sets {name}, which needs a pipeline of your own")
        if len(self._inputs) != 1:
            raise CannotImportError("an image classifier takes one input; check --task and --file")
        try:
            x = self._op("planes", "transpose", x=self._decode(config), perm=[0, 3, 1, 2])
            x = self._op("floats", "cast", x=x, datatype="FP32")
            if config.get("do_rescale", True):
                x = self._op("scaled", "multiply", x=x, y=config.get("rescale_factor", 1 / 255))
            if config.get("do_normalize", True):
                mean = [[[each]] for each in config["image_mean"]]
                deviation = [[[each]] for each in config["image_std"]]
                x = self._op("centred", "subtract", x=x, y=mean)
                x = self._op("standard", "divide", x=x, y=deviation)
        except KeyError as error:
            raise CannotImportError(
                f"preprocessor_config.json lacks {error}, or has a filter that is not offered"
            ) from None
        [port] = self._inputs
        if port.dtype != FP32:
            x = self._op("narrowed", "cast", x=x, datatype=NAMES[port.dtype])
        self._model("model", {port.name: x})
