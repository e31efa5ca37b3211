"""Decides which files in the models folder are which model or table.

Each entry of the folder claims its own name with the first of these that it has. If entries share a name, the best
rank wins, and a tie is reported as a conflict:

1. A standard file: NAME.onnx, NAME.pipeline.json, or in a folder the `file` of its settings, or else model.onnx or
   pipeline.json.
2. Another model file: NAME.ort, or a folder's only model file, or the one there that is called `model` or NAME.
3. A config.pbtxt that defines an ensemble.
4. A model.py. It also fills a numbered folder that has none of the files above.

A folder's files lie directly in it, as version 1, or in numbered folders. With --model-name, the models folder itself
and all its entries compete for that one name; see `_choose_lone_model`.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from opserve._models.configuration import Configuration
from opserve._models.prompts import Prompts
from opserve._repository.settings_files import IN_FOLDER, SUFFIX, TRITON, read_configuration, read_settings
from opserve._runtime.names import model_name_problem

VERSION = re.compile("[1-9][0-9]{0,17}")
SHARD_INDEX = ".safetensors.index.json"
LABELS = ".labels.txt"
_PYTHON = "model.py"
_TOKENIZER = "tokenizer.json"
_STANDARD_SUFFIXES = (".onnx", ".pipeline.json")
_MODEL_SUFFIXES = (*_STANDARD_SUFFIXES, ".ort")
_IGNORED = ("lost+found", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information")


class Source(NamedTuple):
    """A model's files by version, and why it cannot be served if it cannot."""

    files: dict[int, Path]
    problem: str | None = None
    claimants: tuple[Path, ...] = ()  # Every path that belongs to the name, whether it is served or not.
    configuration: Configuration = Configuration()
    is_tokenizer: bool = False


class _Rank(IntEnum):
    STANDARD = 1
    OTHER = 2
    ENSEMBLE = 3
    PYTHON = 4


class _Claim(NamedTuple):
    """The files that one entry offers for its name, each with its version."""

    rank: _Rank
    files: list[tuple[int, Path]]

    @property
    def is_pipeline(self) -> bool:
        return any(is_pipeline(file) for _, file in self.files)


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises an error where it has no permission.


def entries(folder: Path) -> list[Path]:
    """List a folder without system files and hidden entries, in which Kubernetes volumes keep their copies.

    A folder that cannot be read counts as empty here, and `skipped` reports it.
    """
    try:
        listed = sorted(folder.iterdir())
    except OSError:
        return []
    return [entry for entry in listed if not entry.name.startswith(".") and entry.name.lower() not in _IGNORED]


def top_entries(root: Path) -> list[Path]:
    if is_folder(root):
        return entries(root)
    return [root] if root.exists() else []


def _has_suffix(path: Path, *suffixes: str) -> bool:
    return path.name.lower().endswith(suffixes)


def is_tokenizer(path: Path) -> bool:
    return path.name.lower() == _TOKENIZER or _has_suffix(path, f".{_TOKENIZER}")


def is_python(path: Path) -> bool:
    return path.name == _PYTHON


def is_pipeline(path: Path) -> bool:
    return _has_suffix(path, ".json", ".pbtxt") and not is_tokenizer(path)


def name_of(entry: Path) -> str:
    """Return the name that an entry of the models folder is served under."""
    if is_folder(entry):
        return entry.name
    suffix = next((suffix for suffix in _MODEL_SUFFIXES if _has_suffix(entry, suffix)), entry.suffix)
    return entry.name[: len(entry.name) - len(suffix)]


def _named(folder: Path, *lowercase_names: str) -> list[Path]:
    return [entry for entry in entries(folder) if entry.name.lower() in lowercase_names]


def _settings_files(entry: Path) -> list[Path]:
    files = _named(entry, IN_FOLDER, TRITON)
    beside = entry.with_name(name_of(entry) + SUFFIX) if entry.name else entry
    if os.path.isfile(beside):  # noqa: PTH113
        files.append(beside)
    return files


def _model_at(path: Path) -> list[Path]:
    """Return a model's file, if it exists. Triton allows a folder in its place, with the model and its weights."""
    if is_folder(path):
        return _standard_files(path)
    return [path] if os.path.lexists(path) else []


def _standard_files(folder: Path) -> list[Path]:
    return [file for entry in _named(folder, "model.onnx", "pipeline.json") for file in _model_at(entry)]


