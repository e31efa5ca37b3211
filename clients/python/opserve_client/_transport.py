"""Sends requests over a thread-safe pool of keep-alive connections, without copying tensors."""

import contextlib
import http.client
import itertools
import os
import random
import selectors
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from opserve_client._connection import Connection, SecureConnection
from opserve_client._errors import (
    DeadlineError,
    IncompleteError,
    InvalidArgumentError,
    TransportError,
    error_from_reply,
)
from opserve_client._wire.messages import HEADER_LENGTH
from opserve_client._wire.tensors import Buffer, aligned_buffer

_JOINED_BYTES = 1 << 16  # A body up to this size is sent in one write.
_CHUNK_BYTES = 1 << 22  # Between chunks of this size, the sender reports progress and checks for an early reply.
_INITIAL_BACKOFF, _MAX_BACKOFF = 0.1, 2.0
_MAX_RETRY_AFTER = 30.0
_RETRY_STATUSES = (502, 503)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Request(NamedTuple):
    method: str
    path: str
    parts: Sequence[Buffer] = ()
    headers: Mapping[str, str] = {}
    progress: Callable[[int, int], object] | None = None  # It gets the bytes sent so far and the total.
    # This takes a binary reply's header and a way to read its tensors, which then never lie in memory together.
    receive: Callable[[bytes, Callable[[int], bytes]], object] | None = None


class Response(NamedTuple):
    status: int
    body: memoryview
    header_length: int | None
    retry_after: float


class CallContext:
    """One call's deadline and retry limit, with a way to cancel the call from another thread."""

    def __init__(self, timeout: float | None, retries: int, started: float | None = None) -> None:
        if timeout is not None and not timeout > 0:
            raise InvalidArgumentError(f"timeout must be a positive number of seconds, or None, not {timeout}")
        self.timeout = timeout
        self.retries = retries
        self.socket: socket.socket | None = None
        self._deadline = None if timeout is None or timeout > 1e9 else (started or time.monotonic()) + timeout

    def seconds_left(self) -> float | None:
        if self._deadline is None:
            return None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def back_off(self, retry: int, at_least: float = 0.0) -> bool:
        """Wait before a retry, longer each time. Return False, without waiting, if no retries or time remain."""
        seconds = min(_INITIAL_BACKOFF * 2 ** min(retry, 10), _MAX_BACKOFF) * random.uniform(0.75, 1.25)
        seconds = max(seconds, min(at_least, _MAX_RETRY_AFTER) * random.uniform(1, 1.5))
        if retry >= self.retries or (self._deadline is not None and time.monotonic() + seconds >= self._deadline):
            return False
        time.sleep(seconds)
        return True

    def cancel(self) -> None:
        self._deadline = 0.0
        if (in_use := self.socket) is not None:
            with contextlib.suppress(OSError):
                in_use.shutdown(socket.SHUT_RDWR)


class _DroppedError(ConnectionError):
    """The connection closed before a reply began."""


def _is_readable(connection: Connection) -> bool:
    with _Selector() as selector:
        selector.register(connection.sock, selectors.EVENT_READ)
        return bool(selector.select(0))


