"""A column of texts, or of lists of texts as JSON. Its cells are codes in a `TextPool`."""

import bisect
import heapq
from collections.abc import Callable, Iterator

import numpy as np

from opserve._runtime.budget import Budget, Lease, MemoryAccount
from opserve._storage.formats.table_schema import ColumnType
from opserve._storage.formats.texts import LENGTH_BYTES, pieces_within, text_lengths
from opserve._storage.resident import PIECE_BYTES, SnapshotLostError, SnapshotReader
from opserve._storage.tables.columns import Column
from opserve._storage.tables.text_pool import ABSENT, BYTES_PER_CODE, TextPool
from opserve_client._wire.tensors import to_bytes
from opserve_kernels._api import BOOL, INT64, SORT_COST, Array, charge_memory, check_wanted

_RUN = 1 << 14  # One call into Python's library handles so many texts, since it holds the GIL meanwhile.


class TextColumn(Column):
    def __init__(self, column_type: ColumnType, budget: Budget) -> None:
        super().__init__(column_type, INT64, budget)
        self.pool = TextPool(b"[]" if column_type.is_list else b"")
        self._text_lease = Lease(budget)

    @property
    def nbytes(self) -> int:
        return self.pool.text_bytes + LENGTH_BYTES * len(self.cells)

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + self._text_lease.nbytes

    def _readers(self) -> list["_TextReader"]:
        return [reader for reader in self.resident.readers if isinstance(reader, _TextReader)]

    def values_of(self, cells: Array) -> Array:
        return self.pool.texts[cells.reshape(-1)].reshape(cells.shape)

    def values_at(self, rows: Array) -> Array:
        return self.values_of(self.cells.take(rows))

    def cells_of(self, values: Array) -> Array:
        return self.pool.find(values)

    def codes_equal_to(self, texts: Array) -> Array:
        """Return a mask over the codes, which is true for those of these texts."""
        codes = self.pool.find(texts)
        charge_memory(self.pool.code_count)
        mask = np.zeros(self.pool.code_count, BOOL)
        mask[codes[codes != ABSENT]] = True
        return mask

    def codes_where(self, holds: Callable[[bytes], bool], among: Array) -> Array:
        """Return a mask over the codes, which is right for those `among` some cells. Each text is tested once."""
        pool = self.pool
        charge_memory(pool.code_count + 16 * min(among.size, pool.code_count))
        codes = np.unique(among) if among.size < pool.code_count // 2 else np.arange(pool.code_count)
        mask = np.zeros(pool.code_count, BOOL)
        for at in range(0, codes.size, _RUN):
            check_wanted()
            run = codes[at : at + _RUN]
            mask[run] = [holds(text) for text in pool.texts[run].tolist()]
        return mask

    def sorted_by_value(self, cells: Array) -> Array:
        text_of = self.pool.texts.item
        runs = [sorted(cells[at : at + _RUN].tolist(), key=text_of) for at in range(0, cells.size, _RUN)]
        return np.fromiter(heapq.merge(*runs, key=text_of), INT64, cells.size)

    def count_up_to(self, ordered: Array, values: Array) -> Array:
        text_of = self.pool.texts.item
        return np.array([bisect.bisect_right(ordered, value, key=text_of) for value in values], INT64)

    def reserve_values(self, values: Array, account: MemoryAccount) -> None:
        missing = max(self.pool.nbytes + self.pool.growth_for(values) - self._text_lease.nbytes, 0)
        account.reserve(missing, "the table's text")
        self._text_lease.absorb(account.transfer(missing))

    def _release(self, codes: Array) -> None:
        pool = self.pool
        unused = pool.release(codes)
        if pool.nbytes < self._text_lease.nbytes:
            self._text_lease.try_resize(pool.nbytes)
        for reader in self._readers():
            reader.preserve_texts(unused)
        pool.forget(unused)

    def set_rows(self, rows: Array, values: Array) -> None:
        old = self.cells[rows]
        self.resident.set_rows(rows, self.pool.acquire(values.reshape(-1))[:, None])
        self._release(old)

    def start_with_rows(self, count: int) -> None:
        super().start_with_rows(count)
        self.pool.acquire_empty(count)

    def append_rows(self, rows: Array, will_be_set: bool) -> None:
        super().append_rows(rows, will_be_set=False)  # Setting a row releases the code that it had.
        self.pool.acquire_empty(rows.size)

    def remove_rows(self, rows: Array, gaps: Array, moved: Array) -> None:
        old = self.cells[rows]
        super().remove_rows(rows, gaps, moved)
        self._release(old)

    def compact(self) -> bool:
        if not self.pool.is_sparse():
            return False
        renumbered = self.pool.renumber()[self.cells]
        self.resident.set_rows(np.arange(renumbered.size), renumbered[:, None])
        self._text_lease.try_resize(self.pool.nbytes)
        return True

    def compacting_bytes(self, written_rows: int) -> int:
        if not self.pool.is_sparse(written_rows):
            return 0
        return SORT_COST * self.pool.code_count + 4 * self.cells.nbytes

    def open_reader(self, budget: Budget, open_readers: set[SnapshotReader]) -> SnapshotReader:
        return _TextReader(self, budget, open_readers)

    def retire(self) -> None:
        self.resident.absorb(self._text_lease)  # A reader keeps the texts alive, as it does the cells.
        super().retire()


class _TextReader(SnapshotReader):
    """Reads the codes as of one version, and keeps the texts that writes drop meanwhile."""

    def __init__(self, column: TextColumn, budget: Budget, open_readers: set[SnapshotReader]) -> None:
        self._pool: TextPool | None = column.pool
        self._code_count = column.pool.code_count
        self._dropped: dict[int, bytes] = {}
        self._dropped_lease = Lease(budget)
        super().__init__(column.resident, budget, open_readers)

    @property
    def extra_bytes(self) -> int:
        return super().extra_bytes + self._dropped_lease.nbytes

    def preserve_texts(self, codes: Array) -> None:
        with self._guard:
            if self._pool is None:
                return
            texts = self._pool.texts
            new = {code: texts[code] for code in codes[codes < self._code_count].tolist() if code not in self._dropped}
            nbytes = sum(len(text) + BYTES_PER_CODE for text in new.values())
            if self._dropped_lease.try_resize(self._dropped_lease.nbytes + nbytes):
                self._dropped |= new
            else:
                self.close()

    def _texts_of(self, codes: Array) -> Array:
        with self._guard:
            if self._pool is None:
                raise SnapshotLostError("what was written meanwhile outgrew --max-memory-bytes")
            texts: Array = self._pool.texts[codes]
            for at, code in enumerate(codes.tolist() if self._dropped else ()):
                texts[at] = self._dropped.get(code, texts[at])
            return texts

    def pieces(self) -> Iterator[bytes | memoryview]:
        for piece in super().pieces():
            codes = np.frombuffer(piece, INT64)
            for at in range(0, codes.size, _RUN):
                texts = self._texts_of(codes[at : at + _RUN])
                for run in pieces_within(text_lengths(texts), PIECE_BYTES):
                    yield to_bytes(texts[run])

    def close(self) -> None:
        with self._guard:
            self._pool = None
            self._dropped = {}
            self._dropped_lease.release()
            super().close()
