"""A model in its own library, which gives the right answers and the module to export. Only the extra has these."""

import io
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers
import torch
import transformers
from PIL import Image
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from tokenizers import Tokenizer

from opserve._repository.importer.export import export, quietly
from opserve._repository.importer.facts import Facts, needs_pooling
from opserve._repository.importer.graph import EMBEDDING, Graph
from opserve._repository.importer.image_processors import preparation_of, processor_name
from opserve._repository.importer.recipes import BEST
from opserve._repository.importer.source import CannotImportError
from opserve._repository.importer.tokenizing import with_length_and_padding
from opserve_kernels._api import BYTES, Array

_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_WEIGHTS = {"dtype": torch.float32, "use_safetensors": True}
_EXAMPLE_TEXTS = ["one two three four five six seven", "eight", "nine ten"]  # An example must have padding.
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def _load(kind: Any, folder: Path, unused: tuple[str, ...] = (), **options: Any) -> Any:
    """Load a transformers model. The library would fill missing weights at random, and only say so in its log."""
    model, report = kind.from_pretrained(folder, output_loading_info=True, **_LOCAL, **_WEIGHTS, **options)
    missing = sorted(key for key in report["missing_keys"] if not key.startswith(unused))
    if missing:
        raise CannotImportError(
            f"its weights lack {missing[0]}, so it is not trained for this; check --task and --pooling"
        )
    return model.eval()


def _texts(column: Array) -> list[str]:
    return [text.decode() for text in column]


def _best_classes(logits: Any, facts: Facts, model: Any) -> dict[str, Array]:
    scores = logits.sigmoid() if facts.is_multi_label or logits.shape[1] == 1 else logits.softmax(1)
    best = scores.topk(min(BEST, scores.shape[1]))
    labels = np.array(
        [" ".join(str(model.config.id2label[at]).splitlines()).encode() for at in range(scores.shape[1])], BYTES
    )
    return {"labels": labels[best.indices.numpy()], "scores": best.values.numpy()}


class Library(ABC):
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    @abstractmethod
    def preprocessing(self, path: Path) -> Graph:
        """Return a graph's description with only its tokenizer, or its preparation of images."""

    @abstractmethod
    def _answer(self, row: Mapping[str, Array]) -> dict[str, Array]: ...

    @abstractmethod
    def export(self, path: Path) -> Graph:
        """Write the graph. With --precision fp16 this changes the model, so it must come after all answers."""

    def answer(self, row: Mapping[str, Array]) -> dict[str, Array]:
        """Return what the pipeline must give for a request of one row."""
        with torch.no_grad(), quietly():
            return self._answer(row)

    def _in_chosen_precision(self, model: Any) -> Any:
        return model.half() if self.facts.choices.precision == "fp16" else model


class _TextLibrary(Library):
    tokenizer: Any

    def _set_length(self) -> None:
        if not getattr(self.tokenizer, "is_fast", False):
            raise CannotImportError(
                "its tokenizer has no form as a tokenizer.json; serve it with a pipeline of your own"
            )
        self.tokenizer.model_max_length = self.facts.max_length(self.tokenizer.model_max_length)
        if self.tokenizer.pad_token is None:  # The library needs one even for a lone text, which has no padding.
            self.tokenizer.pad_token = self.tokenizer.eos_token

    def preprocessing(self, path: Path) -> Graph:
        own = self.tokenizer
        copy = Tokenizer.from_str(own.backend_tokenizer.to_str())
        tokenizer = with_length_and_padding(
            copy, self.facts, own.model_max_length, own.truncation_side, own.pad_token_id
        )
        return Graph(path, tokenizer=tokenizer)

    def _example(self) -> dict[str, Any]:
        tokens = self.tokenizer(
            _EXAMPLE_TEXTS, padding=True, padding_side="right", truncation=True, return_tensors="pt"
        )
        return {name: tokens[name] for name in _TOKEN_INPUTS if name in tokens}


