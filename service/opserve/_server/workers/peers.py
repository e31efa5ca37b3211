"""How one worker calls another: over HTTP, on a private port of loopback, with a key that only they have."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from opserve._runtime.link import Head, Link, Links, Message
from opserve._runtime.record import RequestRecord
from opserve._server.refusals import Refusal, RefusedError
from opserve._server.workers.shared import Shared

ACTION_PATH = "/workers/actions"
GRPC_PATH = "/workers/grpc"
KEY_HEADER = "opserve-worker-key"
STREAMED_HEADER = "opserve-streamed"
_RIGHTS_HEADER = "opserve-rights"
_CLIENT_HEADER = "opserve-client"


class Grant(NamedTuple):
    """What the worker that admitted a request found out about its caller."""

    may_write: bool
    client: str | None

    def as_headers(self) -> dict[str, str]:
        return {_RIGHTS_HEADER: "write" if self.may_write else "read", _CLIENT_HEADER: self.client or ""}

    @classmethod
    def from_headers(cls, headers: Mapping[bytes, bytes]) -> "Grant":
        client = headers.get(_CLIENT_HEADER.encode(), b"").decode()
        return cls(headers.get(_RIGHTS_HEADER.encode()) == b"write", client or None)


async def read_body(link: Link, head: Head) -> memoryview:
    return await link.fill(memoryview(bytearray(head.length)))


def raise_if_refused(head: Head, body: memoryview) -> None:
    if head.status != 200:
        error = json.loads(bytes(body))
        raise RefusedError(Refusal(head.status, error["code"], error["error"]))


class Peers:
    def __init__(self, shared: Shared) -> None:
        addresses = [listener.getsockname() for listener in shared.listeners]
        self.links = [Links(host, port, {KEY_HEADER: shared.key}) for host, port in addresses]

    async def call(self, number: int, action: str, **arguments: Any) -> Any:
        """Run one of `WorkerGroup.actions` in a worker. If that worker dies, this raises an OSError."""
        links = self.links[number]
        message = Message("POST", f"{ACTION_PATH}/{action}", [json.dumps(arguments).encode()])
        link = await links.take()
        try:
            head = await link.send([links.head_of(message, RequestRecord(action)), *message.parts])
            body = await read_body(link, head)
        except BaseException:
            links.discard(link)
            raise
        links.give_back(link)
        raise_if_refused(head, body)
        return json.loads(bytes(body))
