"""What is noted about one request, for the metrics, the log, its timings and its trace."""

import itertools
import os
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from opserve._runtime.statistics import Statistics

PHASES = ("queued", "decoding", "computing", "encoding")
QUEUED, DECODING, COMPUTING, ENCODING, IN_TRANSIT = range(len(PHASES) + 1)
DISCONNECTED = 499  # No reply has this status. It is what nginx logs for a caller that has left.

_MAX_PARTS = 4096  # A request may run a pipeline for each of its rows.
_USABLE_ID = re.compile(r"[!-~]{1,128}")
_new_ids = map(f"{os.urandom(6).hex()}-{{:x}}".format, itertools.count(1))


class Part(NamedTuple):
    """A pipeline's step, or a request to a shard. Its times are on the monotonic clock."""

    kind: str  # This is "step" or "shard".
    name: str
    started: float
    ended: float
    waited: float = 0.0  # So much of its time passed before it ran.


class RequestRecord:
    # Most requests leave these as they are, and so do not pay for setting them.
    version = ""  # This is the version of the model that ran.
    wants_timings = False
    trace_headers: Mapping[str, str] = {}  # A request that this one makes carries these.

    def __init__(self, offered_id: str | None = None, client: str | None = None, method: str = "", path: str = ""):
        self.id = offered_id if offered_id and _USABLE_ID.fullmatch(offered_id) else next(_new_ids)
        self.client = client
        self.method = method
        self.path = path
        # These label the metrics, so they are never a caller's own text.
        self.kind = "other"
        self.name = ""
        self.statistics: Statistics | None = None  # An op or a pipeline that is called as a model counts here.
        self.status = DISCONNECTED
        self.is_forwarded = False  # Another worker answered it, and so counts it and logs it.
        self.code = self.error = ""
        self.received = self.sent = 0
        self.seconds = [0.0] * (IN_TRANSIT + 1)
        self.parts: list[Part] = []
        self.started = self._since = time.monotonic()
        self._phase = IN_TRANSIT

    def enter(self, phase: int) -> int:
        """Count the time from now on toward `phase`, and return the phase that this ends."""
        now = time.monotonic()
        ended = self._phase
        self.seconds[ended] += now - self._since
        self._phase = phase
        self._since = now
        return ended

    def note_part(self, kind: str, name: str, started: float, waited: float = 0.0) -> float:
        """Note a part that has just ended, and return the time."""
        now = time.monotonic()
        if len(self.parts) < _MAX_PARTS:
            self.parts.append(Part(kind, name, started, now, waited))
        return now

    def count_as_inference(self, statistics: Statistics) -> None:
        statistics.count_request(not self.code, 1, self.seconds[QUEUED], self.seconds[COMPUTING])
        if not self.code:
            statistics.count_execution(1, self.seconds[COMPUTING])
