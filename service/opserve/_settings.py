"""What `opserve serve` was told."""

from dataclasses import dataclass, field
from pathlib import Path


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
    cluster: ClusterSettings | None = None
    is_shard: bool = False