class Transport:
    def __init__(self, url: str, headers: Mapping[str, str], api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must start with http:// or https://, and name a host")
            self._kind = SecureConnection if parts.scheme == "https" else Connection
            self._endpoint = parts.hostname, parts.port or self._kind.default_port
        except ValueError as error:
            raise InvalidArgumentError(f"{url!r} is not a server's URL: {error}") from None
        self.url, self._headers = url, dict(headers)
        self._prefix = parts.path.rstrip("/")
        self.address = (parts.scheme, *self._endpoint, self._prefix)  # This is the URL, normalised for comparison.
        if api_key is not None:
            if not (api_key.strip().isascii() and api_key.strip().isprintable()):
                raise InvalidArgumentError("api_key must be printable ASCII")
            self._headers["authorization"] = f"Bearer {api_key.strip()}"
        self._idle: deque[Connection] = deque()
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": deque()}

    def send(self, request: Request, context: CallContext) -> Response:
        """Send a request, with retries. That is safe, since each request only reads or carries an Idempotency-Key."""
        retries, incomplete = itertools.count(), None
        while True:
            try:
                response = self._send_once(request, context)
            except TransportError:
                if not context.back_off(next(retries)):
                    raise
            else:
                if response.status == 502 and isinstance(error_from_reply(502, bytes(response.body)), IncompleteError):
                    incomplete = response
                if response.status not in _RETRY_STATUSES or not context.back_off(next(retries), response.retry_after):
                    # A later refusal would say that nothing has changed.
                    return incomplete if incomplete and response.status != 200 else response

    def _send_once(self, request: Request, context: CallContext) -> Response:
        try:
            # The server may close an idle connection just as it is reused.
            if (idle := self._take_idle()) is not None:
                with contextlib.suppress(_DroppedError):
                    return self._round_trip(idle, request, context)
            return self._round_trip(self._kind(*self._endpoint), request, context)
        except TimeoutError:
            raise DeadlineError(f"no reply from {self.url} within {context.timeout} s") from None
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                context.retries = 0
            raise TransportError(f"no reply from {self.url}: {error}") from error

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().close()

    def _take_idle(self) -> Connection | None:
        if self._process != os.getpid():  # A forked child must not share its parent's sockets.
            self.close()
            self._process = os.getpid()
        with contextlib.suppress(IndexError):
            while _is_readable(connection := self._idle.pop()):
                connection.close()
            return connection
        return None

    def _round_trip(self, connection: Connection, request: Request, context: CallContext) -> Response:
        connection.seconds_left = context.seconds_left
        try:
            if connection.sock is None:
                connection.connect()
            context.socket = connection.sock
            # A server that refuses a request may answer before it has read it all.
            sent_all = False
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                sent_all = self._write(connection, request)
            try:
                reply = connection.getresponse()
            except ConnectionError as error:
                raise _DroppedError(error) from error
            response = _pass_on(reply, request.receive) if request.receive and reply.status == 200 else _read(reply)
        except BaseException:
            connection.close()
            raise
        finally:
            context.socket = None
        if sent_all and connection.sock is not None:
            self._idle.append(connection)
        else:
            connection.close()
        return response

    def _write(self, connection: Connection, request: Request) -> bool:
        """Send the request, and return False if the server answers early. TLS hides that, so there it sends it all."""
        size = sum(map(len, request.parts))
        connection.putrequest(request.method, self._prefix + request.path, skip_accept_encoding=True)
        for name, value in {**self._headers, **request.headers, "content-length": str(size)}.items():
            connection.putheader(name, value)
        connection.endheaders()
        sent = 0
        for part in [b"".join(request.parts)] if size <= _JOINED_BYTES else request.parts:
            for at in range(0, len(part), _CHUNK_BYTES):
                if at and self._kind is Connection and _is_readable(connection):
                    return False
                connection.send(chunk := part[at : at + _CHUNK_BYTES])
                sent += len(chunk)
                if request.progress:
                    request.progress(sent, size)
        return True


def _pass_on(reply: http.client.HTTPResponse, receive: Callable[[bytes, Callable[[int], bytes]], object]) -> Response:
    def read(count: int) -> bytes:
        if len(data := reply.read(count)) < count:
            raise ConnectionError("the reply ended early")
        return data

    with reply:
        header = read(int(reply.getheader(HEADER_LENGTH, "0")))
        receive(header, read)
        reply.read()
    return Response(reply.status, memoryview(header), len(header), 0.0)


def _read(reply: http.client.HTTPResponse) -> Response:
    """Read the body directly into the buffer that its tensors will be views of."""
    declared = reply.getheader(HEADER_LENGTH, "")
    header_length = int(declared) if declared.isdecimal() else None
    asked = reply.getheader("retry-after", "") if reply.status in _RETRY_STATUSES else ""
    retry_after = float(asked) if asked.isdecimal() else 0.0
    with reply:
        if reply.length is None:  # A proxy has sent the body in chunks, so its length is unknown.
            return Response(reply.status, memoryview(bytearray(reply.read())), header_length, retry_after)
        body, at = aligned_buffer(reply.length, header_length or 0), 0
        while at < len(body):
            count = reply.readinto(body[at:])
            if not count:
                raise ConnectionError(f"the reply ended after {at} of {len(body)} bytes")
            at += count
    return Response(reply.status, body, header_length, retry_after)
