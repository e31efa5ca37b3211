"""The files of a model to import, in a local folder or on the Hugging Face Hub."""

import json
import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from opserve._repository.skipped import pointer_hint
from opserve_client._wire.json_data import parse_object

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(r"\Ahttps?://(huggingface\.co|hf\.co)/")
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")


class CannotImportError(Exception):
    """The import stops, and the message says what would let it go on."""


class Module(NamedTuple):
    """An entry of sentence-transformers' modules.json. `kind` is its whole type, unless that is the library's own."""

    kind: str
    folder: str

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.folder, name))


class Source(NamedTuple):
    label: str
    names: Collection[str]  # These are the paths of its files, with forward slashes.
    fetch: Callable[[str], Path]

    def file(self, name: str) -> Path:
        if name not in self.names:
            raise CannotImportError(f"{self.label} has no {name}")
        path = self.fetch(name)
        hint = pointer_hint(path)
        if hint:
            raise CannotImportError(f"{name}: {hint}")
        return path

    def json(self, name: str) -> dict[str, Any]:
        """Return a file's object, which is empty if there is no such file."""
        try:
            return parse_object(self.file(name).read_bytes()) if name in self.names else {}
        except ValueError as error:
            raise CannotImportError(f"{name}: {error}") from None

    def modules(self) -> list[Module]:
        if "modules.json" not in self.names:
            return []
        try:
            entries = json.loads(self.file("modules.json").read_bytes())
        except ValueError as error:
            raise CannotImportError(f"modules.json is not valid JSON: {error}") from None
        modules = []
        for entry in entries:
            is_built_in = entry["type"].startswith("sentence_transformers.")
            kind = entry["type"].rpartition(".")[2] if is_built_in else entry["type"]
            modules.append(Module(kind, entry.get("path", "")))
        return modules

    @property
    def onnx_names(self) -> list[str]:
        return sorted(name for name in self.names if name.lower().endswith(".onnx"))

    def onnx_name(self, chosen: str | None) -> str:
        found = self.onnx_names
        if not found:
            raise CannotImportError(f"{self.label} has no ONNX file")
        usual = [name for name in _USUAL_FILES if name in found]
        likely = [chosen] if chosen else (usual[:1] or found)
        if len(likely) > 1 or likely[0] not in found:
            raise CannotImportError(f"choose one of {', '.join(found)} with --file")
        return likely[0]


def _on_the_hub(repository: str) -> Source:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    def call_hub(request: Callable[[], Any]) -> Any:
        try:
            return request()
        except Exception as error:  # The Hub's client lets its HTTP library's errors through.
            raise CannotImportError(f"{repository} is no folder, and the Hub did not give it: {error}") from None

    info = call_hub(partial(hub.model_info, repository))

    def download(name: str) -> Path:
        # Every file comes from one commit, even if the repository changes meanwhile.
        return Path(call_hub(partial(hub.hf_hub_download, repository, name, revision=info.sha)))

    return Source(repository, [each.rfilename for each in info.siblings], download)


def find_source(given: str) -> Source:
    folder = Path(given).expanduser()
    if folder.is_dir():
        files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        names = [file.as_posix() for file in files if not any(part.startswith(".") for part in file.parts)]
        return Source(given, names, folder.joinpath)
    if folder.exists():
        raise CannotImportError(f"{given} is a file; give its folder, and name the file with --file")
    repository = _HUB_PAGE.sub("", given).rstrip("/")
    # A mistyped path within a folder that exists must not be sent anywhere.
    if not _HUB_ID.fullmatch(repository) or (repository == given and Path(folder.parts[0]).is_dir()):
        raise CannotImportError(f"there is no folder {given}")
    return _on_the_hub(repository)
