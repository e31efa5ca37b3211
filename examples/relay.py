"""Counts what really passes between one client connection and a local server."""

import select
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit


def _forward(listener: socket.socket, port: int, traffic: Counter[str]) -> None:
    with listener.accept()[0] as client, socket.create_connection(("127.0.0.1", port)) as server:
        last_speaker = server
        while True:
            speaker = select.select([client, server], [], [])[0][0]
            if not (data := speaker.recv(1 << 20)):
                return
            traffic.update(bytes=len(data), requests=int(speaker is client and last_speaker is server))
            (server if speaker is client else client).sendall(data)
            last_speaker = speaker


@contextmanager
def counting_relay(url: str) -> Iterator[tuple[str, Counter[str]]]:
    """A URL to use in place of `url`, and the count of "requests" and "bytes" so far."""
    traffic: Counter[str] = Counter()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_forward, args=(listener, urlsplit(url).port, traffic), daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", traffic
