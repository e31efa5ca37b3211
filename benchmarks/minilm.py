"""MiniLM's own file and inputs, for comparisons with ONNX Runtime in process."""

from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

from examples.minilm import REPOSITORY


def model_file() -> Path:
    return Path(hf_hub_download(REPOSITORY, "onnx/model.onnx"))


class Encoder:
    def __init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self._tokenizer.enable_padding()

    def __call__(self, texts: list[str]) -> dict[str, NDArray[Any]]:
        """Return the model's inputs for a batch of texts."""
        encodings = self._tokenizer.encode_batch(texts)
        return {
            "input_ids": np.array([each.ids for each in encodings], np.int64),
            "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
            "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
        }
