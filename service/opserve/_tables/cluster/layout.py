"""The folder of a cluster: cluster.json, which says how keys are spread, and a data folder for each shard."""

import json
import secrets
from pathlib import Path

from opserve._runtime.errors import StartupError
from opserve._runtime.settings import ClusterSettings
from opserve._storage.disk.layout import FORMAT, damaged, replace_durably
from opserve._storage.disk.snapshots import sync_folder
from opserve._tables.cluster.hashing import HASH

_FORMAT_VERSION = 1
_RECORD = "cluster.json"
RESHARDING = (
    "To change the number, save each table with `opserve get --table`, start a cluster with another --cluster-name on"
    " an empty --shard-data, and load them with `opserve put --table`"
)


def shard_folder(settings: ClusterSettings, number: int) -> Path:
    return settings.data / f"shard-{number}"


def lay_out(settings: ClusterSettings) -> None:
    """Set up a new cluster's folder. cluster.json is written last, so an interrupted start is simply repeated."""
    root = settings.data
    if (root / _RECORD).exists():
        return
    if (root / FORMAT).exists():
        raise StartupError(f"{root} is one server's --data. Move its tables with `opserve get` and `opserve put`")
    if any(root.glob("shard-*/*")):
        raise damaged(root / _RECORD, "there are shards, but nothing says how the keys are spread over them")
    for number in range(settings.shards):
        shard_folder(settings, number).mkdir(parents=True, exist_ok=True)
    record = {"format": _FORMAT_VERSION, "shards": settings.shards, "hash": HASH, "id": secrets.token_hex(16)}
    replace_durably(root / _RECORD, json.dumps(record) + "\n")
    sync_folder(root.parent)


def check_layout(settings: ClusterSettings, number: int) -> str:
    """Return the folder's id. A shard must never start empty because its node sees another folder, or none."""
    path = settings.data / _RECORD
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > _FORMAT_VERSION or record["hash"] != HASH:
            raise StartupError(f"{path} is of a later format than this release reads; upgrade opserve")
        if record["shards"] != settings.shards:
            raise StartupError(f"{settings.data} has {record['shards']} shards, not {settings.shards}. {RESHARDING}")
        if not shard_folder(settings, number).is_dir():
            raise damaged(shard_folder(settings, number), "it is not a folder")
        return str(record["id"])
    except FileNotFoundError:
        raise StartupError(f"this node has no {path}; every node must reach the same --shard-data") from None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise damaged(path, error) from None
