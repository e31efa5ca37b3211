"""Sends requests over a thread-safe pool of keep-alive connections, without copying tensors."""

import contextlib
import http.client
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
_INITIAL_BACKOFF = 0.1
_MAX_BACKOFF = 2.0
_MAX_RETRY_AFTER = 30.0
_MAX_TIMEOUT = 1e9  # A longer timeout, such as infinity, could overflow a socket's timeout, so it means no limit.
_RETRY_STATUSES = (502, 503)
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Request(NamedTuple):
    method: str
    path: str
    parts: Sequence[Buffer] = ()
    headers: Mapping[str, str] = {}
    progress: Callable[[int, int], object] | None = None  # It gets the bytes sent so far and the total.
    # Set this to stream a large reply. It gets the reply's JSON header, and a function that reads the next N bytes.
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
        self.call: Any = None  # Of a call in several requests, this is the one under way.
        self._deadline: float | None = None
        if timeout is not None and timeout <= _MAX_TIMEOUT:
            start = started or time.monotonic()
            self._deadline = start + timeout

    def seconds_left(self) -> float | None:
        if self._deadline is None:
            return None
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        return left

    def back_off(self, retry: int, at_least: float = 0.0) -> bool:
        """Wait before a retry, longer each time. Return False, without waiting, if no retries or time remain."""
        backoff = min(_INITIAL_BACKOFF * 2 ** min(retry, 10), _MAX_BACKOFF)
        requested = min(at_least, _MAX_RETRY_AFTER)
        # The jitter keeps clients that failed together from retrying together.
        seconds = max(backoff * random.uniform(0.75, 1.25), requested * random.uniform(1, 1.5))
        if retry >= self.retries:
            return False
        if self._deadline is not None and time.monotonic() + seconds >= self._deadline:
            return False
        time.sleep(seconds)
        return True

    def cancel(self) -> None:
        self._deadline = 0.0
        in_use = self.socket  # It is read once, since the calling thread may clear it at any moment.
        if in_use is not None:
            with contextlib.suppress(OSError):
                in_use.shutdown(socket.SHUT_RDWR)


class _DroppedError(ConnectionError):
    """The connection closed before a reply began."""


def _is_readable(connection: Connection) -> bool:
    with _Selector() as selector:
        selector.register(connection.sock, selectors.EVENT_READ)
        return bool(selector.select(0))


def _is_incomplete_write(response: Response) -> bool:
    if response.status != 502:
        return False
    return isinstance(error_from_reply(response.status, bytes(response.body)), IncompleteError)


class Transport:
    def __init__(self, url: str, headers: Mapping[str, str], api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise ValueError("it must start with http:// or https://, and name a host")
            self._connection_type = SecureConnection if parts.scheme == "https" else Connection
            self._endpoint = parts.hostname, parts.port or self._connection_type.default_port
        except ValueError as error:
            raise InvalidArgumentError(f"{url!r} is not a server's URL: {error}") from None
        self.url = url
        self._headers = dict(headers)
        self._prefix = parts.path.rstrip("/")
        self.address = (parts.scheme, *self._endpoint, self._prefix)  # This is the URL, normalised for comparison.
        if api_key is not None:
            api_key = api_key.strip()
            if not (api_key.isascii() and api_key.isprintable()):
                raise InvalidArgumentError("api_key must be printable ASCII")
            self._headers["authorization"] = f"Bearer {api_key}"
        self._idle: deque[Connection] = deque()
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": deque()}

    def send(self, request: Request, context: CallContext) -> Response:
        """Send a request, with retries. That is safe, since each request only reads or carries an Idempotency-Key."""
        retry = 0
        incomplete = None
        while True:
            try:
                response = self._send_once(request, context)
            except TransportError:
                if not context.back_off(retry):
                    raise
            else:
                if _is_incomplete_write(response):
                    incomplete = response
                if response.status not in _RETRY_STATUSES:
                    break
                if not context.back_off(retry, response.retry_after):
                    break
            retry += 1
        # Report a partly applied write rather than a later error, which would suggest that nothing had changed.
        if incomplete is not None and response.status != 200:
            return incomplete
        return response

    def _send_once(self, request: Request, context: CallContext) -> Response:
        try:
            # The server may close an idle connection just as it is reused.
            idle = self._take_idle()
            if idle is not None:
                with contextlib.suppress(_DroppedError):
                    return self._round_trip(idle, request, context)
            return self._round_trip(self._connection_type(*self._endpoint), request, context)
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
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            if not _is_readable(connection):
                return connection
            connection.close()  # An idle connection becomes readable when the server closes it.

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
            receive = request.receive if reply.status == 200 else None  # An error reply is never streamed.
            response = _stream(reply, receive) if receive else _read(reply)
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
        """Send the request. Stop and return False if the server answers before it has all been sent.

        Under TLS a readable socket need not mean a reply, so there the whole request is always sent.
        """
        size = sum(map(len, request.parts))
        connection.putrequest(request.method, self._prefix + request.path, skip_accept_encoding=True)
        headers = {**self._headers, **request.headers, "content-length": str(size)}
        for name, value in headers.items():
            connection.putheader(name, value)
        connection.endheaders()
        parts = request.parts
        if size <= _JOINED_BYTES:
            parts = [b"".join(parts)]
        is_plain_http = self._connection_type is Connection
        sent = 0
        for part in parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                if start > 0 and is_plain_http and _is_readable(connection):
                    return False
                chunk = part[start : start + _CHUNK_BYTES]
                connection.send(chunk)
                sent += len(chunk)
                if request.progress:
                    request.progress(sent, size)
        return True


def _stream(reply: http.client.HTTPResponse, receive: Callable[[bytes, Callable[[int], bytes]], object]) -> Response:
    """Let `receive` read the reply's tensors piece by piece. The returned response holds only the JSON header."""

    def read(count: int) -> bytes:
        data = reply.read(count)
        if len(data) < count:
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
    retry_after = 0.0
    if reply.status in _RETRY_STATUSES:
        seconds = reply.getheader("retry-after", "")
        if seconds.isdecimal():
            retry_after = float(seconds)
    with reply:
        if reply.length is None:  # A proxy has sent the body in chunks, so its length is unknown.
            return Response(reply.status, memoryview(bytearray(reply.read())), header_length, retry_after)
        body = aligned_buffer(reply.length, header_length or 0)
        received = 0
        while received < len(body):
            count = reply.readinto(body[received:])
            if not count:
                raise ConnectionError(f"the reply ended after {received} of {len(body)} bytes")
            received += count
    return Response(reply.status, body, header_length, retry_after)
