"""Encodes texts as the `tokenizers` library does, in time and memory that grow only with their length."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_LENGTH = 512


def open_tokenizer(path: Path) -> Any:
    from tokenizers import Tokenizer  # A server without tokenizers starts without the library.

    return Tokenizer.from_str(path.read_text("utf-8-sig"))


def padding_of(tokenizer: Any) -> dict[str, Any]:
    """Return the file's padding, or else the usual one."""
    if tokenizer.padding:
        return dict(tokenizer.padding)
    ids = [tokenizer.token_to_id(token) for token in ("[PAD]", "<pad>")]
    pad_id = next((each for each in ids if each is not None), 0)
    return {"pad_id": pad_id, "pad_type_id": 0, "direction": "right"}


class Tokens(NamedTuple):
    """As many of a text's tokens as could be used, and how many it has in all."""

    kept: Any
    length: int


class TextEncoder:
    """The library's `encode` cuts what overflows into windows, and joins each of one text to each of the other.

    So here the texts are split first, then shortened, and only then handed to it to be truncated and joined.
    """

    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer, models, processors

        truncation = {"max_length": DEFAULT_LENGTH, "direction": "right", **(tokenizer.truncation or {}), "stride": 0}
        self.max_length: int = truncation["max_length"]
        self._direction = truncation["direction"]
        self._splitter = tokenizer
        self._joiner = Tokenizer(models.BPE())
        self._joiner.enable_truncation(**truncation)
        self._joiner.post_processor = tokenizer.post_processor or processors.Sequence([])
        tokenizer.post_processor = None
        tokenizer.no_truncation()
        tokenizer.no_padding()

    def split(self, text: str) -> Tokens:
        [tokens] = self._splitter.encode_batch([text])  # Unlike `encode`, this lets go of the GIL.
        length = len(tokens)
        if length > self.max_length + 2:
            # What a cut removes stays attached as overflow, until the next cut replaces it.
            for kept in (self.max_length + 3, self.max_length + 2):
                tokens.truncate(kept, direction=self._direction)
        return Tokens(tokens, length)

    def uncut_length(self, texts: Sequence[Tokens]) -> int:
        special: int = self._joiner.num_special_tokens_to_add(len(texts) > 1)
        return special + sum(text.length for text in texts)

    def encode(self, texts: Sequence[Tokens]) -> Any:
        """Join a text or a pair with the special tokens."""
        shortest = min(text.length for text in texts)
        parts = []
        for tokens, length in texts:
            # The longer text must stay longer, since an odd token goes to it.
            most = self.max_length + (2 if length > shortest else 1)
            if len(tokens) > most:
                tokens = copy.copy(tokens)  # Another row may use it too.
                tokens.truncate(most, direction=self._direction)
            parts.append(tokens)
        return self._joiner.post_process(*parts)

    def prompt_length(self, prompt: str) -> int:
        """Count the positions that a prompt fills at a text's start, as sentence-transformers does."""
        if not prompt:
            return 0
        is_special = self.encode([self.split(prompt)]).special_tokens_mask
        return len(is_special) - 1 if is_special[-1:] == [1] else len(is_special)
