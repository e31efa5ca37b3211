"""The owner, as another worker sees it: which requests it must answer, and the way to it."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from opserve._pipelines.definition import unchecked_steps
from opserve._pipelines.saved import SavedPipeline
from opserve._runtime.context import RequestContext
from opserve._runtime.errors import IncompleteError, OverloadedError
from opserve._runtime.link import Head, Link, Message
from opserve._runtime.names import OP_MODEL_PREFIX, TABLE_PREFIX
from opserve._server.workers.group import WorkerGroup
from opserve._server.workers.peers import Grant, raise_if_refused, read_body
from opserve._server.workers.shared import OWNER, State
from opserve_kernels._api import BACKENDS, OpError

_AWAY = "the worker that owns the tensors and tables is restarting"


def _is_gpu(backend: str) -> bool:
    named = BACKENDS.get(backend.strip().lower())
    return named is not None and named.device_module is not None


class Owner:
    def __init__(self, group: WorkerGroup) -> None:
        self.runs_everything = group.shared.has_gpu
        self.in_flight = 0  # The owner counts these as its own.
        self._group = group
        self._links = group.peers.links[OWNER]

    @property
    def is_live(self) -> bool:
        return not self._group.shared.owner_health[0]

    @property
    def is_ready(self) -> bool:
        shared = self._group.shared
        return shared.states[OWNER] == State.READY and bool(shared.owner_health[1])

    def has_tables_of(self, model: str | None) -> bool:
        """Return whether a model's name is that of a table's verb."""
        return model is not None and model.startswith(TABLE_PREFIX)

    def is_needed(self, model: str | None, version: str | None = None, parameters: Mapping[str, Any] = {}) -> bool:
        """Return whether a request names a writable tensor, a table or a GPU, by itself or through a pipeline."""
        if self.runs_everything or self._is_named_in(parameters):
            return True
        document = parameters.get("pipeline")
        if isinstance(document, str):
            return True
        outputs = document.get("outputs") if isinstance(document, dict) else None
        if isinstance(outputs, dict) and self._names_writable_tensor(outputs.values()):
            return True
        seen: set[SavedPipeline] = set()
        for step in unchecked_steps(document):
            if step.get("table") is not None or self._is_named_in(step["args"]):
                return True
            step_version = None if step.get("version") is None else str(step["version"])
            if self._is_needed_by_model(step.get("model"), step_version, seen):
                return True
        return self._is_needed_by_model(model, version, seen)

    def _names_writable_tensor(self, values: Iterable[Any]) -> bool:
        """Every worker maps the read-only files, so only another name counts."""
        files = self._group.endpoints.store.files
        names = [value[1:] for value in values if isinstance(value, str) and value.startswith("@")]
        return any(name not in files or name in self._group.hidden_files for name in names)

    def _is_named_in(self, arguments: Mapping[str, Any]) -> bool:
        backend = arguments.get("backend")
        if arguments.get("out") or (isinstance(backend, str) and _is_gpu(backend)):
            return True
        return self._names_writable_tensor(arguments.values())

    def _is_needed_by_model(self, name: object, version: str | None, seen: set[SavedPipeline]) -> bool:
        if not isinstance(name, str) or name.startswith(OP_MODEL_PREFIX):
            return False
        if self.has_tables_of(name):
            return True
        model = None
        with suppress(OpError):  # This worker can say as well that there is no such model.
            _, model = self._group.endpoints.repository.find(name, version)
        if not isinstance(model, SavedPipeline) or model in seen:
            return False
        seen.add(model)
        if self._names_writable_tensor(model.definition.outputs.values()):
            return True
        for step in model.definition.steps:
            if step.table is not None or self._is_named_in(step.args):
                return True
            if self._is_needed_by_model(step.model, step.version, seen):
                return True
        return False

    def _check_present(self) -> None:
        if self._group.shared.states[OWNER] != State.READY:
            raise OverloadedError(_AWAY)

    @asynccontextmanager
    async def request(self, message: Message, context: RequestContext) -> AsyncIterator[tuple[Link, Head]]:
        """Send a caller's request, and give the head of the reply. The block must read the rest, or abort the link."""
        self._check_present()
        record = context.record
        grant = Grant(context.may_write, record.client)
        message = message._replace(headers={**message.headers, **grant.as_headers()})
        try:
            link = await self._links.take()
        except OSError:
            raise OverloadedError(_AWAY) from None
        record.is_forwarded = True
        self.in_flight += 1
        try:
            # If the caller leaves, the link is closed, which tells the owner.
            sending = asyncio.create_task(link.send([self._links.head_of(message, record), *message.parts]))
            yield link, await context.wait(sending)
        except OSError:
            self._links.discard(link)
            record.is_forwarded = False
            if message.method in ("GET", "HEAD") or not context.may_write:
                raise OverloadedError(_AWAY) from None
            raise IncompleteError(
                f"{_AWAY}, and may have made this request's write; send it again, with the same Idempotency-Key"
            ) from None
        except BaseException:
            self._links.discard(link)
            raise
        else:
            self._links.give_back(link)
        finally:
            self.in_flight -= 1

    async def fetch(self, message: Message, context: RequestContext) -> bytes:
        """Send a caller's request, and return the body of the reply or raise its refusal."""
        async with self.request(message, context) as (link, head):
            context.account.charge(2 * head.length)
            body = await read_body(link, head)
        raise_if_refused(head, body)
        return bytes(body)

    async def may_write(self, name: str, version: str | None, parameters: list[str]) -> bool:
        self._check_present()
        try:
            return bool(await self._group.peers.call(OWNER, "may_write", name=name, version=version, given=parameters))
        except OSError:
            raise OverloadedError(_AWAY) from None
