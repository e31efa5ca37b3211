"""Starts a server for the length of an example or a benchmark."""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from opserve_client import Client


class LocalServer(NamedTuple):
    url: str
    pid: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def local_server(*flags: str | Path, module: str = "opserve") -> Iterator[LocalServer]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([sys.executable, "-m", module, "serve", "--port", str(port), *flags]) as process:
        try:
            with Client(url) as client:
                while not client.is_ready():
                    if process.poll() is not None:
                        raise SystemExit("the server did not start")
                    time.sleep(0.05)
            yield LocalServer(url, process.pid)
        finally:
            process.terminate()
