"""Reads a model's task, pooling, maximum length and labels from its Hugging Face configuration files."""

import json
from typing import Any

from opserve._models.tokenizer import DEFAULT_LENGTH, open_tokenizer, padding_of
from opserve._repository.importer.source import CannotImportError, Source

TASKS = ("embed", "rerank", "classify-text", "classify-image")
POOLINGS = ("mean", "cls", "last")
_POOLING_FILE = "1_Pooling/config.json"
_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "last"}
_COUNT_FROM_PADDING = ("roberta", "xlm-roberta", "camembert", "mpnet")  # Their first two positions are never used.
_NO_LIMIT = 1 << 20  # A tokenizer without a limit says 10^30.


def labels_of(source: Source) -> list[str]:
    id_to_label = source.json("config.json").get("id2label") or {}
    named = {int(number): label for number, label in id_to_label.items()}
    labels = [str(named.get(at, f"LABEL_{at}")) for at in range(max(named, default=-1) + 1)]
    return [" ".join(label.splitlines()) for label in labels]


def task_of(source: Source) -> str:
    kinds = " ".join(source.json("config.json").get("architectures") or ())
    if "ForImageClassification" in kinds:
        return "classify-image"
    if "ForSequenceClassification" in kinds:
        return "rerank" if len(labels_of(source)) == 1 else "classify-text"
    if _POOLING_FILE in source.names:
        return "embed"
    raise CannotImportError(f"the files do not say what the model is for; give --task {'|'.join(TASKS)}")


def pooling_of(source: Source) -> str:
    config = source.json(_POOLING_FILE)
    flagged = [name.removeprefix("pooling_mode_") for name, is_set in config.items() if is_set is True]
    named = config.get("pooling_mode") or [name for name in flagged if name != "include_prompt"]
    if isinstance(named, str):
        named = [named]
    modes = [_MODES.get(mode, mode) for mode in named]
    if len(modes) != 1 or modes[0] not in POOLINGS:
        found = f"its pooling is {' and '.join(modes)}" if modes else "the files do not say how tokens are pooled"
        raise CannotImportError(f"{found}; give --pooling {'|'.join(POOLINGS)}")
    return str(modes[0])


def has_layers_after_pooling(source: Source) -> bool:
    modules = json.loads(source.file("modules.json").read_bytes()) if "modules.json" in source.names else []
    return any(not module["type"].endswith(("Transformer", "Pooling", "Normalize")) for module in modules)


def _max_length(source: Source, chosen: int | None) -> int:
    config = source.json("config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions") or _NO_LIMIT
    if positions < _NO_LIMIT and config.get("model_type") in _COUNT_FROM_PADDING:
        positions -= 2
    if chosen is not None and chosen > positions:
        raise CannotImportError(f"--max-length is {chosen}, but the model has only {positions} positions")
    limit = min(source.json("tokenizer_config.json").get("model_max_length") or _NO_LIMIT, positions)
    stated = chosen or source.json("sentence_bert_config.json").get("max_seq_length")
    if stated:
        return int(stated)
    return int(limit) if limit < _NO_LIMIT else DEFAULT_LENGTH


def tokenizer_of(source: Source, max_length: int | None) -> Any:
    """Return the tokenizer with the length, padding and case that the other files give it."""
    from tokenizers import normalizers

    path = source.file("tokenizer.json")
    try:
        tokenizer = open_tokenizer(path)
    except Exception as error:  # The library has no error type of its own.
        raise CannotImportError(f"tokenizer.json: {error}") from None
    config = source.json("tokenizer_config.json")
    length = _max_length(source, max_length)
    special = tokenizer.num_special_tokens_to_add(True)
    if length <= special:
        raise CannotImportError(f"--max-length must be above {special}, to leave room for text")
    tokenizer.enable_truncation(length, direction=config.get("truncation_side", "right"))
    token = config.get("pad_token") or source.json("special_tokens_map.json").get("pad_token")
    pad_id = tokenizer.token_to_id(token["content"] if isinstance(token, dict) else token or "")
    if pad_id is None:
        pad_id = padding_of(tokenizer)["pad_id"]
    tokenizer.enable_padding(pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id))  # Batches pad on the right too.
    if source.json("sentence_bert_config.json").get("do_lower_case"):
        steps = [normalizers.Lowercase()]
        if tokenizer.normalizer:
            steps.append(tokenizer.normalizer)
        tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer
