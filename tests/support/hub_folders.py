"""Tiny models in the layout of Hugging Face, with the weights that tests work out the right answers from."""

import io
import json

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.models import save

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "the", "cat", "dog", "sat", "ran", "away"]
UNKNOWN, PAD, CLS, SEP = range(4)
VECTORS = np.random.default_rng(0).standard_normal((len(WORDS), 8), np.float32)
HEAD = np.random.default_rng(1).standard_normal((8, 7), np.float32)
_INPUTS = "int64[n, t] input_ids, int64[n, t] attention_mask, int64[n, t] token_type_ids"
# A token's vector is its word's, plus 1 in the second text of a pair.
_HIDDEN = """words = Gather(vectors, input_ids)  kinds = Cast<to = 1>(token_type_ids)  shifts = Unsqueeze(kinds, last)
    last_hidden_state = Add(words, shifts)"""


def ids_of(text):
    return [WORDS.index(word) if word in WORDS else UNKNOWN for word in text.lower().split()]


def hidden_states(text, pair=None):
    first = VECTORS[[CLS, *ids_of(text), SEP]]
    return first if pair is None else np.vstack([first, VECTORS[[*ids_of(pair), SEP]] + 1])


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    return tokenizer


def write(folder, name, document):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(json.dumps(document))


def modules(folder, *kinds):
    paths = ["" if kind == "Transformer" else f"{at}_{kind}" for at, kind in enumerate(kinds)]
    entries = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in zip(paths, kinds, strict=True)
    ]
    write(folder, "modules.json", entries)


def encoder(folder, pooling="mean_tokens", **options):
    graph = f"encoder ({_INPUTS}) => (float[n, t, 8] last_hidden_state) {{ {_HIDDEN} }}"
    save(folder / "onnx/model.onnx", graph, {"vectors": VECTORS, "last": np.int64([-1])}, **options)
    word_tokenizer().save(str(folder / "tokenizer.json"))
    write(folder, "config.json", {"architectures": ["BertModel"], "max_position_embeddings": 64})
    if pooling:
        write(folder, "1_Pooling/config.json", {f"pooling_mode_{pooling}": True, "include_prompt": True})
        modules(folder, "Transformer", "Pooling", "Normalize")
    return folder


def text_classifier(folder, labels, **config):
    graph = f"""classifier ({_INPUTS}) => (float[n, {len(labels)}] logits) {{ {_HIDDEN}
        mask = Cast<to = 1>(attention_mask)  total = Einsum<equation = "ntd,nt->nd">(last_hidden_state, mask)
        logits = MatMul(total, head) }}"""
    save(folder / "model.onnx", graph, {"vectors": VECTORS, "last": np.int64([-1]), "head": HEAD[:, : len(labels)] / 9})
    word_tokenizer().save(str(folder / "tokenizer.json"))
    names = {"architectures": ["BertForSequenceClassification"], "id2label": dict(enumerate(labels))}
    write(folder, "config.json", names | config)
    return folder


def image_classifier(folder, **preprocessor):
    """Its logits are the means of the three channels."""
    graph = """colours (float[n, 3, h, w] pixel_values) => (float[n, 3] logits) {
        logits = ReduceMean<keepdims = 0>(pixel_values, plane) }"""
    save(folder / "model.onnx", graph, {"plane": np.int64([2, 3])})
    labels = {"0": "red", "1": "green", "2": "blue"}
    write(
        folder,
        "config.json",
        {"architectures": ["ResNetForImageClassification"], "model_type": "resnet", "id2label": labels},
    )
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.25, 0.3]}
    write(folder, "preprocessor_config.json", statistics | (preprocessor or {"size": 8}))
    return folder


def image_file(image, kind="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()
