"""What `opserve serve` was told."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    backend: str
    threads: int
    models: Path | None
    model_name: str | None
    data: Path | None
    max_request_bytes: int
    max_memory_bytes: int
    no_auth: bool
