"""Finds and reads the files that configure a model. Where both give a setting, opserve.json wins over config.pbtxt."""

from collections.abc import Collection
from pathlib import Path

from opserve._models.configuration import Configuration
from opserve._models.settings import ModelSettings
from opserve._storage.formats.documents import D, validate
from opserve_client._wire.json_data import parse_object

IN_FOLDER = "opserve.json"
SUFFIX = ".opserve.json"
TRITON = "config.pbtxt"
_MAX_BYTES = 1 << 20


def read_settings(kind: type[D], file: Path) -> D:
    try:
        if not file.is_file() or file.stat().st_size > _MAX_BYTES:
            raise ValueError(f"it must be a file of at most {_MAX_BYTES} bytes")
        return validate(kind, parse_object(file.read_bytes()), "the file")
    except (OSError, ValueError) as error:
        raise ValueError(f"{file.name}: {error}") from None


def read_configuration(files: Collection[Path], folder: Path) -> Configuration:
    """Read a model's files. Raise a ValueError that names the file if one is wrong."""
    configuration = Configuration(folder=folder)
    own = sorted(file for file in files if file.name.lower() != TRITON)
    tritons = sorted(set(files) - set(own))
    for same_kind in (own, tritons):
        if len(same_kind) > 1:
            raise ValueError(f"{' and '.join(file.name for file in same_kind)} both hold its settings; keep one")
    if tritons:
        from opserve._repository.triton_config import read_triton_config  # Most servers start without protobuf.

        configuration = read_triton_config(tritons[0])
    if own:
        settings = read_settings(ModelSettings, own[0])
        given = {name: getattr(settings, name) for name in settings.model_fields_set}
        configuration = configuration._replace(settings=configuration.settings.model_copy(update=given))
    return configuration
