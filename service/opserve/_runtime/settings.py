"""What `opserve serve` or `create_app` was told."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ClusterSettings:
    ray_address: str
    name: str
    shards: int
    data: Path
    memory_bytes: int  # This and the threads are those of each shard.
    threads: int


@dataclass(frozen=True)
class Settings:
    host: str
    port: int
    grpc_port: int | None
    backend: str
    threads: int
    models: Path | None
    model_name: str | None
    strict_readiness: bool
    poll_seconds: float
    data: Path | None
    max_request_bytes: int
    max_memory_bytes: int
    max_device_bytes: int | None
    max_connections: int
    max_queued: int
    stall_seconds: float
    drain_seconds: float
    api_key: str | None = field(repr=False)
    read_key: str | None = field(repr=False)
    no_auth: bool
    ssl_certfile: Path | None
    ssl_keyfile: Path | None
    log_format: str
    access_log: bool | None
    keep_alive_seconds: int = 75
    cors_origin: tuple[str, ...] = ()
    root_path: str = ""
    workers: int = 1
    allow_code: bool = False
    ops: tuple[str, ...] = ()
    cluster: ClusterSettings | None = None
    # The rest are no flags.
    is_shard: bool = False
    ephemeral: bool = True  # Without a data folder, writes are then kept in memory. Otherwise they are refused.
    authorize: Callable[[Any], Any] | None = None

    @property
    def checks_callers(self) -> bool:
        return bool(self.api_key or self.read_key or self.authorize)
