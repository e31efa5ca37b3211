"""A front's cached view of a table. It may be stale, so each message has the schema's digest for the shard to check."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve._runtime.link import Message
from opserve._storage.formats.table_schema import Schema
from opserve._storage.transaction import WriteIntent
from opserve._tables.cluster.parts import digest_of, part
from opserve._tables.cluster.shard import Shard


class ShardedTable:
    def __init__(self, name: str, schema: Schema, shards: Sequence[Shard]) -> None:
        self.name = name
        self.schema = schema
        self.shards = shards
        self._digest = digest_of(schema)
        self._versions = [0] * len(shards)

    @property
    def version(self) -> int:
        """Return the sum of the shards' versions, as this front last heard them."""
        return sum(self._versions)

    def note_version(self, shard: Shard, version: int) -> None:
        self._versions[shard.number] = max(self._versions[shard.number], version)

    def message(
        self, verb: str, arguments: Mapping[str, Any], write: WriteIntent | None = None, purpose: str = "write"
    ) -> Message:
        return part(self.name, self._digest, verb, arguments, write, purpose)
