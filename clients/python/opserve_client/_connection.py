"""HTTP connections with a deadline. A socket timeout limits only one wait, so it is set again before each wait."""

import http.client
import io
import socket
from collections.abc import Callable
from typing import Any

SecondsLeft = Callable[[], float | None]  # It raises TimeoutError once the deadline has passed.


class _Reader(io.RawIOBase):
    def __init__(self, raw: io.RawIOBase, sock: socket.socket, seconds_left: SecondsLeft) -> None:
        self._raw = raw
        self._sock = sock
        self._seconds_left = seconds_left

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        self._sock.settimeout(self._seconds_left())
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()


class Connection(http.client.HTTPConnection):
    seconds_left: SecondsLeft  # Each call that uses the connection sets this for its own deadline.

    def connect(self) -> None:
        entries = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        for entry in entries:
            family, kind, protocol, _, address = entry
            try:
                self.sock = socket.socket(family, kind, protocol)
                self.sock.settimeout(self.seconds_left())
                self.sock.connect(address)
                break
            except OSError:
                self.close()
                if entry is entries[-1]:
                    raise
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock.settimeout(self.seconds_left())  # A TLS handshake may follow.

    def send(self, data: Any) -> None:
        rest = memoryview(data)
        while rest:  # Under TLS, `sendall` would give each record the whole timeout.
            self.sock.settimeout(self.seconds_left())
            sent = self.sock.send(rest)
            rest = rest[sent:]

    def response_class(self, sock: socket.socket, *arguments: Any, **options: Any) -> Any:  # type: ignore[override]
        reply = http.client.HTTPResponse(sock, *arguments, **options)
        reply.fp = io.BufferedReader(_Reader(reply.fp.detach(), sock, self.seconds_left))
        return reply


class SecureConnection(http.client.HTTPSConnection, Connection):
    """An HTTPS connection, in which `HTTPSConnection` wraps the socket that `Connection` opens."""
