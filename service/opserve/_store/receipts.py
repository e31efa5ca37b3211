"""What is remembered of a write that carried an Idempotency-Key."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

from opserve._store.budget import Lease

RECEIPT_SECONDS = 15 * 60
_BUDGET_BYTES_PER_RECEIPT = 8192  # One takes under a tenth of that.
_FEWEST = 100_000


class Receipt(NamedTuple):
    key: str
    fingerprint: bytes  # of the request
    reply: bytes
    expires: float  # in seconds since 1970, so that it holds across restarts


class ReceiptsInMemory:
    """For a server without a data folder."""

    def __init__(self, budget_bytes: int) -> None:
        """Small receipts are outside the budget, so that a full server can take a DELETE. This bounds them."""
        self._most = max(budget_bytes // _BUDGET_BYTES_PER_RECEIPT, _FEWEST)
        self._receipts: OrderedDict[str, tuple[Receipt, Lease]] = OrderedDict()
        self._guard = threading.Lock()

    def drop_expired(self) -> bool:
        """Whether there were any."""
        with self._guard:
            count = len(self._receipts)
            while self._receipts and next(iter(self._receipts.values()))[0].expires < time.time():
                self._receipts.popitem(last=False)[1][1].release()
            return len(self._receipts) < count

    def find_receipt(self, key: str) -> Receipt | None:
        self.drop_expired()
        return kept[0] if (kept := self._receipts.get(key)) else None

    def add(self, receipt: Receipt, lease: Lease) -> None:
        with self._guard:
            self._receipts[receipt.key] = receipt, lease
            if len(self._receipts) > self._most:
                self._receipts.popitem(last=False)[1][1].release()
