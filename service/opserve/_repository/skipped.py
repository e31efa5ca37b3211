"""Finds what looks like a model, a version or a table but is not served, and says what would make it load."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from opserve._repository.layout import LABELS, SHARD_INDEX, VERSION, entries, is_folder, is_python, name_of, top_entries
from opserve._repository.settings_files import TRITON

_MAX_DEPTH = 4  # It also ends a cycle of links.
_MAX_VISITED = 10_000  # This many paths are looked at below one entry of the models folder.
_MAX_LISTED = 20
_LIKE_A_VERSION = re.compile(r"(v|version)?[-_ ]?[0-9][0-9.]*", re.IGNORECASE)
_MODEL_SUFFIXES = (".onnx", ".ort", "pipeline.json")
_EXPORT = "only ONNX models run here, so export it to ONNX"
_OTHER_FRAMEWORKS = (
    *(".pt", ".pth", ".ckpt", "pytorch_model.bin", ".h5", ".keras", ".pb", ".graphdef", ".tflite", ".msgpack"),
    *(".pkl", ".pickle", ".joblib", ".gguf", ".plan", ".engine", ".pdmodel", ".mlmodel", "model.xml"),
)
_ADVICE = {
    _MODEL_SUFFIXES: "to serve it, move it to NAME.onnx, NAME.ort or NAME.pipeline.json with a name of its own,"
    " or make it NAME/<version>/model.onnx or pipeline.json",
    ("opserve.json",): "these settings belong to no model; name the file NAME.opserve.json, or NAME/opserve.json",
    (".tokenizer.json",): "to serve this tokenizer, move it to the top of the models folder",
    (".npy", ".safetensors", LABELS): "to serve it as a table, move it to the top of the models folder",
    (SHARD_INDEX,): "to serve its tensors, put it and its shards alone in a folder at the top of the models folder",
    (".npz", ".parquet", ".arrow", ".feather"): "to serve it as a table, save it as .npy or .safetensors",
    (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".7z"): "unpack it first",
    ("model.py",): "to serve it, make it NAME/model.py or NAME/<version>/model.py, with no other model beside it",
    _OTHER_FRAMEWORKS: _EXPORT,
}


def pointer_hint(path: Path) -> str | None:
    """Explain a file that is only Git LFS's stand-in for the real one."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if b"git-lfs" in file.readline(100):
                    return "it is a Git LFS pointer; run `git lfs pull`"
    return None


def walk(path: Path, depth: int) -> Iterator[Path]:
    yield path
    if depth < _MAX_DEPTH:
        for entry in entries(path):
            yield from walk(entry, depth + 1)


def _folder_advice(folder: Path, depth: int) -> str | None:
    if not os.access(folder, os.R_OK | os.X_OK):
        return "the folder cannot be read; let the server's user read it"
    names = {entry.name.lower() for entry in entries(folder)}
    is_version = depth == 2 and VERSION.fullmatch(folder.name)
    if not (is_version or TRITON in names or "config.json" in names):
        return None
    if any(path.name.lower().endswith(_MODEL_SUFFIXES) for path in islice(walk(folder, depth), _MAX_VISITED)):
        return None
    if TRITON in names:
        from opserve._repository.triton_config import why_not_served  # Most servers start without protobuf.

        reason = why_not_served(folder / TRITON)
        if reason:
            return reason
    if any(name.endswith(".safetensors") for name in names):
        return f"it holds weights, but no model; {_EXPORT}, as `opserve import` does"
    if is_version or TRITON in names:
        return "it holds no model; put a model.onnx in it"
    return None


def _file_advice(file: Path, depth: int) -> str | None:
    advice = next((advice for suffixes, advice in _ADVICE.items() if file.name.lower().endswith(suffixes)), None)
    if advice is None:
        return None
    folder = file.parent.name
    if depth == 3 and _LIKE_A_VERSION.fullmatch(folder) and not VERSION.fullmatch(folder):
        return f"{folder!r} is not a version; name the folder with a whole number above 0, with no leading zero"
    return pointer_hint(file) or advice


def find_skipped(root: Path, served: Collection[Path], names: Collection[str]) -> dict[str, str]:
    """Return the advice for each path under `root` that is not among the `served` files.

    It goes under the name of its entry in the models folder, or under its path if one of `names` is already that name.
    """
    base = root if is_folder(root) else root.parent
    skipped = {}
    packages = {file.parent for file in served if is_python(file)}  # Whatever lies in these is their code's to read.
    if base == root and root not in packages:
        advice = _folder_advice(root, 0)
        if advice:
            skipped["."] = advice
    for entry in top_entries(root):
        found: dict[str, str] = {}
        for path in islice(walk(entry, 1), _MAX_VISITED):
            if path in served or path / TRITON in served or len(found) >= _MAX_LISTED:
                continue
            if not packages.isdisjoint([path, *path.parents]):
                continue
            relative = path.relative_to(base)
            depth = len(relative.parts)
            advice = _folder_advice(path, depth) if is_folder(path) else _file_advice(path, depth)
            if advice:
                found[str(relative)] = f"{relative}: {advice}"
        if found and name_of(entry) not in names and name_of(entry) not in skipped:
            found = {name_of(entry): "; ".join(found.values())}
        skipped |= found
    return skipped
