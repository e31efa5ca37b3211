"""What is remembered of a write that carried an Idempotency-Key."""

import threading
import time
from collections import OrderedDict

from opserve._disk.catalogue import IdempotencyRecord
from opserve._store.budget import Lease

RECORD_SECONDS = 15 * 60
_BUDGET_BYTES_PER_RECORD = 8192  # One takes under a tenth of that.
_FEWEST = 100_000


class IdempotencyRecords:
    """The records of a server that has no data folder."""

    def __init__(self, budget_bytes: int) -> None:
        """Bound their number, since small ones are outside the budget so that a full server can take a DELETE."""
        self._most = max(budget_bytes // _BUDGET_BYTES_PER_RECORD, _FEWEST)
        self._records: OrderedDict[str, tuple[IdempotencyRecord, Lease]] = OrderedDict()
        self._guard = threading.Lock()

    def drop_expired(self) -> bool:
        """Drop the records that have expired, and return whether there were any."""
        with self._guard:
            count = len(self._records)
            while self._records and next(iter(self._records.values()))[0].expires < time.time():
                self._records.popitem(last=False)[1][1].release()
            return len(self._records) < count

    def find_record(self, key: str) -> IdempotencyRecord | None:
        self.drop_expired()
        return kept[0] if (kept := self._records.get(key)) else None

    def add(self, record: IdempotencyRecord, lease: Lease) -> None:
        with self._guard:
            self._records[record.key] = record, lease
            if len(self._records) > self._most:
                self._records.popitem(last=False)[1][1].release()
