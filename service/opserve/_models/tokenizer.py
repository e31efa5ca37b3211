"""One tokenizer.json, loaded. It turns text into the inputs of a model."""

import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from opserve._models.declared_shapes import DeclaredShapes
from opserve._models.prompts import Prompts
from opserve._models.runnable import RunnableModel
from opserve._models.signature import Port, check_inputs
from opserve._models.text_encoder import TextEncoder, Tokens, open_tokenizer, padding_of
from opserve._runtime.context import WorkContext
from opserve._runtime.scheduler import LIGHT_BYTES
from opserve._runtime.statistics import Statistics
from opserve._storage.transaction import Transaction
from opserve_client._wire.tensors import BYTES
from opserve_kernels._api import (
    BOOL,
    INT64,
    NATIVE,
    WAITS,
    Array,
    Cost,
    InvalidArgumentError,
    TooLargeError,
    charge_memory,
    device_of,
    on_host,
)

MAX_TEXT_BYTES = 1 << 20
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids", "offsets": "offsets"}
_BYTE_COST = 1 << 12  # Tokenizing one byte takes as long as an op's pass over this many bytes.
_TEXT_COST = 1 << 17  # This is the same measure for the overhead of each text.
_WORK_PER_BYTE = 640  # The library holds up to this much for a byte of the text that it is working on.
_KEPT_PER_TOKEN = 40


def check_text_size(what: str, text: bytes) -> None:
    if len(text) > MAX_TEXT_BYTES:
        raise TooLargeError(f"{what} has {len(text)} bytes; the limit for one text is {MAX_TEXT_BYTES}")


def _decoded(what: str, text: bytes) -> str:
    try:
        return text.decode()
    except UnicodeDecodeError as error:
        raise InvalidArgumentError(f"{what} must be UTF-8 text: {error}") from None


def _option(inputs: Mapping[str, Array], name: str) -> str | None:
    return _decoded(name, inputs[name].item()) if name in inputs else None


