"""Writes the process's log, as text or as JSON."""

import contextlib
import json
import logging
import queue
import sys
import threading
import time
from datetime import UTC, datetime
from typing import Any

_MAX_WAITING_LINES = 10_000  # Further lines are dropped.


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = getattr(record, "fields", {})
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        frames = getattr(record, "frames", None)
        if frames:
            trace = {"traceback": frames}
        if self._as_json:
            return json.dumps(
                {"time": when, "level": record.levelname, "message": record.getMessage()} | fields | trace
            )
        # As JSON strings, callers' texts cannot start a line or move a terminal's cursor.
        quoted = (f"{name}={json.dumps(value)}" for name, value in fields.items())
        return "\n".join([" ".join([when, record.levelname, record.getMessage(), *quoted]), *trace.values()])


class _Writer(logging.Handler):
    """A thread writes the lines, so that a slow reader of stderr stalls no request."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MAX_WAITING_LINES)
        threading.Thread(target=self._write, name="opserve-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(self.format(record) + "\n")

    def _write(self) -> None:
        # Not through sys.stderr, whose lock a thread that is stuck here would hold while the interpreter exits.
        with open(sys.stderr.fileno(), "w", 1, errors="backslashreplace", closefd=False) as stream:
            while line := self._lines.get():
                with contextlib.suppress(OSError):
                    stream.write(line)
                self._lines.task_done()

    def flush(self) -> None:
        deadline = time.monotonic() + 0.5
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


def start_logging(log_format: str, uses_thread: bool = True) -> None:
    writer = _Writer() if uses_thread else logging.StreamHandler()
    writer.setFormatter(_Lines(log_format == "json"))
    logging.basicConfig(handlers=[writer], force=True)
    logging.captureWarnings(True)
    logging.getLogger("opserve").setLevel(logging.INFO)
