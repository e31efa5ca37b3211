"""Finds and reads the files that hold a model's settings."""

from collections.abc import Iterable
from pathlib import Path

from opserve._formats.documents import validate
from opserve._models.settings import ModelSettings
from opserve_client._wire.json_data import parse_object

IN_FOLDER, SUFFIX = "opserve.json", ".opserve.json"
_MAX_BYTES = 1 << 20


def named(folder: Path, names: Iterable[str]) -> list[Path]:
    """Return the files in a folder that have one of these names, in any letter case."""
    wanted = {name.lower() for name in names}
    try:
        return sorted(entry for entry in folder.iterdir() if entry.name.lower() in wanted)
    except OSError:
        return []


def read_settings(files: list[Path]) -> ModelSettings:
    """Read the one file among these, if there is one. Raise a ValueError that names the file if it is wrong."""
    if len(files) > 1:
        raise ValueError(f"{' and '.join(file.name for file in files)} both hold its settings; keep one")
    for file in files:
        try:
            if not file.is_file() or file.stat().st_size > _MAX_BYTES:
                raise ValueError(f"it must be a file of at most {_MAX_BYTES} bytes")
            return validate(ModelSettings, parse_object(file.read_bytes()), "the file")
        except (OSError, ValueError) as error:
            raise ValueError(f"{file.name}: {error}") from None
    return ModelSettings()
