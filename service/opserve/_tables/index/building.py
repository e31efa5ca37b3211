"""Builds an index, loads one, or adds newer rows to one. Each works in short steps, while reads and writes go on."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from opserve._runtime.budget import Budget, Lease
from opserve._storage.formats.table_schema import IndexSettings
from opserve._storage.tables.row_labels import GONE, RowLabels
from opserve._storage.tables.table import Table
from opserve._tables.index import files
from opserve._tables.index.tuning import SAMPLED_ROWS, Tuner, Tuning
from opserve._tables.index.vector_index import VectorIndex, as_indexed, index_class
from opserve_kernels._api import FP32, INT64, UINT64, Array

T = TypeVar("T")
_PIECE_VALUES = 1 << 22
_PIECES_PER_ROUND = 8  # Catching up publishes its progress after so many pieces.
_COPIES = 3  # A vector is held as it was read, as FP32, and as the index prepares it.
_BYTES_PER_LABEL = 64  # Building and loading hold labels, fingerprints and their orders.


@dataclass(frozen=True)
class BuiltIndex:
    """An index that searches may use. Rows whose labels are `label_count` or more are newer than it."""

    index: VectorIndex
    labels: RowLabels
    label_count: int
    left_out: Array  # The index cannot take the rows with these labels, so they are scanned as the newer ones are.
    tuning: Tuning


class Runner(Protocol):
    def locked(self, work: Callable[[], T]) -> Awaitable[T]:
        """Run short work while no write is under way."""

    def in_background(self, work: Callable[[], T]) -> Awaitable[T]:
        """Run long work, which gives way to requests."""


class Builder:
    def __init__(self, table: Table, column: str, settings: IndexSettings, budget: Budget, runner: Runner) -> None:
        self._table = table
        self._column = table.columns[column]
        self._settings = settings
        self._budget = budget
        self._runner = runner
        self._piece_rows = max(_PIECE_VALUES // self._column.type.width, 1)

    def _lease(self, nbytes: int, vector_count: int) -> Lease:
        """Count the memory of the work. An index is not worth cutting a download off for."""
        lease = Lease(self._budget)
        nbytes += _COPIES * FP32.itemsize * self._column.type.width * vector_count
        if not lease.try_resize(nbytes):
            raise self._budget.refusal("building the index", nbytes, self._budget.limit - self._budget.used_bytes)
        return lease

    async def _new_index(self, rows: int) -> VectorIndex:
        return await self._runner.in_background(
            lambda: index_class()(self._settings.metric, self._column.type.width, rows)
        )

    async def _read(self, labels: RowLabels, wanted: Array) -> tuple[Array, Array]:
        """Return those of some labels that still have rows, and the rows' vectors."""

        def read() -> tuple[Array, Array]:
            rows = labels.rows_of(wanted)
            return wanted[rows != GONE], self._column.values_at(rows[rows != GONE])

        return await self._runner.locked(read)

    async def _pieces(self, labels: RowLabels, wanted: Array) -> AsyncIterator[tuple[Array, Array]]:
        for at in range(0, wanted.size, self._piece_rows):
            yield await self._read(labels, wanted[at : at + self._piece_rows])

    async def _last_of(self, steps: Iterator[T]) -> T | None:
        last = None
        wrapped = ([step] for step in steps)
        while taken := await self._runner.in_background(partial(next, wrapped, None)):
            [last] = taken
        return last

    async def _train(self, index: VectorIndex, labels: RowLabels, count: int) -> Tuner | None:
        """Train on a sample, and hold some of it back as queries. Return None if too few rows are of use."""
        chosen = np.random.default_rng(0).choice(count, min(index.training_rows + SAMPLED_ROWS, count), replace=False)
        _, sample = await self._read(labels, chosen)
        converted, is_usable = await self._runner.in_background(partial(as_indexed, sample))
        usable = np.flatnonzero(await self._runner.in_background(lambda: is_usable & converted.any(1)))
        if usable.size < SAMPLED_ROWS + 2 * index.list_count:
            return None
        await self._last_of(index.train(await self._runner.in_background(lambda: converted[usable[SAMPLED_ROWS:]])))
        queries = sample[usable[:SAMPLED_ROWS]]
        return Tuner(queries, files.fingerprints_of(queries), self._settings.metric)

    async def build(self, labels: RowLabels, count: int, path: Path | None) -> BuiltIndex | None:
        """Index the labels below `count`. Return None if no index reaches the recall with less work than a scan."""
        index = await self._new_index(count)
        work_bytes = 3 * index.nbytes_for(count) + _BYTES_PER_LABEL * count
        with self._lease(work_bytes, max(index.training_rows, min(self._piece_rows, count))):
            tuner = await self._train(index, labels, count)
            if tuner is None:
                return None
            fingerprints = np.zeros(count, UINT64)
            indexed = []
            left_out = []

            def add(present: Array, vectors: Array) -> None:
                is_usable = _add_usable(index, present, vectors)
                indexed.append(present[is_usable])
                left_out.append(present[~is_usable])
                usable = vectors if is_usable.all() else vectors[is_usable]
                fingerprints[indexed[-1]] = files.fingerprints_of(usable)
                tuner.see(usable, fingerprints[indexed[-1]])

            async for piece in self._pieces(labels, np.arange(count)):
                await self._runner.in_background(partial(add, *piece))
            tuning = await self._last_of(tuner.trials(index, fingerprints, self._settings.recall))
            if tuning is None:
                return None
            # A copy has none of the spare room that the lists took as they grew.
            built = BuiltIndex(
                await self._runner.in_background(index.copy), labels, count, np.concatenate(left_out), tuning
            )
            if path is not None:
                await self._runner.in_background(
                    partial(self._save, path, built, np.concatenate(indexed), fingerprints)
                )
            return built

    def _identity(self) -> list[object]:
        return [*self._settings, str(self._column.type)]

    def _save(self, path: Path, built: BuiltIndex, indexed: Array, fingerprints: Array) -> None:
        facts = {"identity": self._identity(), "label_count": built.label_count, "tuning": built.tuning}
        files.save(path, files.SavedIndex(facts, built.index.to_bytes(), indexed, fingerprints[indexed]))

    async def load(self, path: Path, attach: Callable[[int], Awaitable[tuple[RowLabels, int]]]) -> BuiltIndex:
        """Give each row whose vector the file has its old label. `attach` labels the rows from some number on."""
        rows = self._table.row_count
        with self._lease(3 * path.stat().st_size + _BYTES_PER_LABEL * rows, min(self._piece_rows, rows)):
            saved = await self._runner.in_background(partial(files.load, path))
            if saved.facts["identity"] != self._identity():
                raise ValueError("it is for other settings")
            first = saved.facts["label_count"]
            index = await self._new_index(first)
            await self._runner.in_background(partial(index.load, saved.data))
            labels, count = await attach(first)
            present = [np.empty(0, INT64)]
            fingerprints = [np.empty(0, UINT64)]
            async for kept, vectors in self._pieces(labels, np.arange(first, count)):
                present.append(kept)
                fingerprints.append(await self._runner.in_background(partial(files.fingerprints_of, vectors)))
            pairing = partial(files.matching_pairs, np.concatenate(fingerprints), saved.fingerprints)
            own, theirs = await self._runner.in_background(pairing)

            def relabel() -> None:
                labels.relabel(np.concatenate(present)[own], saved.labels[theirs])
                labels.changes += max(count - first, index.size) - own.size

            await self._runner.locked(relabel)
            return BuiltIndex(index, labels, first, np.empty(0, INT64), Tuning(*saved.facts["tuning"]))

    async def catch_up(self, built: BuiltIndex) -> BuiltIndex:
        """Return a copy of an index that also has the oldest of the newer rows."""
        labels = built.labels

        def next_labels() -> tuple[Array, int]:
            newer = built.label_count + np.flatnonzero(labels.rows_of(slice(built.label_count, None)) != GONE)
            most = _PIECES_PER_ROUND * self._piece_rows
            return newer[:most], int(newer[most]) if newer.size > most else labels.count

        wanted, count = await self._runner.locked(next_labels)
        if not wanted.size:
            return replace(built, label_count=count)
        with self._lease(built.index.nbytes_for(built.index.size + wanted.size), min(self._piece_rows, wanted.size)):
            index = await self._runner.in_background(built.index.copy)
            left_out = [built.left_out]
            async for present, vectors in self._pieces(labels, wanted):
                is_usable = await self._runner.in_background(partial(_add_usable, index, present, vectors))
                left_out.append(present[~is_usable])
            return replace(built, index=index, label_count=count, left_out=np.concatenate(left_out))


def _add_usable(index: VectorIndex, labels: Array, vectors: Array) -> Array:
    """Add the vectors that an index can take, and return which those are."""
    converted, is_usable = as_indexed(vectors)
    index.add(converted if is_usable.all() else converted[is_usable], labels[is_usable])
    return is_usable
