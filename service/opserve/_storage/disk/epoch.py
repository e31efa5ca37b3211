"""Fences off a shard's old process once a new one has started, even if a network file system let the lock lapse.

The epoch is a number in the data folder, which goes up with each start of the shard.
"""

import logging
import os
import secrets
import time
from pathlib import Path

from opserve._runtime.errors import OverloadedError
from opserve._storage.disk.layout import damaged, replace_durably

EPOCH_HEADER = "opserve-epoch"
_LEASE_SECONDS = 0.5  # The owner trusts its last read of the file for this long, so a new owner waits as long.
_log = logging.getLogger("opserve")


class Epoch:
    """Creating this increments the folder's epoch. Do so under the folder's lock, before reading its data."""

    def __init__(self, root: Path) -> None:
        self._path = path = root / "epoch"
        try:
            self.number = int(path.read_text().split()[0]) + 1 if path.exists() else 1
            self._text = f"{self.number} {secrets.token_hex(8)}\n"  # The token tells apart two that start at once.
            replace_durably(path, self._text)
        except (OSError, ValueError, IndexError) as error:
            raise damaged(path, error) from None
        time.sleep(_LEASE_SECONDS)
        self.check()

    def check(self) -> None:
        """Exit at once if another process has taken the folder. A clean close would remove that process's files."""
        now = time.monotonic()
        try:
            found = self._path.read_text()
        except (OSError, ValueError) as error:
            found = str(error)
        if found != self._text:
            _log.error("%s no longer holds epoch %d, so this server ends: %r", self._path, self.number, found)
            logging.shutdown()
            os._exit(1)
        self._trusted_until = now + _LEASE_SECONDS

    def admit(self, sent: str | None) -> None:
        """Refuse a request that was meant for an earlier or a later start of the shard."""
        if sent != str(self.number) or time.monotonic() > self._trusted_until:
            self.check()
        if sent != str(self.number):
            raise OverloadedError(f"this shard is in epoch {self.number}, which the header {EPOCH_HEADER} must say")
