"""Hands a model's library only those of its files that hold no code and no pickle."""

import importlib.util
import re
from pathlib import Path, PurePosixPath
from typing import Any

from opserve._repository.importer.source import Source

_NEEDED_PACKAGES = ("torch", "transformers", "sentence_transformers", "onnxscript")
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DATA = re.compile(
    r"(.*config.*|modules|tokenizer|vocab|merges|special_tokens_map|added_tokens|model\.safetensors\.index)\.(json|txt)"
    r"|.*\.(model|jinja)"
)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


def _names_a_kernel(config: Any) -> bool:
    """Return whether a configuration names an implementation that transformers would download and run."""
    if not isinstance(config, dict):
        return False
    return any(
        ("implementation" in name and "/" in str(value)) or _names_a_kernel(value) for name, value in config.items()
    )


def why_library_cannot_load(source: Source) -> str | None:
    """Return why the model cannot be loaded with its own library, with the way forward."""
    modules = source.modules()
    folder = modules[0].folder if modules else ""
    beside = [PurePosixPath(name).name for name in source.names if PurePosixPath(name).parent == PurePosixPath(folder)]
    if "adapter_config.json" in beside:
        return "it is an adapter; merge it into its base model, and import what that saves"
    if not any(map(_WEIGHTS.fullmatch, beside)):
        if any(name.endswith(_PICKLES) for name in beside):
            return "its weights are pickled, and a pickle is never opened; if you trust it, save it as safetensors"
        return "it has no model.safetensors; import the repository of the model's makers"
    configs = [source.json(str(PurePosixPath(folder, name))) for name in beside if name.endswith("config.json")]
    has_own_module = any("." in module.kind for module in modules)
    if has_own_module or any(
        "auto_map" in each or each.get("tokenizer_name_or_path") or _names_a_kernel(each) for each in configs
    ):
        return "it needs code or files from elsewhere, and those are never run; export it to ONNX yourself"
    if not all(map(importlib.util.find_spec, _NEEDED_PACKAGES)):
        return "that needs PyTorch; install it with: pip install 'opserve[export]'"
    return None


def link_safe_files(source: Source, target: Path) -> None:
    """Fill a folder with links to the weights and the settings, which are downloaded if need be."""
    folders = {PurePosixPath(), *(PurePosixPath(module.folder) for module in source.modules())}
    for name in map(PurePosixPath, source.names):
        if name.parent in folders and (_WEIGHTS.fullmatch(name.name) or _DATA.fullmatch(name.name)):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).symlink_to(source.file(str(name)).absolute())
