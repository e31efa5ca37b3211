"""Decides which files in the models folder are which model or table.

A file with a standard name always wins over one whose role is only inferred, such as a folder's lone ONNX file.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from opserve._models.configuration import Configuration
from opserve._repository.settings_files import IN_FOLDER, SUFFIX, TRITON, read_configuration
from opserve._runtime.names import model_name_problem

VERSION = re.compile("[1-9][0-9]{0,17}")
SHARD_INDEX = ".safetensors.index.json"
LABELS = ".labels.txt"
_TOKENIZER = "tokenizer.json"
_STANDARD_SUFFIXES = (".onnx", ".pipeline.json")
_MODEL_SUFFIXES = (*_STANDARD_SUFFIXES, ".ort")
_LITTER = ("lost+found", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")

# The files that claim one name, each with its version. Two with the same version are a conflict.
Claim: TypeAlias = list[tuple[int, Path]]


class Source(NamedTuple):
    """A model's files by version, and why it cannot be served if it cannot."""

    files: dict[int, Path]
    problem: str | None = None
    claimants: tuple[Path, ...] = ()
    configuration: Configuration = Configuration()
    is_tokenizer: bool = False


def is_litter(name: str) -> bool:
    """Hidden entries count as litter too, since Kubernetes volumes keep their copies in them."""
    return name.startswith(".") or name.lower() in _LITTER


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises an error where it has no permission.


def entries(folder: Path) -> list[Path]:
    """List a folder without its litter. What cannot be read is empty here, and reported by `skipped`."""
    try:
        return sorted(entry for entry in folder.iterdir() if not is_litter(entry.name))
    except OSError:
        return []


def top_entries(root: Path) -> list[Path]:
    return entries(root) if is_folder(root) else [root] * root.exists()


def _has_suffix(path: Path, *suffixes: str) -> bool:
    return path.name.lower().endswith(suffixes)


def is_tokenizer(path: Path) -> bool:
    return path.name.lower() == _TOKENIZER or _has_suffix(path, f".{_TOKENIZER}")


def is_pipeline(path: Path) -> bool:
    return _has_suffix(path, ".json", ".pbtxt") and not is_tokenizer(path)


def name_of(entry: Path) -> str:
    """Return the name that an entry of the models folder is served under."""
    if is_folder(entry):
        return entry.name
    suffix = next((suffix for suffix in _MODEL_SUFFIXES if _has_suffix(entry, suffix)), entry.suffix)
    return entry.name[: len(entry.name) - len(suffix)]


def _standard_files(folder: Path) -> Iterator[Path]:
    for entry in entries(folder):
        if entry.name.lower() in ("model.onnx", "pipeline.json"):
            yield from _model_at(entry)


def _model_at(path: Path) -> Iterator[Path]:
    """Yield a model's file. Triton allows a folder in its place, with the model and its weights inside."""
    yield from _standard_files(path) if is_folder(path) else [path] * os.path.lexists(path)


def _likely_files(folder: Path, name: str) -> list[Path]:
    """Return the file that a folder leaves no doubt about, or else all that could be meant."""
    files = [each for each in entries(folder) if _has_suffix(each, *_MODEL_SUFFIXES) and not is_folder(each)]
    files = [each for each in files if name_of(each).lower() in ("model", name.lower())] or files
    return [each for each in files if not (_has_suffix(each, ".ort") and each.with_suffix(".onnx") in files)]


def _versions(folder: Path, files_in: Callable[[Path], Iterator[Path] | list[Path]]) -> Claim:
    numbered = [(int(entry.name), entry) for entry in entries(folder) if VERSION.fullmatch(entry.name)]
    return [(version, file) for version, place in [(1, folder), *numbered] for file in files_in(place)]


def _named(folder: Path, *names: str) -> list[Path]:
    wanted = {name.lower() for name in names}
    return [entry for entry in entries(folder) if entry.name.lower() in wanted]


