"""A TCP relay that counts the requests and bytes between one client connection and a local server."""

import select
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit


def _forward(listener: socket.socket, port: int, traffic: Counter[str]) -> None:
    client, _ = listener.accept()
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        last_sender = server
        while True:
            readable, _, _ = select.select([client, server], [], [])
            sender = readable[0]
            data = sender.recv(1 << 20)
            if not data:
                return
            traffic["bytes"] += len(data)
            if sender is client and last_sender is server:  # The client's first bytes after a reply start a request.
                traffic["requests"] += 1
            receiver = server if sender is client else client
            receiver.sendall(data)
            last_sender = sender


@contextmanager
def counting_relay(url: str) -> Iterator[tuple[str, Counter[str]]]:
    """Yield a URL to use in place of `url`, and a running count of "requests" and "bytes"."""
    traffic: Counter[str] = Counter()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=_forward, args=(listener, urlsplit(url).port, traffic), daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", traffic
