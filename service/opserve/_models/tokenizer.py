"""One tokenizer.json, loaded. It turns text into the inputs of a model."""

import copy
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opserve._models.declared_shapes import DeclaredShapes
from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, check_inputs
from opserve._runtime.context import WorkContext
from opserve._runtime.scheduler import LIGHT_BYTES
from opserve._runtime.statistics import Statistics
from opserve._storage.transaction import Transaction
from opserve_client._wire.tensors import BYTES
from opserve_kernels._api import (
    INT64,
    NATIVE,
    Array,
    Cost,
    InvalidArgumentError,
    TooLargeError,
    charge_memory,
)

MAX_TEXT_BYTES = 1 << 20
DEFAULT_LENGTH = 512
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids", "offsets": "offsets"}
_BYTE_COST = 1 << 12  # Tokenizing one byte takes as long as an op's pass over this many bytes.
_TEXT_COST = 1 << 17  # This is the same measure for the overhead of each text.
_WORK_PER_BYTE = 640  # The library holds up to this much for a byte of the text that it is working on.
_KEPT_PER_TOKEN = 40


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


def check_text_size(what: str, text: bytes) -> None:
    if len(text) > MAX_TEXT_BYTES:
        raise TooLargeError(f"{what} has {len(text)} bytes; the limit for one text is {MAX_TEXT_BYTES}")


def _decoded(what: str, text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{what} must be UTF-8 text: {error}") from None


def _cost(inputs: Mapping[str, Array]) -> Cost:
    nbytes = _TEXT_COST * len(inputs["text"])
    if nbytes <= LIGHT_BYTES:  # With more texts it is heavy anyway, and even measuring them would take long.
        nbytes += _BYTE_COST * sum(len(text) for column in inputs.values() for text in column)
    return Cost(nbytes, may_wait=True)


class _Split(NamedTuple):
    """As many of a text's tokens as could be used, and how many it has in all."""

    tokens: Any
    length: int


class _Encoder:
    """Encodes a text or a pair as the library's `encode` does, in time and memory that grow only with their length.

    The library cuts what overflows into windows, and joins each window of one text to each of the other. So here the
    texts are split first, then shortened, and only then handed to it to be truncated and joined.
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

    def split(self, text: str) -> _Split:
        [tokens] = self._splitter.encode_batch([text])  # Unlike `encode`, this lets go of the GIL.
        length = len(tokens)
        # What a cut removes stays attached as overflow, until the next cut replaces it.
        for kept in (self.max_length + 3, self.max_length + 2):
            tokens.truncate(kept, direction=self._direction)
        return _Split(tokens, length)

    def encode(self, texts: Sequence[_Split]) -> Any:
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


class TokenizerModel(RunnableModel):
    platform = "opserve_tokenizer"
    backend = NATIVE
    inputs = (Port("text", BYTES, ("n",)),)
    optional_inputs = (Port("text_pair", BYTES, ("n",), optional=True),)
    outputs = tuple(Port(name, INT64, ("n", "length", 2) if name == "offsets" else ("n", "length")) for name in _FIELDS)

    def __init__(self, path: Path) -> None:
        tokenizer = open_tokenizer(path)
        padding = padding_of(tokenizer)
        self._pads_left = padding["direction"] == "left"
        self._pad_values = {"input_ids": padding["pad_id"], "token_type_ids": padding["pad_type_id"]}
        self._encoder = _Encoder(tokenizer)
        # Reranking pairs one query with every document, so each request caches the tokens of each input's last text.
        self._last_texts: WeakKeyDictionary[WorkContext, dict[str, tuple[bytes, _Split]]] = WeakKeyDictionary()
        self.declared = DeclaredShapes(self.configuration, self.inputs, self.outputs)
        self.statistics = Statistics()

    async def infer(
        self,
        inputs: Mapping[str, Array],
        wanted: Sequence[str],
        max_bytes: int,
        transaction: Transaction,
        context: WorkContext,
        keep_on_device: bool = False,
    ) -> dict[str, Array]:
        check_inputs([*self.inputs, *self.optional_inputs], inputs)
        outputs = None
        rows = len(inputs["text"])
        started = time.monotonic()
        try:
            outputs = await context.run(partial(self._tokenize, inputs, wanted, context), _cost(inputs))
        finally:
            seconds = time.monotonic() - started
            self.statistics.count_request(outputs is not None, rows, 0, seconds)
        self.statistics.count_execution(rows, seconds)
        return outputs

    def _check(self, columns: Mapping[str, Array]) -> None:
        if len({len(column) for column in columns.values()}) > 1:
            raise InvalidArgumentError(
                f"text has {len(columns['text'])} items, but text_pair has {len(columns['text_pair'])}"
            )
        for name, column in columns.items():
            if len(column):
                at = int(np.argmax([*map(len, column)]))
                check_text_size(f"{name}[{at}]", column[at])
        sizes = [sum(map(len, row)) for row in zip(*columns.values(), strict=True)]
        kept = sum(min(size + 16, self._encoder.max_length) + 16 for size in sizes)
        charge_memory(_WORK_PER_BYTE * max(sizes, default=0) + _KEPT_PER_TOKEN * kept)

    def _tokenize(self, inputs: Mapping[str, Array], wanted: Sequence[str], context: WorkContext) -> dict[str, Array]:
        columns = {name: inputs[name] for name in ("text", "text_pair") if name in inputs}
        self._check(columns)
        last = self._last_texts.setdefault(context, {})
        rows = []
        for at in range(len(columns["text"])):
            context.check_active()
            texts = {
                name: _decoded(f"{name}[{at}]", column[at])
                for name, column in columns.items()
                if name not in last or last[name][0] != column[at]
            }
            try:
                last |= {name: (columns[name][at], self._encoder.split(text)) for name, text in texts.items()}
                encoding = self._encoder.encode([last[name][1] for name in columns])
            except Exception as error:  # The library has no error type of its own.
                raise InvalidArgumentError(f"text[{at}] cannot be tokenized: {error}") from None
            rows.append((len(encoding), {name: np.array(getattr(encoding, _FIELDS[name]), INT64) for name in wanted}))
        longest = max((length for length, _ in rows), default=0)
        outputs = {}
        for name in wanted:
            shape = (len(rows), longest, 2) if name == "offsets" else (len(rows), longest)
            charge_memory(16 * len(rows) * longest)
            padded = np.full(shape, self._pad_values.get(name, 0), INT64)
            outputs[name] = padded
            for row, (length, fields) in zip(padded, rows, strict=True):
                if length:
                    row[slice(-length, None) if self._pads_left else slice(length)] = fields[name]
        return outputs