def _other_files(folder: Path, name: str) -> list[Path]:
    """Return the files that could be a folder's model. An .onnx file wins over its own .ort."""
    for place in (folder, folder / "onnx"):  # Hugging Face keeps a repository's exports in the folder "onnx".
        files = [each for each in entries(place) if _has_suffix(each, *_MODEL_SUFFIXES) and not is_folder(each)]
        files = [each for each in files if name_of(each).lower() in ("model", name.lower())] or files
        if files:
            return [each for each in files if not (_has_suffix(each, ".ort") and each.with_suffix(".onnx") in files)]
    return []


def _claim(entry: Path) -> _Claim | None:
    """Return the best claim that an entry has, by the ranks in this module's docstring."""
    if not is_folder(entry):
        if _has_suffix(entry, *_STANDARD_SUFFIXES):
            return _Claim(_Rank.STANDARD, [(1, entry)])
        return _Claim(_Rank.OTHER, [(1, entry)]) if _has_suffix(entry, ".ort") else None
    try:
        configuration = read_configuration(_settings_files(entry), entry)
    except ValueError:  # `_source` reports it.
        configuration = Configuration()
    chosen_file = configuration.settings.file
    searches: list[tuple[_Rank, Callable[[Path], list[Path]]]] = [
        (_Rank.STANDARD, lambda place: _model_at(place / chosen_file) if chosen_file else []),
        (_Rank.STANDARD, _standard_files),
        (_Rank.OTHER, lambda place: _other_files(place, entry.name)),
    ]
    numbered = [(int(each.name), each) for each in entries(entry) if VERSION.fullmatch(each.name)]
    scripts = [(version, place / _PYTHON) for version, place in numbered if os.path.lexists(place / _PYTHON)]
    for rank, search in searches:
        files = [(version, file) for version, place in [(1, entry), *numbered] for file in search(place)]
        if files:
            return _Claim(rank, files + [(version, file) for version, file in scripts if version not in dict(files)])
    if configuration.is_ensemble:  # Its version folders are empty, and may be missing.
        versions = [version for version, _ in numbered] or [1]
        return _Claim(_Rank.ENSEMBLE, [(version, _named(entry, TRITON)[0]) for version in versions])
    if os.path.lexists(entry / _PYTHON):
        scripts.append((1, entry / _PYTHON))
    return _Claim(_Rank.PYTHON, scripts) if scripts else None


def _best(claims: list[_Claim]) -> list[_Claim]:
    best_rank = min((claim.rank for claim in claims), default=None)
    return [claim for claim in claims if claim.rank == best_rank]


def _winners(found: Iterable[Path]) -> dict[str, list[_Claim]]:
    """Return the best claims to each name. More than one is a conflict."""
    claims: dict[str, list[_Claim]] = {}
    for entry in found:
        claim = _claim(entry)
        if claim:
            claims.setdefault(name_of(entry), []).append(claim)
    return {name: _best(rivals) for name, rivals in claims.items()}


def _choose_lone_model(name: str, own: _Claim | None, by_name: Mapping[str, list[_Claim]]) -> list[_Claim]:
    """Choose the model for --model-name among the entries' claims, and the models folder's `own`.

    The best rank wins, and the folder itself wins a tie. A pipeline of that name goes before any model, since it is
    there to call them. An ensemble of that name goes only before several models.
    """
    namesakes = by_name.get(name, [])
    claims = [claim for each in by_name.values() for claim in each]
    best = _best([claim for claim in (own, *claims) if claim and claim.rank != _Rank.ENSEMBLE])
    if own and own in best:
        best = [own]
        if own.is_pipeline:
            return best
    for claim in namesakes:
        if (claim.rank == _Rank.STANDARD and claim.is_pipeline) or (claim.rank == _Rank.ENSEMBLE and len(best) > 1):
            return namesakes
    return best


def _winners_with_given_name(root: Path, name: str) -> dict[str, list[_Claim]]:
    """Give `name` to the one model under `root`. If that is a pipeline, the models beside it are served too."""
    own = _claim(root)
    chosen = _choose_lone_model(name, own, _winners(top_entries(root)))
    winners = {name: chosen} if chosen else {}
    if not any(claim.is_pipeline for claim in chosen):
        return winners
    files = [file for claim in chosen for _, file in claim.files]
    if own and own.rank == _Rank.STANDARD and own not in chosen:  # The pipeline can call this one as "model".
        winners = {"model": [own]} | winners
        files += [file for _, file in own.files]
    taken = {path for file in files for path in (file, *file.parents)}
    return _winners(entry for entry in top_entries(root) if entry not in taken) | winners


