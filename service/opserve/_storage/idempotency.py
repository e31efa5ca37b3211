"""What is remembered of a write that carried an Idempotency-Key."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable

from opserve._runtime.budget import Lease
from opserve._storage.disk.catalogue import IdempotencyRecord

RECORD_SECONDS = 15 * 60
_BUDGET_BYTES_PER_RECORD = 8192  # One record is allowed for this much budget, and takes under a tenth of it.
_MIN_CAPACITY = 100_000
_FILTER_BITS = 1 << 25


class IdempotencyRecords:
    """The records of a server that has no data folder."""

    def __init__(self, budget_bytes: int) -> None:
        """The number of records is capped, since small ones are not budgeted: a full server must accept a DELETE."""
        self._capacity = max(budget_bytes // _BUDGET_BYTES_PER_RECORD, _MIN_CAPACITY)
        self._records: OrderedDict[str, tuple[IdempotencyRecord, Lease]] = OrderedDict()
        self._guard = threading.Lock()

    def _drop_oldest(self) -> None:
        _, (_, lease) = self._records.popitem(last=False)
        lease.release()

    def drop_expired(self) -> bool:
        """Drop the records that have expired, and return whether there were any."""
        with self._guard:
            count = len(self._records)
            while self._records:
                oldest, _ = next(iter(self._records.values()))
                if oldest.expires >= time.time():
                    break
                self._drop_oldest()
            return len(self._records) < count

    def find_record(self, key: str) -> IdempotencyRecord | None:
        self.drop_expired()
        record, _ = self._records.get(key, (None, None))
        return record

    def add(self, record: IdempotencyRecord, lease: Lease) -> None:
        with self._guard:
            self._records[record.key] = record, lease
            if len(self._records) > self._capacity:
                self._drop_oldest()


class RecentKeys:
    """A Bloom filter of the idempotency keys in the data folder, so that a new key needs no disk read."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._older = bytearray(_FILTER_BITS // 8)
        self._newer = bytearray(_FILTER_BITS // 8)
        self._newer_since = time.time()
        for key in keys:
            self.add(key)

    def add(self, key: str) -> None:
        if time.time() > self._newer_since + RECORD_SECONDS + 60:  # Every key in the older half has expired.
            self._older = self._newer
            self._newer = bytearray(_FILTER_BITS // 8)
            self._newer_since = time.time()
        byte, bit = divmod(hash(key) % _FILTER_BITS, 8)
        self._newer[byte] |= 1 << bit

    def __contains__(self, key: str) -> bool:
        byte, bit = divmod(hash(key) % _FILTER_BITS, 8)
        return bool((self._older[byte] | self._newer[byte]) >> bit & 1)