def _check_finds_the_end(model: Any) -> None:
    """Refuse a classifier that reads its last token, but could not tell that from padding."""
    if hasattr(model, "score") and model.config.get_text_config().pad_token_id is None:
        raise CannotImportError("it could not find a text's end in a batch; set pad_token_id in its config.json")


class _SentenceLibrary(_TextLibrary):
    """An embedder or a reranker, in sentence-transformers."""

    def __init__(self, facts: Facts, folder: Path) -> None:
        super().__init__(facts)
        self._embeds = facts.task == "embed"
        modules = facts.source.modules()
        if self._embeds and not (modules or facts.choices.pooling):
            raise needs_pooling()
        kind = sentence_transformers.SentenceTransformer if self._embeds else sentence_transformers.CrossEncoder
        self._model = kind(str(folder), device="cpu", model_kwargs=dict(_WEIGHTS), **_LOCAL).eval()
        first = self._model[0]
        if not isinstance(first, Transformer) or first.tokenizer is None or "message" in first.modality_config:
            raise CannotImportError(f"its first module, a {type(first).__name__}, does not take plain tokenized text")
        own_folder = folder / (modules[0].folder if modules else "")
        _load(type(first.model), own_folder, ("pooler.",) if self._embeds else (), config=first.model.config)
        _check_finds_the_end(first.model)
        self.tokenizer = first.tokenizer
        self._set_length()
        self._model.prompts.update(facts.prompts.prompts)
        self._poolings = [module for module in self._model if isinstance(module, Pooling)]
        if facts.choices.pooling:
            for module in self._poolings:
                module.pooling_mode = {"last": "lasttoken"}.get(facts.choices.pooling, facts.choices.pooling)
        if facts.choices.normalize is False and isinstance(self._model[-1], Normalize):
            del self._model[-1]
        self._needs_normalizing = self._embeds and facts.normalizes and not isinstance(self._model[-1], Normalize)

    def _answer(self, row: Mapping[str, Array]) -> dict[str, Array]:
        options = {"prompt_name": row["prompt_name"].item().decode()} if "prompt_name" in row else {}
        texts = _texts(row["text"])
        if self._embeds:
            return {"embedding": self._model.encode(texts, normalize_embeddings=self._needs_normalizing, **options)}
        pairs = list(zip(texts, _texts(row["text_pair"]), strict=True))
        return {"logit": self._model.predict(pairs, activation_fn=torch.nn.Identity(), **options)}

    def export(self, path: Path) -> Graph:
        first, *rest = self._model
        self._in_chosen_precision(first)
        width = getattr(self._model, "truncate_dim", None)
        example = self._example()
        if any(self.facts.prompts.prompts.values()) and not all(each.include_prompt for each in self._poolings):
            example["prompt_length"] = torch.ones(len(_EXAMPLE_TEXTS), dtype=torch.int64)

        def forward(prompt_length: Any = None, **tokens: Any) -> Any:
            features = first(tokens)
            features[first.module_output_name] = features[first.module_output_name].float()  # Pooling stays in FP32.
            if prompt_length is not None:
                mask = features["attention_mask"]
                features["attention_mask"] = mask * (torch.arange(mask.shape[1]) >= prompt_length[:, None])
            for module in rest:
                features = module(features)
            return features[EMBEDDING][:, :width] if self._embeds else features["scores"]

        export(self._model, forward, example, EMBEDDING if self._embeds else "logits", path)
        return self.preprocessing(path)._replace(needs_normalizing=self._needs_normalizing)


