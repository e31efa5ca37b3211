"""Reports what is in force for a model, in the form of Triton's model configuration."""

from typing import TYPE_CHECKING, Any

from opserve._models.runnable import RunnableModel
from opserve._models.settings import ModelSettings

if TYPE_CHECKING:
    from opserve._repository.repository import Model


def _as_dict(message: Any) -> dict[str, Any]:
    from google.protobuf.json_format import MessageToDict

    return dict(MessageToDict(message, preserving_proto_field_name=True))


def _version_policy(settings: ModelSettings) -> dict[str, Any]:
    if isinstance(settings.versions, int):
        return {"latest": {"num_versions": settings.versions}}
    return {"all": {}} if settings.versions is None else {"specific": {"versions": settings.versions}}


def _tensor(port: dict[str, Any], is_batched: bool) -> dict[str, Any]:
    data_type = "TYPE_" + port["datatype"].replace("BYTES", "STRING")
    return {"name": port["name"], "data_type": data_type, "dims": port["shape"][is_batched:]}


def as_config(metadata: dict[str, Any], model: "Model | None") -> dict[str, Any]:
    """perf_analyzer takes the mere presence of a member as a mode, so those that do not apply are left out."""
    settings, triton = (model.configuration.settings, model.configuration.triton) if model else (ModelSettings(), None)
    rows = settings.max_batch_size if settings.merges or not triton else triton.max_batch_size
    ports = [*metadata["inputs"], *metadata["outputs"]]
    is_batched = rows > (not triton) and all(port["shape"][:1] in ([-1], [1]) for port in ports)
    config = {
        "name": metadata["name"],
        "platform": metadata["platform"],
        "version_policy": _version_policy(settings),
        "max_batch_size": rows * is_batched,
        "input": [_tensor(port, is_batched) for port in metadata["inputs"]],
        "output": [_tensor(port, is_batched) for port in metadata["outputs"]],
    }
    formats = {entry.name: _as_dict(entry).get("format") for entry in triton.input} if triton else {}
    for member, key, values in (("input", "format", formats), ("output", "label_filename", settings.labels)):
        for tensor in config[member]:
            tensor |= {key: values[tensor["name"]]} if values.get(tensor["name"]) else {}
    if settings.file:
        config["default_model_filename"] = settings.file
    if settings.merges:
        config["dynamic_batching"] = {"max_queue_delay_microseconds": round(settings.max_delay_ms * 1000)}
    if isinstance(model, RunnableModel) and model.concurrency:
        runs, threads = model.concurrency
        config["backend"] = "onnxruntime"
        config["instance_group"] = [{"count": runs}]
        config["parameters"] = {"intra_op_thread_count": {"string_value": str(threads)}}
    elif triton and triton.platform == "ensemble":
        steps = [
            _as_dict(step) | {"model_version": step.model_version or -1} for step in triton.ensemble_scheduling.step
        ]
        config["ensemble_scheduling"] = {"step": steps}
    return config
