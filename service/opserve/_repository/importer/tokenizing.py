"""Gives a tokenizer the length, padding and case that its model needs."""

import json
from typing import Any

from opserve._models.text_encoder import open_tokenizer, padding_of
from opserve._repository.importer.facts import Facts
from opserve._repository.importer.source import CannotImportError

_CONFIG = "tokenizer_config.json"
_SENTENCE_CONFIG = "sentence_bert_config.json"
# transformers applies each of these settings over tokenizer.json. Each has the parts of that file, and their member.
_OVERRIDES = {
    "do_lower_case": ("BertNormalizer", "lowercase"),
    "strip_accents": ("BertNormalizer", "strip_accents"),
    "tokenize_chinese_chars": ("BertNormalizer", "handle_chinese_chars"),
    "add_prefix_space": ("ByteLevel", "add_prefix_space"),
}
_PLAIN_SENTENCE_SETTINGS = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    "module_output_name": ("token_embeddings", "scores"),
    "modality_config": [
        {"text": {"method": "forward", "method_output_name": name}} for name in ("last_hidden_state", "logits")
    ],
}


def with_length_and_padding(tokenizer: Any, facts: Facts, length: int, side: str, pad_id: int | None) -> Any:
    """Set up a tokenizer. `pad_id` is that of its own settings."""
    special = tokenizer.num_special_tokens_to_add(facts.task == "rerank")
    if length <= special:
        raise CannotImportError(f"--max-length must be above {special}, to leave room for text")
    tokenizer.enable_truncation(length, direction=side)
    # A classifier such as GPT-2's finds a text's end by the id in its own configuration.
    own_id = facts.config.get("pad_token_id")
    if isinstance(own_id, int) and own_id >= 0:
        pad_id = own_id
    elif pad_id is None:
        pad_id = padding_of(tokenizer)["pad_id"]
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id) or "")
    return tokenizer


def _token_id(tokenizer: Any, token: Any) -> int | None:
    found: int | None = tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token or "")
    return found


def _check_agrees(tokenizer: Any, config: dict[str, Any]) -> None:
    """Refuse settings with which transformers would tokenize otherwise than tokenizer.json does."""
    document = json.loads(tokenizer.to_str())
    parts = [document[name] for name in ("normalizer", "pre_tokenizer") if document.get(name)]
    differing = [name for name in ("auto_map", "split_special_tokens") if config.get(name)]
    for setting, (kind, member) in _OVERRIDES.items():
        if config.get(setting) is not None and any(
            each["type"] == kind and each[member] != config[setting] for each in parts
        ):
            differing.append(setting)
    special_ids = tokenizer.encode("").ids
    for name in ("bos", "eos"):
        is_wanted = config.get(f"add_{name}_token")
        if is_wanted is not None and is_wanted != (_token_id(tokenizer, config.get(f"{name}_token")) in special_ids):
            differing.append(f"add_{name}_token")
    if differing:
        raise CannotImportError(f"{_CONFIG} sets {differing[0]} otherwise than tokenizer.json has it")


def _sentence_settings(facts: Facts) -> dict[str, Any]:
    settings = facts.source.json(_SENTENCE_CONFIG)
    for name, value in settings.items():
        is_known = name in ("max_seq_length", "do_lower_case") or value in _PLAIN_SENTENCE_SETTINGS.get(name, ())
        if value and not is_known:
            raise CannotImportError(f"{_SENTENCE_CONFIG} sets {name}, which is not known here")
    return settings


def known_tokenizer(facts: Facts) -> Any:
    """Read a tokenizer without transformers. Refuse any setting that is not known here."""
    from tokenizers import normalizers

    source = facts.source
    path = source.file("tokenizer.json")
    try:
        tokenizer = open_tokenizer(path)
    except Exception as error:  # The library has no error type of its own.
        raise CannotImportError(f"tokenizer.json: {error}") from None
    config = source.json("special_tokens_map.json") | source.json(_CONFIG)
    tokenizer.no_truncation()
    pad_id = _token_id(tokenizer, config.get("pad_token"))
    if pad_id is None:
        pad_id = padding_of(tokenizer)["pad_id"]
    tokenizer.no_padding()
    _check_agrees(tokenizer, config)
    settings = _sentence_settings(facts)
    if settings.get("do_lower_case"):
        steps = [normalizers.Lowercase()]
        if tokenizer.normalizer:
            steps.append(tokenizer.normalizer)
        tokenizer.normalizer = normalizers.Sequence(steps)
    length = facts.max_length(settings.get("max_seq_length") or config.get("model_max_length"))
    return with_length_and_padding(tokenizer, facts, length, config.get("truncation_side", "right"), pad_id)