def _settings_files(entry: Path) -> list[Path]:
    beside = entry.with_name(name_of(entry) + SUFFIX) if entry.name else entry
    return [*_named(entry, IN_FOLDER, TRITON), *[beside] * os.path.isfile(beside)]  # noqa: PTH113


def _folder_configuration(entry: Path) -> Configuration:
    with suppress(ValueError):  # `_source` reports it.
        return read_configuration(_settings_files(entry), entry)
    return Configuration()


def _standard_claim(entry: Path) -> Claim:
    if not is_folder(entry):
        return [(1, entry)] if _has_suffix(entry, *_STANDARD_SUFFIXES) else []
    file = _folder_configuration(entry).settings.file
    return (_versions(entry, lambda at: _model_at(at / file)) if file else []) or _versions(entry, _standard_files)


def _ensemble_claim(entry: Path) -> Claim:
    """Claim an ensemble's versions, whose folders are empty."""
    if not _folder_configuration(entry).is_ensemble:
        return []
    versions = [int(each.name) for each in entries(entry) if VERSION.fullmatch(each.name)]
    return [(version, _named(entry, TRITON)[0]) for version in versions or [1]]


def _inferred_claim(entry: Path) -> Claim:
    if is_folder(entry):  # Hugging Face keeps a repository's exports in the folder "onnx".
        return _versions(entry, lambda at: _likely_files(at, entry.name) or _likely_files(at / "onnx", entry.name))
    return [(1, entry)] if _has_suffix(entry, ".ort") else []


def _claims_by_name(found: list[Path], claim_of: Callable[[Path], Claim]) -> dict[str, list[Claim]]:
    claims: dict[str, list[Claim]] = {}
    for entry in found:
        if claim := claim_of(entry):
            claims.setdefault(name_of(entry), []).append(claim)
    return claims


def _claims(found: list[Path]) -> dict[str, list[Claim]]:
    return _claims_by_name(found, _inferred_claim) | _claims_by_name(found, _standard_claim)


def _claims_with_ensembles(found: list[Path]) -> dict[str, list[Claim]]:
    claims = _claims(found)
    return _claims_by_name([entry for entry in found if name_of(entry) not in claims], _ensemble_claim) | claims


def _holds_pipeline(claims: list[Claim]) -> bool:
    return any(is_pipeline(file) for claim in claims for _, file in claim)


def _claims_for_one_name(root: Path, name: str) -> dict[str, list[Claim]]:
    """Give `name` to the one model under `root`. If that is a pipeline, the models beside it are served too."""
    own, found = _standard_claim(root), top_entries(root)
    standard = _claims_by_name(found, _standard_claim)
    if _holds_pipeline(standard.get(name, [])) and not _holds_pipeline([own]):
        chosen = standard[name]
    elif len(standard) > 1 and not own and (ensemble := _ensemble_claim(root / name)):
        chosen = [ensemble]
    elif own or standard:
        chosen = [own] if own else [claim for claims in standard.values() for claim in claims]
    else:
        inferred = _inferred_claim(root)
        chosen = [inferred] if inferred else [claim for claims in _claims(found).values() for claim in claims]
    if not _holds_pipeline(chosen):
        return {name: chosen} if chosen else {}
    taken = {path for claim in chosen for _, file in claim for path in (file, *file.parents)}
    if own and own not in chosen:  # The folder's own model, in any of its layouts, is called "model".
        taken |= {path for _, file in own for path in (file, *file.parents)}
    others = _claims_with_ensembles([entry for entry in found if entry not in taken])
    return others | ({"model": [own]} if own and own not in chosen else {}) | {name: chosen}


def _configuration_of(name: str, file: Path, base: Path, is_whole_folder: bool) -> tuple[Configuration, set[Path]]:
    """Return a model's configuration, and the files that it came from."""
    entry = base / file.relative_to(base).parts[0]
    in_base = is_whole_folder and not _named(entry, IN_FOLDER, TRITON)
    found = {
        *_settings_files(entry),
        *_settings_files(base / name),
        *(_named(base, IN_FOLDER, TRITON) if in_base else ()),
    }
    return read_configuration(found, base if in_base or not is_folder(entry) else entry), found