class _ClassifierLibrary(_TextLibrary):
    def __init__(self, facts: Facts, folder: Path) -> None:
        super().__init__(facts)
        self._model = _load(transformers.AutoModelForSequenceClassification, folder)
        _check_finds_the_end(self._model)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **_LOCAL)
        self._set_length()

    def _answer(self, row: Mapping[str, Array]) -> dict[str, Array]:
        prompt = self.facts.prompts.choose(row["prompt_name"].item().decode() if "prompt_name" in row else None, None)
        tokens = self.tokenizer([prompt + text for text in _texts(row["text"])], truncation=True, return_tensors="pt")
        logits = self._model(**tokens).logits
        if self.facts.task == "regress-text":
            return {"values": logits.numpy()}
        return _best_classes(logits, self.facts, self._model)

    def export(self, path: Path) -> Graph:
        model = self._in_chosen_precision(self._model)
        model.config.use_cache = False
        export(model, lambda **tokens: model(**tokens).logits.float(), self._example(), "logits", path)
        return self.preprocessing(path)


class _ImageLibrary(Library):
    def __init__(self, facts: Facts, folder: Path) -> None:
        super().__init__(facts)
        self._embeds = facts.task == "embed-image"
        architecture = (facts.config.get("architectures") or [""])[0]
        if not self._embeds:
            kind = transformers.AutoModelForImageClassification
        elif architecture.endswith("WithProjection"):
            kind = getattr(transformers, architecture)
        else:
            kind = transformers.AutoModel
        self._model = _load(kind, folder, ("pooler.",) if facts.choices.pooling else ())
        self._processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **_LOCAL)

    def preprocessing(self, path: Path) -> Graph:
        processor = self._processor
        names = ("resample", "do_resize", "do_center_crop", "do_rescale", "rescale_factor", "do_normalize", "crop_pct")
        settings = {name: getattr(processor, name, None) for name in (*names, "image_mean", "image_std")}
        settings |= {name: dict(getattr(processor, name, None) or {}) for name in ("size", "crop_size")}
        return Graph(path, preparation=preparation_of(processor_name(type(processor).__name__), settings))

    def _pixels(self, images: list[Any]) -> Any:
        return self._processor(images, return_tensors="pt")["pixel_values"]

    def _forward(self, pixel_values: Any) -> Any:
        model = self._model
        pixel_values = pixel_values.to(model.dtype)
        if not self._embeds:
            return model(pixel_values=pixel_values).logits.float()
        outputs = getattr(model, "get_image_features", model)(pixel_values=pixel_values)
        pooling = self.facts.choices.pooling
        if pooling is None:
            vectors = outputs.get("image_embeds", outputs.get("pooler_output"))
            if vectors is None:
                raise needs_pooling("the model gives no one vector for an image")
            return vectors.float().flatten(1)
        hidden = outputs.last_hidden_state.float()
        if hidden.ndim != 3:
            raise CannotImportError("the model has no tokens to pool; leave out --pooling")
        return hidden[:, 0] if pooling == "cls" else hidden.mean(1)

    def _answer(self, row: Mapping[str, Array]) -> dict[str, Array]:
        result = self._forward(self._pixels([Image.open(io.BytesIO(file)).convert("RGB") for file in row["image"]]))
        if not self._embeds:
            return _best_classes(result, self.facts, self._model)
        return {"embedding": (torch.nn.functional.normalize(result) if self.facts.normalizes else result).numpy()}

    def export(self, path: Path) -> Graph:
        graph = self.preprocessing(path)
        example = {"pixel_values": self._pixels([Image.new("RGB", (64, 48))] * 2)}
        output = EMBEDDING if self._embeds else "logits"
        export(self._in_chosen_precision(self._model), self._forward, example, output, path)
        return graph._replace(needs_normalizing=self._embeds and self.facts.normalizes)


def open_library(facts: Facts, folder: Path) -> Library:
    if facts.task in ("embed", "rerank"):
        kind: Any = _SentenceLibrary
    elif facts.task in ("classify-text", "regress-text"):
        kind = _ClassifierLibrary
    else:
        kind = _ImageLibrary
    try:
        with quietly():
            library: Library = kind(facts, folder)
    except CannotImportError:
        raise
    except Exception as error:  # The libraries have no error type of their own.
        raise CannotImportError(f"its library does not load it: {type(error).__name__}: {error}") from None
    return library
