"""What a model's owner may set, in `NAME.opserve.json` or `NAME/opserve.json`."""

from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from opserve._storage.formats.documents import Document
from opserve_kernels._api import show

_A_MINUTE_MS = 60_000
_A_DAY_SECONDS = 86_400


def within_folder(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    if not path.parts or path.is_absolute() or ".." in path.parts or "\0" in name:
        raise ValueError(f"must name a file within the model's folder, not {show(name)}")
    return str(path)


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _is_version(value: Any) -> bool:
    return type(value) in (int, str) and str(value).isdecimal() and len(str(value)) < 19 and int(value) > 0


FileName = Annotated[str, AfterValidator(within_folder)]


class ModelSettings(Document):
    file: FileName | None = None
    versions: list[int] | int | None = None  # A number means so many of the latest.
    max_batch_size: int = Field(default=1, ge=0, le=1 << 31)  # Triton writes 0 for a model without batches.
    max_delay_ms: float = Field(default=0, ge=0, le=_A_MINUTE_MS)
    pad: dict[str, Any] = Field(default_factory=dict)
    trim: list[str] | None = None
    threads: int | None = Field(default=None, ge=1)
    max_concurrency: int | None = Field(default=None, ge=1, le=1024)
    labels: dict[str, FileName] = Field(default_factory=dict)
    max_seconds: float = Field(default=60, gt=0, le=_A_DAY_SECONDS)
    custom_op_libraries: list[FileName] = Field(default_factory=list)

    _numbers = field_validator(
        "max_batch_size", "max_delay_ms", "threads", "max_concurrency", "max_seconds", mode="before"
    )(_not_a_boolean)

    @field_validator("versions", mode="before")
    @classmethod
    def _read_versions(cls, given: Any) -> list[int] | int | None:
        if isinstance(given, dict) and list(given) == ["latest"] and _is_version(given["latest"]):
            return int(given["latest"])
        if isinstance(given, list) and given and all(map(_is_version, given)):
            return [int(each) for each in given]
        if given in (None, "all"):
            return None
        raise ValueError(f'must be a list of versions, or {{"latest": N}}, not {show(given)}')

    @property
    def merges(self) -> bool:
        return self.max_batch_size > 1

    def served_versions(self, found: list[int]) -> list[int]:
        if isinstance(self.versions, int):
            return sorted(found)[-self.versions :]
        return found if self.versions is None else self.versions
