"""What is noted about one request."""

import itertools
import os
import re
import time

PHASES = ("queued", "decoding", "computing", "encoding")
QUEUED, DECODING, COMPUTING, ENCODING = range(len(PHASES))
DISCONNECTED = 499  # No reply has this status. It is what nginx logs for a caller that has left.

_USABLE_ID = re.compile(r"[!-~]{1,128}")
_new_ids = map(f"{os.urandom(6).hex()}-{{:x}}".format, itertools.count(1))


class RequestRecord:
    __slots__ = ("code", "error", "id", "kind", "name", "received", "seconds", "sent", "started", "status")

    def __init__(self, offered_id: str | None) -> None:
        self.id = offered_id if offered_id and _USABLE_ID.fullmatch(offered_id) else next(_new_ids)
        self.started = time.monotonic()
        self.kind, self.name = "other", ""  # the metrics' labels: never a caller's own text
        self.status = DISCONNECTED
        self.code = self.error = ""
        self.received = self.sent = 0
        self.seconds = [0.0] * len(PHASES)
