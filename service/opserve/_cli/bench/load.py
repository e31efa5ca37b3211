"""The client of a load test. It sends prepared bytes from one thread, and keeps no reply, so it costs little."""

import asyncio
import itertools
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import httptools

from opserve_client._errors import error_from_reply
from opserve_client._transport import Request

_READ_BYTES = 1 << 20
_TICK_SECONDS = 0.1
_PATIENCE_SECONDS = 60  # The last replies are awaited for so long.


class Address(NamedTuple):
    scheme: str
    host: str
    port: int
    prefix: str


@dataclass
class Measurement:
    latencies: list[float] = field(default_factory=list)  # These are of the requests that succeeded.
    errors: int = 0
    first_error: str | None = None
    seconds: float = 0
    client_seconds: float = 0  # This is the CPU time of the client itself.

    def note_error(self, message: str) -> None:
        self.errors += 1
        self.first_error = self.first_error or message


def as_bytes(address: Address, api_key: str | None, request: Request) -> bytes:
    host = f"[{address.host}]" if ":" in address.host else address.host
    headers = {"host": f"{host}:{address.port}", **request.headers, "content-length": sum(map(len, request.parts))}
    if api_key:
        headers["authorization"] = f"Bearer {api_key.strip()}"
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"POST {address.prefix}{request.path} HTTP/1.1\r\n{lines}\r\n"
    return b"".join([head.encode(), *request.parts])


class _Caller(asyncio.BufferedProtocol):
    """One connection, which sends a request as soon as the last one is answered."""

    def __init__(self, requests: Iterator[bytes], measurement: Measurement, buffer: memoryview) -> None:
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._requests = requests
        self._measurement = measurement
        self._buffer = buffer
        self._parser = httptools.HttpResponseParser(self)
        self._refusal = b""
        self._sent_at: float | None = None
        self._until = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def start(self, until: float) -> None:
        self._until = until
        if not self.transport.is_closing():
            self._sent_at = time.perf_counter()
            self.transport.write(next(self._requests))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._parser.feed_data(self._buffer[:nbytes])

    def on_body(self, piece: bytes) -> None:
        if self._parser.get_status_code() != 200:
            self._refusal += piece

    def on_message_complete(self) -> None:
        now = time.perf_counter()
        status = self._parser.get_status_code()
        if status == 200 and self._sent_at is not None:
            self._measurement.latencies.append(now - self._sent_at)
        else:
            self._measurement.note_error(str(error_from_reply(status, self._refusal)))
            self._refusal = b""
        self._sent_at = None
        if now < self._until and self._parser.should_keep_alive():
            self.start(self._until)
        else:
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        if self._sent_at is not None:
            self._measurement.note_error("the connection ended before a reply")
        if not self.ended.done():
            self.ended.set_result(None)


async def measure(
    address: Address, requests: Sequence[bytes], concurrency: int, seconds: float, progress: Callable[[float], object]
) -> Measurement:
    """Keep so many requests under way for some time, and wait for the last. `progress` gets the share that is done."""
    loop = asyncio.get_running_loop()
    tls = ssl.create_default_context() if address.scheme == "https" else None
    measurement = Measurement()
    coming = itertools.cycle(requests)
    buffer = memoryview(bytearray(_READ_BYTES))  # Each read is parsed at once, so the callers can share this.

    async def connect() -> _Caller:
        caller = _Caller(coming, measurement, buffer)
        await loop.create_connection(lambda: caller, address.host, address.port, ssl=tls)
        return caller

    async def call(caller: _Caller) -> None:
        while True:
            caller.start(until)
            try:
                await asyncio.wait_for(asyncio.shield(caller.ended), until + _PATIENCE_SECONDS - time.perf_counter())
            except TimeoutError:
                caller.transport.abort()
                await caller.ended
            if time.perf_counter() >= until:
                return
            caller = await connect()  # A proxy ends a connection after some number of requests.

    callers = [await connect() for _ in range(concurrency)]
    cpu_started = time.process_time()
    started = time.perf_counter()
    until = started + seconds
    calling = asyncio.gather(*map(call, callers))
    while not calling.done():
        await asyncio.wait([calling], timeout=_TICK_SECONDS)
        progress(min((time.perf_counter() - started) / seconds, 1))
    await calling
    measurement.seconds = time.perf_counter() - started
    measurement.client_seconds = time.process_time() - cpu_started
    return measurement
