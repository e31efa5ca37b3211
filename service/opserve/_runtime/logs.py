"""The log line of a request."""

import logging
import traceback
from typing import Any

from opserve._runtime.record import RequestRecord
from opserve._runtime.settings import Settings
from opserve._runtime.timings import milliseconds
from opserve._runtime.user_code import CodeError

_MAX_TEXT = 1000
_SLOW_SECONDS = 1.0
# Only errors with these codes have their messages logged. Any other may quote the caller's values.
_ABOUT_THE_SERVER = ("overloaded", "storage_full", "timeout", "disconnected", "internal")
_log = logging.getLogger("opserve")


def _frames_of(bug: BaseException) -> str:
    """Return a traceback without the error's message, which may quote what the caller sent."""
    frames = "".join(traceback.format_tb(bug.__traceback__))
    return f"Traceback (most recent call last):\n{frames}{type(bug).__name__}"


class RequestLog:
    def __init__(self, settings: Settings) -> None:
        self._logs_all = settings.log_format == "json" if settings.access_log is None else settings.access_log
        self._keys = sorted(filter(None, (settings.api_key, settings.read_key)), key=len, reverse=True)

    def without_keys(self, text: str) -> str:
        """Blank the keys in a caller's text, since a caller may put one where it does not belong."""
        for key in self._keys:
            text = text.replace(key, "[key]")
        return text[:_MAX_TEXT]

    def write(self, record: RequestRecord, seconds: float, bug: Exception | None) -> None:
        if record.status == 200 and seconds < _SLOW_SECONDS and not (self._logs_all and record.kind != "probe"):
            return
        fields: dict[str, Any] = {
            "request_id": self.without_keys(record.id),
            "client": record.client,
            "method": record.method,
            "path": self.without_keys(record.path),
            "status": record.status,
            "seconds": round(seconds, 6),
            "received": record.received,
            "sent": record.sent,
        }
        if seconds >= _SLOW_SECONDS or record.wants_timings:
            fields["milliseconds"] = {self.without_keys(name): each for name, each in milliseconds(record).items()}
        if record.code:
            fields["code"] = record.code
        if record.code in _ABOUT_THE_SERVER:
            fields["error"] = self.without_keys(record.error)
        cause: BaseException | None = bug
        if isinstance(bug, CodeError) and bug.__cause__:  # The owner wrote that code, and needs its message.
            cause = bug.__cause__
            fields["exception"] = self.without_keys(str(cause))
        extra = {"fields": fields, "frames": None if cause is None else _frames_of(cause)}
        _log.log(logging.ERROR if bug else logging.INFO, "request", extra=extra)
