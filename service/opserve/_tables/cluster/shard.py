"""One shard as a front sees it: its state, and the sending of a message to whichever life of it is serving."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

from opserve._runtime.context import RequestContext
from opserve._runtime.errors import ConflictError, NotFoundError, OverloadedError, StorageFullError
from opserve._runtime.link import Head, Link, Links, Message
from opserve._runtime.statistics import Histogram
from opserve._storage.disk.epoch import EPOCH_HEADER
from opserve_client._wire.json_data import parse_object
from opserve_client._wire.messages import read_message
from opserve_client._wire.tensors import aligned_buffer
from opserve_kernels._api import Array, InvalidArgumentError, OpError, TooLargeError, UnsupportedError

T = TypeVar("T")
Receive: TypeAlias = Callable[[Links, Link, Head], Awaitable[T]]
READY, STARTING, RESTARTING, FAILED, STOPPED = "ready", "starting", "restarting", "failed", "stopped"
_PATIENCE_SECONDS = 3  # A request waits this long for a missing shard, so that a few retries outlast a restart.
_HOPE_SECONDS = 60  # Nothing waits for a shard that has been missing for longer.
_RETRY_SECONDS = 0.1
_CALLERS_ERRORS = {each.code: each for each in (InvalidArgumentError, UnsupportedError, NotFoundError, ConflictError)}
_SHARDS_ERRORS = {each.code: each for each in (TooLargeError, StorageFullError, OverloadedError)}


def in_shards_terms(message: str) -> str:
    """Make a server's message name the flag that sets a shard's budget."""
    return message.replace("--max-memory-bytes", "--shard-memory-bytes")


class Address(NamedTuple):
    """Where a shard listens since its last start, and what it asks of its callers."""

    host: str
    port: int
    epoch: int
    key: str

    def connect(self) -> Links:
        return Links(self.host, self.port, {"authorization": f"Bearer {self.key}", EPOCH_HEADER: self.epoch})


class Status(NamedTuple):
    state: str
    node: str | None = None
    pid: int | None = None
    address: Address | None = None  # A shard has one only while it is ready.
    problem: str | None = None


class Answer(NamedTuple):
    body: memoryview
    header_length: int | None

    def read(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the JSON, and the tensors as views."""
        return read_message(self.body, self.header_length, "outputs")


@dataclass(slots=True)
class Traffic:
    seconds: Histogram = field(default_factory=Histogram)
    failures: int = 0
    sent: int = 0
    received: int = 0


class Shard:
    def __init__(self, number: int) -> None:
        self.number, self.status, self.traffic = number, Status(STARTING), Traffic()
        self._links: Links | None = None
        self._missing_since: float | None = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self._links is not None and self._missing_since is None

    def note(self, status: Status) -> None:
        """Take the news from whatever watches the shard."""
        if status.address != self.status.address:
            if self._links:
                self._links.close()
            self._links = status.address.connect() if status.address else None
            self._missing_since = None if status.address else self._missing_since or time.monotonic()
        self.status, changed, self._changed = status, self._changed, asyncio.Event()
        changed.set()

    def absence(self, cause: object = None) -> OverloadedError:
        state, *_, problem = self.status
        words = {READY: "cannot be reached", FAILED: "has failed"}.get(state, f"is {state}")
        return OverloadedError(f"shard {self.number} {words}" + (f": {why}" if (why := problem or cause) else ""))

    def _refusal(self, body: memoryview) -> OpError:
        """Return a shard's error. One that is the caller's own fault reads as one server would have put it."""
        refusal = parse_object(body)
        if kind := _CALLERS_ERRORS.get(refusal["code"]):
            return kind(refusal["error"])
        cause = in_shards_terms(refusal["error"])
        return _SHARDS_ERRORS.get(refusal["code"], OverloadedError)(f"shard {self.number}: {cause}")

    async def _wait_for_news(self, since: float, cause: object) -> None:
        until = min(since + _PATIENCE_SECONDS, (self._missing_since or math.inf) + _HOPE_SECONDS)
        if time.monotonic() > until or self.status.state in (FAILED, STOPPED):
            raise self.absence(cause)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _RETRY_SECONDS)

    async def wait_until_ready(self) -> None:
        since = time.monotonic()
        while self._links is None:
            await self._wait_for_news(since, None)

    async def send(
        self,
        message: Message,
        context: RequestContext,
        receive: Receive[T],
        unsure: set[int] | None = None,
    ) -> T:
        """Send a message until it has a reply, which is safe since every write has a key. `receive` gets the link.

        From the sending on, `unsure` has this shard's number, unless the shard has refused the one copy that it got.
        """
        since, cause, unsure = None, None, set() if unsure is None else unsure
        while True:
            if links := self._links:
                try:
                    return await self._send_once(links, message, context, receive, unsure)
                except OSError as error:
                    self.traffic.failures += 1
                    if links is self._links:
                        self._missing_since = self._missing_since or time.monotonic()
                    cause = str(error) or "no answer"
            await self._wait_for_news(since := since or time.monotonic(), cause)

    async def _send_once(
        self, links: Links, message: Message, context: RequestContext, receive: Receive[T], unsure: set[int]
    ) -> T:
        link, is_first_copy = await links.take(), self.number not in unsure
        unsure.add(self.number)
        try:
            head = await link.send(parts := [links.head_of(message, context.record.id), *message.parts])
            self._missing_since = None
            self.traffic.sent += sum(map(len, parts))
            self.traffic.received += head.length
            if head.status == 200:
                return await receive(links, link, head)
            refusal = self._refusal(await link.fill(memoryview(bytearray(head.length))))
        except BaseException:
            links.discard(link)
            raise
        links.give_back(link)
        if is_first_copy and head.status != 500:
            unsure.remove(self.number)
        raise refusal

    async def ask(self, message: Message, context: RequestContext, unsure: set[int] | None = None) -> Answer:
        async def receive(links: Links, link: Link, head: Head) -> Answer:
            context.account.charge(head.length, "a shard's answer")
            body = await link.fill(aligned_buffer(head.length, head.header_length or 0))
            links.give_back(link)
            self.traffic.seconds.add(time.monotonic() - started)
            return Answer(body, head.header_length)

        started = time.monotonic()
        return await self.send(message, context, receive, unsure)
