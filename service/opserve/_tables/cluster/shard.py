"""A front's client for one shard. It tracks the shard's state, and reconnects after the shard restarts."""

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
READY = "ready"
STARTING = "starting"
RESTARTING = "restarting"
FAILED = "failed"
STOPPED = "stopped"
_WAIT_SECONDS = 3  # A request waits this long for a missing shard, so that a few retries outlast a restart.
_GIVE_UP_SECONDS = 60  # No request waits for a shard that has been missing for longer than this.
_RETRY_SECONDS = 0.1
_CALLERS_ERRORS = {each.code: each for each in (InvalidArgumentError, UnsupportedError, NotFoundError, ConflictError)}
_SHARDS_ERRORS = {each.code: each for each in (TooLargeError, StorageFullError, OverloadedError)}


def in_shards_terms(message: str) -> str:
    """Make a server's message name the flag that sets a shard's budget."""
    return message.replace("--max-memory-bytes", "--shard-memory-bytes")


class Address(NamedTuple):
    """Where a shard listens since its last start, and the epoch and the key that a request to it must carry."""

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
        self.number = number
        self.status = Status(STARTING)
        self.traffic = Traffic()
        self._links: Links | None = None
        self._missing_since: float | None = time.monotonic()
        self._changed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self._links is not None and self._missing_since is None

    def note(self, status: Status) -> None:
        """Record the status that `Membership` has seen, and wake the requests that are waiting for a change."""
        if status.address != self.status.address:
            if self._links:
                self._links.close()
            if status.address:
                self._links = status.address.connect()
                self._missing_since = None
            else:
                self._links = None
                self._mark_missing()
        self.status = status
        self._changed.set()
        self._changed = asyncio.Event()

    def _mark_missing(self) -> None:
        if self._missing_since is None:
            self._missing_since = time.monotonic()

    def absence(self, cause: object = None) -> OverloadedError:
        """Return the error for a request that needs this shard while it is unavailable."""
        state = self.status.state
        words = {READY: "cannot be reached", FAILED: "has failed"}.get(state, f"is {state}")
        message = f"shard {self.number} {words}"
        reason = self.status.problem or cause
        if reason:
            message += f": {reason}"
        return OverloadedError(message)

    def _refusal(self, body: memoryview) -> OpError:
        """Return a shard's error. If it is the caller's fault, it has the words that a single server would use."""
        refusal = parse_object(body)
        code = refusal["code"]
        if code in _CALLERS_ERRORS:
            return _CALLERS_ERRORS[code](refusal["error"])
        kind = _SHARDS_ERRORS.get(code, OverloadedError)
        return kind(f"shard {self.number}: {in_shards_terms(refusal['error'])}")

    async def _wait_before_retry(self, since: float, cause: object) -> None:
        until = min(since + _WAIT_SECONDS, (self._missing_since or math.inf) + _GIVE_UP_SECONDS)
        if time.monotonic() > until or self.status.state in (FAILED, STOPPED):
            raise self.absence(cause)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), _RETRY_SECONDS)

    async def wait_until_ready(self) -> None:
        since = time.monotonic()
        while self._links is None:
            await self._wait_before_retry(since, None)

    async def send(
        self,
        message: Message,
        context: RequestContext,
        receive: Receive[T],
        maybe_applied: set[int] | None = None,
    ) -> T:
        """Send a message, and let `receive` read the reply. Retrying is safe, since every write has an idempotency key.

        The shard's number is added to `maybe_applied` on sending, and removed if the shard refuses the only copy sent.
        """
        if maybe_applied is None:
            maybe_applied = set()
        since = None
        cause = None
        while True:
            links = self._links
            if links:
                try:
                    return await self._send_once(links, message, context, receive, maybe_applied)
                except OSError as error:
                    self.traffic.failures += 1
                    if links is self._links:
                        self._mark_missing()
                    cause = str(error) or "no answer"
            if since is None:
                since = time.monotonic()
            await self._wait_before_retry(since, cause)

    async def _send_once(
        self, links: Links, message: Message, context: RequestContext, receive: Receive[T], maybe_applied: set[int]
    ) -> T:
        link = await links.take()
        is_first_copy = self.number not in maybe_applied
        maybe_applied.add(self.number)
        try:
            parts = [links.head_of(message, context.record), *message.parts]
            head = await link.send(parts)
            self._missing_since = None
            if not message.is_monitoring:
                self.traffic.sent += sum(map(len, parts))
                self.traffic.received += head.length
            if head.status == 200:
                return await receive(links, link, head)
            body = await link.fill(memoryview(bytearray(head.length)))
            refusal = self._refusal(body)
        except BaseException:
            links.discard(link)
            raise
        links.give_back(link)
        if is_first_copy and head.status != 500:
            maybe_applied.remove(self.number)
        raise refusal

    async def ask(self, message: Message, context: RequestContext, maybe_applied: set[int] | None = None) -> Answer:
        async def receive(links: Links, link: Link, head: Head) -> Answer:
            context.account.charge(head.length, "a shard's answer")
            body = await link.fill(aligned_buffer(head.length, head.header_length or 0))
            links.give_back(link)
            if not message.is_monitoring:
                self.traffic.seconds.add(time.monotonic() - started)
            return Answer(body, head.header_length)

        started = time.monotonic()
        try:
            return await self.send(message, context, receive, maybe_applied)
        finally:
            context.record.note_part("shard", str(self.number), started)