def _mismatch(configuration: Configuration, files: Mapping[int, Path]) -> str | None:
    """Return why a model's files are not those that its settings ask for, if they are not."""
    settings, first = configuration.settings, next(iter(files.values()))
    if settings.file and f"/{settings.file}/" not in f"{first.as_posix()}/":
        return f"its settings name the file {settings.file!r}, but its folder has only {first.name}"
    if configuration.is_ensemble and first.name.lower() != TRITON:
        return f"its {TRITON} defines an ensemble, but its folder also has {first.name}; remove one"
    if missing := sorted({*settings.served_versions([*files])} - {*files}):
        return f"the versions to serve include {missing}, but the model has only {sorted(files)}"
    return None


def _source(name: str, claims: list[Claim], base: Path, is_whole_folder: bool) -> Source:
    pairs = [pair for claim in claims for pair in claim]
    claimants, files = tuple(file for _, file in pairs), dict(pairs)
    if len(claims) > 1 or len(files) < len(pairs):
        listed = " and ".join(str(file.relative_to(base)) for file in claimants)
        return Source(
            {}, f"{listed} claim the same name or version; move one, or name a folder's model model.onnx", claimants
        )
    try:
        configuration, found = _configuration_of(name, claimants[0], base, is_whole_folder)
    except ValueError as error:
        return Source({}, str(error), (*claimants, *_settings_files(base / name)))
    problem = model_name_problem(name) or _mismatch(configuration, files)
    served = {} if problem else {each: files[each] for each in configuration.settings.served_versions([*files])}
    empty_folders = [file.parent / str(version) for version, file in pairs if file.name.lower() == TRITON]
    return Source(served, problem, (*claimants, *found, *empty_folders), configuration)


def _tokenizers(root: Path, only_name: str | None) -> dict[str, Source]:
    claims: dict[str, list[Path]] = {}
    for entry in top_entries(root):
        if is_folder(entry):
            named = [(entry.name, file) for file in _named(entry, _TOKENIZER)]
        elif entry.name.lower() == _TOKENIZER:
            named = [(only_name, entry)] if only_name else []
        else:
            named = [(entry.name[: -len(_TOKENIZER) - 1], entry)] * is_tokenizer(entry)
        for name, file in named:
            claims.setdefault(f"{name}.tokenizer", []).append(file)
    sources = {}
    for name, files in claims.items():
        twins = " and ".join(str(file.relative_to(root)) for file in files) + " claim the same name; move one"
        problem = twins if files[1:] else model_name_problem(name)
        sources[name] = Source({} if problem else {1: files[0]}, problem, tuple(files), is_tokenizer=True)
    return sources


def find_models(root: Path, only_name: str | None) -> dict[str, Source]:
    """Find the models under `root`, which is a folder or one file. `only_name` is the value of --model-name."""
    claims = _claims_with_ensembles(top_entries(root)) if only_name is None else _claims_for_one_name(root, only_name)
    base = root if is_folder(root) else root.parent
    models = {name: _source(name, claimed, base, name == only_name) for name, claimed in claims.items()}
    return _tokenizers(root, only_name) | models


def find_tables(root: Path, models: Mapping[str, Source]) -> dict[Path, str]:
    """Find the table files and shard indexes, each with its name. The weights beside a model are not tables."""
    claimants = (file for source in models.values() if not source.is_tokenizer for file in source.claimants)
    model_folders = {folder for file in claimants for folder in file.parents}
    tables = {}
    for entry in top_entries(root):
        if not is_folder(entry):
            files = [entry] if _has_suffix(entry, ".npy", ".safetensors", LABELS) else []
        else:
            inside = [] if entry in model_folders else entries(entry)
            files = [each for each in inside if _has_suffix(each, SHARD_INDEX)]
            files = files or [each for each in inside if _has_suffix(each, ".safetensors")]
        if len(files) == 1:
            tables[files[0]] = name_of(entry)
    return tables
