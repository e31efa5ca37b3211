"""What is remembered of a write that carried an Idempotency-Key."""

import threading
import time
from collections import OrderedDict
from typing import NamedTuple

RECEIPT_SECONDS = 15 * 60


class Receipt(NamedTuple):
    key: str
    fingerprint: bytes  # of the request
    reply: bytes
    expires: float  # in seconds since 1970, so that it holds across restarts


class ReceiptsInMemory:
    """For a server without a data folder."""

    def __init__(self) -> None:
        self._receipts: OrderedDict[str, Receipt] = OrderedDict()
        self._guard = threading.Lock()

    def find_receipt(self, key: str) -> Receipt | None:
        with self._guard:
            while self._receipts and next(iter(self._receipts.values())).expires < time.time():
                self._receipts.popitem(last=False)
            return self._receipts.get(key)

    def add(self, receipt: Receipt) -> None:
        with self._guard:
            self._receipts[receipt.key] = receipt
