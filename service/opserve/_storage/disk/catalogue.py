"""The SQLite file: which snapshot each tensor or table has, the rows written since, and the idempotency records."""

import json
import sqlite3
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from opserve._storage.disk.changes import LogPart, RowsChange
from opserve._storage.disk.snapshots import Snapshot, StoredSpec, TableLayout
from opserve._storage.formats.table_schema import ColumnType, Definition, definition_document, definition_in
from opserve_client._wire.tensors import Buffer
from opserve_kernels._api import DATATYPES, NAMES, TensorSpec

_SCHEMA = """
PRAGMA page_size = 4096;
PRAGMA auto_vacuum = INCREMENTAL;
BEGIN;
CREATE TABLE tensors (
    name TEXT PRIMARY KEY, datatype TEXT, shape TEXT, version INTEGER,
    snapshot TEXT, snapshot_version INTEGER, snapshot_checksum INTEGER
);
CREATE TABLE updates (
    name TEXT, version INTEGER, part INTEGER, parts INTEGER, width INTEGER, checksum INTEGER, rows BLOB, contents BLOB,
    PRIMARY KEY (name, version, part)
);
CREATE TABLE receipts (key TEXT PRIMARY KEY, fingerprint BLOB, reply BLOB, expires REAL);
CREATE INDEX receipts_by_age ON receipts (expires);
CREATE TABLE deleted (highest_version INTEGER);
INSERT INTO deleted VALUES (0);
COMMIT;
"""
# With exclusive locking, a WAL needs no shared memory, which a network file system would not have.
_SETTINGS = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_size_limit = 2621440;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;
PRAGMA temp_store = MEMORY;
"""
_TABLE = "TABLE"  # An entry with this datatype has the table's layout in place of a shape.
_WAL_BYTES = 1 << 21
_PRUNED_BYTES = 1 << 23  # Each batch holds writers up, so they are small.
_PRUNED_ROWS = 2000
_FREED_PAGES = 512


class IdempotencyRecord(NamedTuple):
    """A key, a digest of its request, the reply, and when that expires in seconds since 1970."""

    key: str
    fingerprint: bytes
    reply: bytes
    expires: float


class Entry(NamedTuple):
    name: str
    spec: StoredSpec
    version: int
    snapshot: str
    snapshot_version: int
    snapshot_checksum: int


def _checksum(version: int, part: int, parts: int, width: int, rows: Buffer, contents: Buffer) -> int:
    return zlib.crc32(contents, zlib.crc32(rows, zlib.crc32(struct.pack("<4q", version, part, parts, width))))


def _update(name: str, numbers: tuple[int, int, int, int], rows: Buffer, contents: Buffer) -> tuple[Any, ...]:
    return name, *numbers, _checksum(*numbers, rows, contents), rows, contents


def _spec_as_text(spec: StoredSpec) -> tuple[str, str]:
    if isinstance(spec, TensorSpec):
        return NAMES[spec.dtype], json.dumps(spec.shape)
    sizes = {"rows": spec.rows, "text_bytes": spec.text_bytes}
    return _TABLE, json.dumps(definition_document(spec.definition) | sizes)


def _spec_from_text(datatype: str, text: str) -> StoredSpec:
    if datatype != _TABLE:
        return TensorSpec(DATATYPES[datatype], tuple(json.loads(text)))
    document = json.loads(text)
    if isinstance(document, dict):
        return TableLayout(definition_in(document), document["rows"], document["text_bytes"])
    # Format 3 lists each column's name, datatype and whole shape.
    schema = {name: ColumnType(each, tuple(shape[1:])) for name, each, shape in document}
    _, _, (rows,) = document[0]
    return TableLayout(Definition(schema), rows, {})


def create(path: Path) -> None:
    database = sqlite3.connect(path, isolation_level=None)
    try:
        database.executescript(_SCHEMA)
    finally:
        database.close()


class Catalogue:
    def __init__(self, path: Path) -> None:
        uri = f"{path.absolute().as_uri()}?mode=rw"
        self._db = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        self._db.executescript(_SETTINGS)
        verdict = self._db.execute("PRAGMA integrity_check(1)").fetchone()[0]
        if verdict != "ok":
            raise sqlite3.DatabaseError(verdict)

    def close(self) -> None:
        self._db.close()

    def use_wal(self) -> None:
        """Switch to a write-ahead log, with which a commit takes one `fsync`. Format 1 had a rollback journal."""
        mode = self._db.execute("PRAGMA journal_mode = WAL").fetchall()[0][0]
        if mode != "wal":
            raise sqlite3.DatabaseError(f"SQLite cannot use a write-ahead log here, and stays with {mode}")
        [(page_bytes,)] = self._db.execute("PRAGMA page_size")
        self._db.execute(f"PRAGMA wal_autocheckpoint = {_WAL_BYTES // page_bytes}")

    def reuse_wal(self) -> None:
        """Move the write-ahead log into the database, so that the next commits need no new space for it."""
        self._db.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def _insert(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Insert rows by one statement. `executemany` would give up the GIL, and wait for it again, for each."""
        if rows:
            row_marks = ",".join("?" * len(rows[0]))
            marks = ",".join([f"({row_marks})"] * len(rows))
            self._db.execute(f"{statement} VALUES {marks}", [value for row in rows for value in row])

    @contextmanager
    def transaction(self, records: Sequence[IdempotencyRecord] = ()) -> Iterator[None]:
        """Make some writes and their idempotency records reach the disk together."""
        self._db.execute("BEGIN IMMEDIATE")
        try:
            yield
            self._insert("INSERT OR REPLACE INTO receipts", records)
            self._db.execute("COMMIT")
        finally:
            self._db.rollback()

    def entries(self, name: str | None = None) -> list[Entry]:
        if name:
            found = self._db.execute("SELECT * FROM tensors WHERE name = ?", (name,))
        else:
            found = self._db.execute("SELECT * FROM tensors")
        return [Entry(name, _spec_from_text(datatype, shape), *rest) for name, datatype, shape, *rest in found]

    def version_floor(self) -> int:
        return int(self._db.execute("SELECT highest_version FROM deleted").fetchall()[0][0])

    def find_record(self, key: str) -> IdempotencyRecord | None:
        found = self._db.execute("SELECT * FROM receipts WHERE key = ? AND expires >= ?", (key, time.time())).fetchall()
        return IdempotencyRecord(*found[0]) if found else None

    def keys(self) -> Iterator[str]:
        return (key for (key,) in self._db.execute("SELECT key FROM receipts WHERE expires >= ?", (time.time(),)))

    def set_snapshot(self, name: str, version: int, snapshot: Snapshot, snapshot_version: int) -> None:
        datatype, shape = _spec_as_text(snapshot.spec)
        self._db.execute(
            "INSERT OR REPLACE INTO tensors VALUES (?, ?, ?, ?, ?, ?, ?)",
            (name, datatype, shape, version, snapshot.file, snapshot_version, snapshot.checksum),
        )

    def remove(self, name: str, version: int) -> None:
        self._db.execute("DELETE FROM tensors WHERE name = ?", (name,))
        self._db.execute("UPDATE deleted SET highest_version = max(highest_version, ?)", (version,))

    def log_rows(self, change: RowsChange) -> None:
        """Log the combined result of some writes under the last one's version. The earlier ones are logged as empty."""
        name, version, writes, rows, _ = change
        slices = rows.slices()
        pending = [_update(name, (each, 0, 1, 0), b"", b"") for each in range(version - writes + 1, version)]
        for part, some in enumerate(slices):
            width, *blobs = rows.part(some)
            self._insert("INSERT INTO updates", [*pending, _update(name, (version, part, len(slices), width), *blobs)])
            pending = []
        self._db.execute("UPDATE tensors SET version = ? WHERE name = ?", (version, name))

    def logged_parts(self, entry: Entry) -> Iterator[LogPart]:
        """Yield the updates since the snapshot. Raise ValueError if any is bad or absent."""
        expected = entry.snapshot_version + 1, 0
        query = "SELECT * FROM updates WHERE name = ? AND version > ? ORDER BY version, part"
        updates = self._db.execute(query, (entry.name, entry.snapshot_version))
        for _, version, part, parts, width, checksum, rows, contents in updates:
            if (version, part) != expected or checksum != _checksum(version, part, parts, width, rows, contents):
                break
            expected = (version, part + 1) if part + 1 < parts else (version + 1, 0)
            yield LogPart(width, rows, contents)
        else:
            if expected == (entry.version + 1, 0):
                return
        raise ValueError(f"version {expected[0]} of {entry.name!r} is missing from the log, or has a wrong checksum")

    def logged_names(self) -> list[str]:
        return [name for (name,) in self._db.execute("SELECT DISTINCT name FROM updates")]

    def prune_updates(self, name: str) -> bool:
        """Remove a batch of the name's updates that are outdated, and return whether there were any."""
        entries = self.entries(name)
        outdated = entries[0].snapshot_version if entries else 2**63 - 1  # All updates of a deleted name are outdated.
        query = "SELECT rowid, length(rows) + length(contents) FROM updates WHERE name = ? AND version <= ? LIMIT ?"
        batch = []
        nbytes = 0
        for rowid, size in self._db.execute(query, (name, outdated, _PRUNED_ROWS)).fetchall():
            if nbytes < _PRUNED_BYTES:
                batch.append((rowid,))
                nbytes += size
        self._db.executemany("DELETE FROM updates WHERE rowid = ?", batch)
        return bool(batch)

    def prune_records(self) -> bool:
        query = "DELETE FROM receipts WHERE rowid IN (SELECT rowid FROM receipts WHERE expires < ? LIMIT ?)"
        return self._db.execute(query, (time.time(), _PRUNED_ROWS)).rowcount == _PRUNED_ROWS

    def shrink(self) -> bool:
        """Give a batch of free pages back to the file system, unless they are few enough to keep for reuse."""
        if self._db.execute("PRAGMA freelist_count").fetchall()[0][0] < _FREED_PAGES:
            return False
        self._db.executescript(f"PRAGMA incremental_vacuum({_FREED_PAGES})")
        return True