def _configuration_of(name: str, file: Path, base: Path, is_whole_folder: bool) -> tuple[Configuration, set[Path]]:
    """Return a model's configuration, and the files that it came from."""
    entry = base / file.relative_to(base).parts[0]
    found = {*_settings_files(entry), *_settings_files(base / name)}
    in_base = is_whole_folder and not _named(entry, IN_FOLDER, TRITON)
    if in_base:
        found.update(_named(base, IN_FOLDER, TRITON))
    folder = base if in_base or not is_folder(entry) else entry
    return read_configuration(found, folder), found


def _mismatch(configuration: Configuration, files: Mapping[int, Path]) -> str | None:
    """Return why a model's files are not those that its settings ask for, if they are not."""
    settings = configuration.settings
    first = next(iter(files.values()))
    if settings.file and f"/{settings.file}/" not in f"{first.as_posix()}/":
        return f"its settings name the file {settings.file!r}, but its folder has only {first.name}"
    if configuration.is_ensemble and first.name.lower() != TRITON:
        return f"its {TRITON} defines an ensemble, but its folder also has {first.name}; remove one"
    missing = sorted(set(settings.served_versions(list(files))) - set(files))
    if missing:
        return f"the versions to serve include {missing}, but the model has only {sorted(files)}"
    return None


def _source(name: str, claims: list[_Claim], base: Path, is_whole_folder: bool) -> Source:
    pairs = [pair for claim in claims for pair in claim.files]
    claimants = tuple(file for _, file in pairs)
    files = dict(pairs)
    if len(claims) > 1 or len(files) < len(pairs):
        listed = " and ".join(str(file.relative_to(base)) for file in claimants)
        conflict = f"{listed} claim the same name or version; move one, or name a folder's model model.onnx"
        return Source({}, conflict, claimants)
    try:
        configuration, found = _configuration_of(name, claimants[0], base, is_whole_folder)
    except ValueError as error:
        return Source({}, str(error), (*claimants, *_settings_files(base / name)))
    problem = model_name_problem(name) or _mismatch(configuration, files)
    versions = [] if problem else configuration.settings.served_versions(list(files))
    served = {version: files[version] for version in versions}
    empty_folders = [file.parent / str(version) for version, file in pairs if file.name.lower() == TRITON]
    return Source(served, problem, (*claimants, *found, *empty_folders), configuration)


def _tokenizer_source(root: Path, name: str, files: list[Path]) -> Source:
    problem = model_name_problem(name)
    if len(files) > 1:
        problem = " and ".join(str(file.relative_to(root)) for file in files) + " claim the same name; move one"
    settings_files = [file for file in [root / f"{name}{SUFFIX}"] if os.path.lexists(file)]
    configuration = Configuration()
    for file in settings_files:
        try:
            configuration = Configuration(prompts=read_settings(Prompts, file))
        except ValueError as error:
            problem = str(error)
    return Source({} if problem else {1: files[0]}, problem, (*files, *settings_files), configuration, True)


def _tokenizers(root: Path, only_name: str | None) -> dict[str, Source]:
    claims: dict[str, list[Path]] = {}
    for entry in top_entries(root):
        if is_folder(entry):
            for file in _named(entry, _TOKENIZER):
                claims.setdefault(f"{entry.name}.tokenizer", []).append(file)
        elif _has_suffix(entry, f".{_TOKENIZER}"):
            name = entry.name[: -len(_TOKENIZER) - 1]
            claims.setdefault(f"{name}.tokenizer", []).append(entry)
        elif is_tokenizer(entry) and only_name:
            claims.setdefault(f"{only_name}.tokenizer", []).append(entry)
    return {name: _tokenizer_source(root, name, files) for name, files in claims.items()}


def find_models(root: Path, only_name: str | None) -> dict[str, Source]:
    """Find the models under `root`, which is a folder or one file. `only_name` is the value of --model-name."""
    winners = _winners(top_entries(root)) if only_name is None else _winners_with_given_name(root, only_name)
    base = root if is_folder(root) else root.parent
    models = {name: _source(name, claims, base, name == only_name) for name, claims in winners.items()}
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
