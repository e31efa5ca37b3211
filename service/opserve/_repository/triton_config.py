"""Reads a config.pbtxt into a model's settings.

Such a model was served before its config was read at all, so what cannot be honoured is a warning, and no failure.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opserve._formats.documents import validate
from opserve._formats.pbtxt import parse_model_config
from opserve._models.configuration import Configuration
from opserve._models.settings import ModelSettings

_THREADS = "intra_op_thread_count"
_MAX_BYTES = 1 << 20
_MAX_LISTED = 30


def _parse(file: Path) -> tuple[Any, list[str]]:
    if not file.is_file() or file.stat().st_size > _MAX_BYTES:
        raise ValueError(f"it must be a file of at most {_MAX_BYTES} bytes")
    return parse_model_config(file.read_text("utf-8-sig", "replace"))


def _is_ensemble(config: Any) -> bool:
    return bool(config.platform == "ensemble")


def _foreign_feature(config: Any) -> str | None:
    """Return what the model needs that this server does not have, if anything."""
    if config.HasField("sequence_batching"):
        return "sequence_batching"
    if config.backend not in ("", "onnxruntime") and not _is_ensemble(config):
        return f"the back end {config.backend!r}"
    return None if config.platform in ("", "onnxruntime_onnx", "ensemble") else f"the platform {config.platform!r}"


def why_not_served(file: Path) -> str | None:
    """Return what a config.pbtxt says about why its folder has no model here."""
    try:
        feature = _foreign_feature(_parse(file)[0])
    except (OSError, ValueError) as error:
        return f"it holds no model, and its config.pbtxt does not parse: {error}"
    return feature and f"its config.pbtxt asks for {feature}, but only ONNX models and ensembles of them run here"


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    if (policy := config.version_policy).HasField("latest"):
        yield "versions", {"latest": policy.latest.num_versions or 1}
    elif policy.HasField("specific"):
        yield "versions", list(policy.specific.versions)
    if _foreign_feature(config):
        return
    if labels := {entry.name: entry.label_filename for entry in config.output if entry.label_filename}:
        yield "labels", labels
    if _is_ensemble(config):
        return
    if config.default_model_filename:
        yield "file", config.default_model_filename
    if config.HasField("dynamic_batching"):
        yield "max_batch_size", config.max_batch_size
        yield "max_delay_ms", config.dynamic_batching.max_queue_delay_microseconds / 1000
    if any(group.count for group in config.instance_group):
        yield "max_concurrency", sum(group.count or 1 for group in config.instance_group)
    if _THREADS in config.parameters and (threads := config.parameters[_THREADS].string_value.strip()) != "0":
        yield "threads", threads


def _ignored(config: Any, unknown: list[str]) -> list[str]:
    ignored = [*unknown, *(f"the parameter {name}" for name in sorted(config.parameters) if name != _THREADS)]
    if _is_ensemble(config):
        ignored += ["reshape"] * any(entry.HasField("reshape") for entry in (*config.input, *config.output))
        ignored += ["model_warmup"] * bool(config.model_warmup)
    return ignored


def read_triton_config(file: Path) -> Configuration:
    try:
        config, unknown = _parse(file)
    except (OSError, ValueError) as error:
        return Configuration(warnings=[f"config.pbtxt does not parse, and is ignored: {error}"], is_damaged=True)
    members, warnings = {}, []
    for name, value in _settings(config):
        try:
            setting = getattr(validate(ModelSettings, {name: value}, "it"), name)
            for label_file in setting.values() if name == "labels" else ():
                if not (file.parent / label_file).is_file():
                    raise ValueError(f"there is no file {label_file!r}")
            members[name] = setting
        except ValueError as error:
            warnings.append(f"config.pbtxt gives a wrong {name}, which is ignored: {error}")
    if feature := _foreign_feature(config):
        warnings.append(f"config.pbtxt asks for {feature}, which is not offered; the ONNX model is served as it is")
    elif ignored := _ignored(config, unknown):
        warnings.append(f"config.pbtxt has these, which are ignored: {', '.join(ignored[:_MAX_LISTED])}")
    if config.name not in ("", file.parent.name):
        warnings.append(f"config.pbtxt's name {config.name!r} is ignored, since a model is named by its folder")
    return Configuration(ModelSettings().model_copy(update=members), file.parent, None if feature else config, warnings)
