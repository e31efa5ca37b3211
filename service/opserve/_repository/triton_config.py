"""Reads a config.pbtxt into a model's settings.

Each field is honoured, or is listed here as one that cannot change an answer. Any other stops the model's load.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from opserve._models.configuration import Configuration
from opserve._models.settings import ModelSettings
from opserve._storage.formats.documents import validate
from opserve._storage.formats.pbtxt import fields_in, parse_model_config

_THREADS = "intra_op_thread_count"
_MAX_BYTES = 1 << 20
_MAX_LISTED = 30
_TENSOR_FIELDS = ("name", "data_type", "dims", "reshape", "reshape.shape")
_STEP_FIELDS = ("model_name", "model_version", "input_map", "output_map")
_HONOURED = {
    *("name", "platform", "backend", "max_batch_size", "default_model_filename", "parameters"),
    *("input", *(f"input.{name}" for name in (*_TENSOR_FIELDS, "format", "optional"))),
    *("output", *(f"output.{name}" for name in (*_TENSOR_FIELDS, "label_filename"))),
    *("instance_group", "instance_group.count"),
    *("dynamic_batching", "dynamic_batching.max_queue_delay_microseconds"),
    *(
        "ensemble_scheduling",
        "ensemble_scheduling.step",
        *(f"ensemble_scheduling.step.{each}" for each in _STEP_FIELDS),
    ),
    *("model_operations", "model_transaction_policy", "model_repository_agents"),  # Empty, these ask for nothing.
}
_HONOURED_WHOLE = ("version_policy", "model_warmup")
# These fields, and all within them, are ignored. They say only where, when or how fast a model runs.
_IGNORED = (
    *("optimization", "instance_group", "dynamic_batching", "response_cache", "metric_tags", "model_metrics"),
    "ensemble_scheduling.max_inflight_requests",
)


def _is_ensemble(config: Any) -> bool:
    return bool(config.platform == "ensemble")


def _is_within(path: str, fields: tuple[str, ...]) -> bool:
    return any(path == field or path.startswith(f"{field}.") for field in fields)


def _unused_fields(config: Any) -> list[str]:
    """Return the outermost fields that are set, and that opserve does not act on."""
    unused: list[str] = []
    for path in fields_in(config):
        if path not in _HONOURED and not _is_within(path, (*_HONOURED_WHOLE, *unused)):
            unused.append(path)
    return unused


def _check_offered(config: Any) -> None:
    only_onnx = "but only ONNX models and ensembles of them run here"
    if config.backend == "python":
        raise ValueError(
            "asks for the back end 'python'; see \"Coming from Triton\" in docs/python.md for how to rewrite it"
        )
    if config.backend not in ("", "onnxruntime") and not _is_ensemble(config):
        raise ValueError(f"asks for the back end {config.backend!r}, {only_onnx}")
    if config.platform not in ("", "onnxruntime_onnx", "ensemble"):
        raise ValueError(f"asks for the platform {config.platform!r}, {only_onnx}")
    if config.HasField("ensemble_scheduling") and not _is_ensemble(config):
        raise ValueError('has ensemble_scheduling, so it needs platform: "ensemble"')
    lacking = [path for path in _unused_fields(config) if not _is_within(path, _IGNORED)]
    if lacking:
        raise ValueError(f"asks for {', '.join(lacking)}, which this server does not offer")


def _parse(file: Path) -> Any:
    """Return a config that can be honoured. The message of a ValueError is worded to follow the file's name."""
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it must be a file of at most {_MAX_BYTES} bytes")
        config = parse_model_config(file.read_text("utf-8-sig", "replace"))
    except (OSError, ValueError) as error:
        raise ValueError(f"does not parse: {error}") from None
    _check_offered(config)
    return config


def why_not_served(file: Path) -> str | None:
    """Return what a config.pbtxt says about why its folder has no model here."""
    try:
        _parse(file)
    except ValueError as error:
        return f"its config.pbtxt {error}"
    return None


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    policy = config.version_policy
    if policy.HasField("latest"):
        yield "versions", {"latest": policy.latest.num_versions or 1}
    elif policy.HasField("specific"):
        yield "versions", list(policy.specific.versions)
    labels = {entry.name: entry.label_filename for entry in config.output if entry.label_filename}
    if labels:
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
    if _THREADS in config.parameters:
        threads = config.parameters[_THREADS].string_value.strip()
        if threads != "0":
            yield "threads", threads


def _warnings(config: Any, folder: Path) -> Iterator[str]:
    # Triton's ONNX back end reads only parameters that tune its speed and memory.
    parameters = [f"the parameter {name}" for name in sorted(config.parameters) if name != _THREADS]
    ignored = [*_unused_fields(config), *parameters]
    if _is_ensemble(config) and config.model_warmup:
        ignored.append("model_warmup")
    if ignored:
        yield f"config.pbtxt has these, which change no answer and are ignored: {', '.join(ignored[:_MAX_LISTED])}"
    if config.name not in ("", folder.name):
        yield f"config.pbtxt's name {config.name!r} is ignored, since a model is named by its folder"


def read_triton_config(file: Path) -> Configuration:
    """Raise a ValueError that names the file if it is wrong, or asks for what is not offered."""
    try:
        config = _parse(file)
    except ValueError as error:
        raise ValueError(f"{file.name} {error}") from None
    try:
        settings = validate(ModelSettings, dict(_settings(config)), "it")
    except ValueError as error:
        raise ValueError(f"{file.name} gives a wrong setting: {error}") from None
    return Configuration(settings, file.parent, config, list(_warnings(config, file.parent)))
