"""Which files in the models folder are which model."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from opserve._names import model_name_problem

_VERSION = re.compile("[1-9][0-9]{0,17}")
_SUFFIXES = (".onnx", ".pipeline.json")


class Source(NamedTuple):
    """The files that claim a name, by version, or why the name cannot be served."""

    files: dict[int, Path]
    problem: str | None = None


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden entries, such as those of Kubernetes volumes."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def _model_files(folder: Path) -> Iterator[Path]:
    for entry in entries(folder):
        if entry.name.lower() in ("model.onnx", "pipeline.json"):
            # Triton allows a folder of that name, with the model and its weights inside.
            yield from _model_files(entry) if entry.is_dir() else [entry]


def _versions(folder: Path) -> Iterator[tuple[int, Path]]:
    yield from ((1, file) for file in _model_files(folder))
    for entry in entries(folder):
        if _VERSION.fullmatch(entry.name) and entry.is_dir():
            yield from ((int(entry.name), file) for file in _model_files(entry))


class _Claim(NamedTuple):
    files: list[tuple[int, Path]]
    problem: str | None = None


def _claim(entry: Path) -> tuple[str, _Claim]:
    if not entry.is_dir():
        suffix = next((suffix for suffix in _SUFFIXES if entry.name.lower().endswith(suffix)), None)
        return (entry.name[: -len(suffix)], _Claim([(1, entry)])) if suffix else (entry.name, _Claim([]))
    try:
        return entry.name, _Claim(list(_versions(entry)))
    except OSError as error:
        return entry.name, _Claim([], f"its folder cannot be read: {error.strerror}")


def _source(name: str, claims: list[_Claim], root: Path) -> Source:
    files = [pair for claim in claims for pair in claim.files]
    if len(claims) > 1 or len(dict(files)) < len(files):
        listed = " and ".join(str(file.relative_to(root)) for _, file in files)
        return Source({}, f"{listed} claim the same name or version")
    problem = claims[0].problem or model_name_problem(name)
    return Source({}, problem) if problem else Source(dict(files))


def scan(root: Path, only_name: str | None) -> dict[str, Source]:
    """The models under `root`, a folder or one file. With `only_name`, the one model there takes that name."""
    found = [_claim(entry) for entry in (entries(root) if root.is_dir() else [root])]
    if only_name is not None and (itself := _claim(root)[1]).files:
        found = [(only_name, itself)]
    claims: dict[str, list[_Claim]] = {}
    for name, claim in found:
        if claim.files or claim.problem:
            claims.setdefault(only_name or name, []).append(claim)
    base = root if root.is_dir() else root.parent
    return {name: _source(name, claimed, base) for name, claimed in claims.items()}