def _columns(inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return the texts by row. A lone `text` goes with every `text_pair`."""
    text = inputs["text"]
    if "text_pair" not in inputs:
        return {"text": text}
    pairs = inputs["text_pair"]
    if len(text) not in (1, len(pairs)):
        raise InvalidArgumentError(f"text has {len(text)} items, but text_pair has {len(pairs)}")
    return {"text": np.broadcast_to(text, pairs.shape), "text_pair": pairs}


class _Row(NamedTuple):
    length: int
    is_truncated: bool
    fields: dict[str, Array]


class TokenizerModel(RunnableModel):
    platform = "opserve_tokenizer"
    backend = NATIVE
    inputs = (Port("text", BYTES, ("n",)),)
    optional_inputs = (
        Port("text_pair", BYTES, ("n",), optional=True),
        Port("prompt_name", BYTES, (), optional=True),
        Port("input_type", BYTES, (), optional=True),
        Port("truncate", BOOL, (), optional=True),
    )
    outputs = (
        *(Port(name, INT64, ("n", "length", 2) if name == "offsets" else ("n", "length")) for name in _FIELDS),
        Port("truncated", BOOL, ("n",)),
        Port("prompt_length", INT64, ("n",)),
    )

    def __init__(self, path: Path, prompts: Prompts) -> None:
        tokenizer = open_tokenizer(path)
        padding = padding_of(tokenizer)
        self._pads_left = padding["direction"] == "left"
        self._pad_values = {"input_ids": padding["pad_id"], "token_type_ids": padding["pad_type_id"]}
        self._encoder = TextEncoder(tokenizer)
        self._prompts = prompts
        self._prompt_lengths = {each: self._encoder.prompt_length(each) for each in ("", *prompts.prompts.values())}
        # Reranking pairs one query with every document, so each request caches the tokens of each input's last text.
        self._last_texts: WeakKeyDictionary[WorkContext, dict[str, tuple[bytes, str, Tokens]]] = WeakKeyDictionary()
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
        if any(map(device_of, inputs.values())):  # An earlier step computed `truncate`.
            inputs = await context.run(lambda: {name: on_host(each) for name, each in inputs.items()}, WAITS)
        columns = _columns(inputs)
        prompt = self._prompts.choose(_option(inputs, "prompt_name"), _option(inputs, "input_type"))
        may_truncate = bool(inputs.get("truncate", True))
        work = partial(self._tokenize, columns, prompt, may_truncate, wanted, context)
        outputs = None
        rows = len(columns["text"])
        started = time.monotonic()
        try:
            outputs = await context.run(work, self._cost(columns, prompt))
        finally:
            seconds = time.monotonic() - started
            self.statistics.count_request(outputs is not None, rows, 0, seconds)
        self.statistics.count_execution(rows, seconds)
        return outputs

    def _cost(self, columns: Mapping[str, Array], prompt: str) -> Cost:
        nbytes = (_TEXT_COST + _BYTE_COST * len(prompt)) * len(columns["text"])
        if nbytes <= LIGHT_BYTES:  # With more texts it is heavy anyway, and even measuring them would take long.
            nbytes += _BYTE_COST * sum(len(text) for column in columns.values() for text in column)
        return Cost(nbytes, signature=id(self))  # The library's first call starts its threads.

    def _check(self, columns: Mapping[str, Array], prompt: str) -> None:
        for name, column in columns.items():
            if len(column):
                at = int(np.argmax([*map(len, column)]))
                check_text_size(f"{name}[{at}]", column[at])
        sizes = [len(prompt) + sum(map(len, row)) for row in zip(*columns.values(), strict=True)]
        kept = sum(min(size + 16, self._encoder.max_length) + 16 for size in sizes)
        charge_memory(_WORK_PER_BYTE * max(sizes, default=0) + _KEPT_PER_TOKEN * kept)

    def _split(self, name: str, at: int, text: bytes, prompt: str, context: WorkContext) -> Tokens:
        last = self._last_texts.setdefault(context, {})
        if name not in last or last[name][:2] != (text, prompt):
            whole = prompt + _decoded(f"{name}[{at}]", text)
            try:
                last[name] = text, prompt, self._encoder.split(whole)
            except Exception as error:  # The library has no error type of its own.
                raise InvalidArgumentError(f"{name}[{at}] cannot be tokenized: {error}") from None
        return last[name][2]

    def _row(self, at: int, texts: Sequence[Tokens], may_truncate: bool, wanted: Sequence[str]) -> _Row:
        encoder = self._encoder
        uncut_length = encoder.uncut_length(texts)
        is_truncated = uncut_length > encoder.max_length
        if is_truncated and not may_truncate:
            raise InvalidArgumentError(
                f"row {at} has {uncut_length} tokens, but the model takes {encoder.max_length}, and truncate is false"
            )
        try:
            encoding = encoder.encode(texts)
        except Exception as error:
            raise InvalidArgumentError(f"text[{at}] cannot be tokenized: {error}") from None
        fields = {name: np.array(getattr(encoding, _FIELDS[name]), INT64) for name in wanted if name in _FIELDS}
        return _Row(len(encoding), is_truncated, fields)

    def _padded(self, name: str, rows: Sequence[_Row]) -> Array:
        longest = max((row.length for row in rows), default=0)
        shape = (len(rows), longest, 2) if name == "offsets" else (len(rows), longest)
        charge_memory(16 * len(rows) * longest)
        padded = np.full(shape, self._pad_values.get(name, 0), INT64)
        for target, row in zip(padded, rows, strict=True):
            if row.length:
                target[slice(-row.length, None) if self._pads_left else slice(row.length)] = row.fields[name]
        return padded

    def _tokenize(
        self, columns: Mapping[str, Array], prompt: str, may_truncate: bool, wanted: Sequence[str], context: WorkContext
    ) -> dict[str, Array]:
        self._check(columns, prompt)
        prompts = {"text": prompt, "text_pair": ""}
        rows = []
        for at in range(len(columns["text"])):
            context.check_active()
            texts = [self._split(name, at, column[at], prompts[name], context) for name, column in columns.items()]
            rows.append(self._row(at, texts, may_truncate, wanted))
        outputs = {}
        for name in wanted:
            if name == "truncated":
                outputs[name] = np.array([row.is_truncated for row in rows], BOOL)
            elif name == "prompt_length":
                outputs[name] = np.full(len(rows), self._prompt_lengths[prompt], INT64)
            else:
                outputs[name] = self._padded(name, rows)
        return outputs
