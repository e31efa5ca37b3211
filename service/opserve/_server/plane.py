"""The way of every request: its key, its admission, its context, and afterwards its metrics and its log line."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any, Protocol

from starlette.requests import Request

from opserve._runtime.budget import MemoryAccount
from opserve._runtime.context import OpenClient, RequestContext
from opserve._runtime.errors import OverloadedError, StartupError
from opserve._runtime.logs import RequestLog
from opserve._runtime.metrics import Metrics, exposition
from opserve._runtime.names import TABLE_PREFIX
from opserve._runtime.record import IN_TRANSIT, RequestRecord
from opserve._runtime.scheduler import Scheduler
from opserve._runtime.settings import Settings
from opserve._runtime.tracing import open_tracer
from opserve._server.access import Access
from opserve._server.compilers import Compilers
from opserve._server.endpoints import Endpoints
from opserve._server.model_control import ModelControl
from opserve._server.refusals import Refusal, refusal_for
from opserve._server.workers.group import WorkerGroup
from opserve._server.workers.owner import Owner
from opserve._server.workers.peers import Grant
from opserve._server.workers.shared import Worker
from opserve._storage.disk.epoch import EPOCH_HEADER
from opserve._storage.store import Store
from opserve._tables.local import LocalTables
from opserve._tables.tables import Tables
from opserve_kernels._api import NATIVE, UnsupportedError, backend_named, device_failure

_EXTENSIONS = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
]
_log = logging.getLogger("opserve")


class Call(Protocol):
    """One request, as a transport presents it. A record of the kind "probe" is answered even while stopping."""

    record: RequestRecord
    needs_key: bool

    @property
    def headers(self) -> Mapping[str, str]: ...

    @property
    def grant(self) -> Grant | None:
        """Return the caller's rights, if another worker has admitted the request already."""

    def as_request(self) -> Request: ...

    async def answer(self, context: RequestContext) -> None: ...

    async def refuse(self, refusal: Refusal) -> None: ...


def _open_backend(name: str) -> None:
    try:
        backend = backend_named(name)
    except UnsupportedError as error:
        raise StartupError(str(error)) from None
    if backend is not NATIVE:  # The event loop asks which kernels it has, and must not wait for their import.
        _ = backend.kernels


class DataPlane:
    def __init__(
        self, settings: Settings, make_tables: Callable[[Store], Tables] = LocalTables, worker: Worker | None = None
    ) -> None:
        _open_backend(settings.backend)
        self.settings = settings
        self.is_stopping = False
        self.in_flight = 0
        self.open_client: OpenClient | None = None  # The app sets this, since the client goes through its routes.
        self._request_log = RequestLog(settings)
        self._tracer = open_tracer(self._request_log.without_keys)
        self._compilers = Compilers()
        self._scheduler = Scheduler(settings.threads, settings.max_queued, self._compilers.submit)
        try:
            self._open(make_tables, worker)
        except BaseException:
            self._compilers.close()
            raise
        self._access = Access(settings)
        self._may_store = settings.ephemeral or settings.data is not None
        self._loaded = asyncio.Event()
        self._is_warm = False
        self._polling: asyncio.Task[None] | None = None
        self.metrics = self._new_metrics()
        self.workers = None
        if worker is not None:
            self.workers = WorkerGroup(worker, self.endpoints, self.models, self.metrics, self.reading_context)
        # This is set only in a worker that must forward to the owner.
        self.owner = Owner(self.workers) if self.workers and not self.workers.is_owner else None
        self.server_metadata = {
            "name": "opserve",
            "version": version("opserve"),
            "extensions": _EXTENSIONS,
            "instance": worker.shared.instance if worker else uuid.uuid4().hex,
        }

    def _open(self, make_tables: Callable[[Store], Tables], worker: Worker | None) -> None:
        settings = self.settings
        store = self._store = Store(settings, self._scheduler, worker.ledger if worker else None)
        self.epoch = store.folder.epoch if store.folder else None
        try:
            self.endpoints = Endpoints(settings, make_tables(store), self._scheduler)
        except BaseException:
            if store.folder:
                store.folder.close()
            raise
        self.models = ModelControl(self.endpoints, self._scheduler, keeps_stamps=bool(worker or settings.poll_seconds))

    def reading_context(self) -> RequestContext:
        return RequestContext(self._scheduler, RequestRecord(), MemoryAccount(self._store.budget), False, False)

    def _new_metrics(self) -> Metrics:
        store = self._store
        return Metrics(
            self.endpoints.repository.statistics,
            memory_budget_bytes=lambda: store.budget.limit,
            memory_used_bytes=lambda: store.budget.used_bytes,
            memory_request_bytes=lambda: store.budget.request_bytes,
            device_resident_bytes=lambda: store.device_copies.nbytes,
            device_copied_bytes_total=lambda: store.device_copies.copied_bytes,
            requests_in_flight=lambda: self.in_flight - (self.owner.in_flight if self.owner else 0),
            requests_queued=lambda: self._scheduler.queued,
        )

    @property
    def is_live(self) -> bool:
        """Return whether the server is of use. Only a restart brings a failed GPU back."""
        return self.owner.is_live if self.owner else device_failure() is None

    @property
    def is_ready(self) -> bool:
        if self.owner and self.owner.runs_everything and not self.owner.is_ready:
            return False
        has_started = self._is_warm and self.endpoints.repository.is_ready
        return self.is_live and has_started and not (self.is_stopping or self.endpoints.warmup.failed)

    async def serve(self, call: Call) -> None:
        record = call.record
        account = MemoryAccount(self._store.budget)
        is_counted = False
        bug = None
        tracer = self._tracer
        span = None
        try:
            may_write = await self._admit(call)
            if record.kind != "probe":
                if tracer is not None:  # A caller without a key cannot fill the collector.
                    span = tracer.start(record, call.headers, is_nested=call.grant is not None)
                self.in_flight += 1
                is_counted = True
                if not self._loaded.is_set():
                    await self._loaded.wait()
            context = RequestContext(self._scheduler, record, account, may_write, self._may_store)
            context.open_client = self.open_client
            await call.answer(context)
        except Exception as error:
            record.enter(IN_TRANSIT)
            refusal = refusal_for(error)
            record.code = refusal.code
            record.error = refusal.message
            if refusal.status == 500 and not record.is_forwarded:
                bug = error
            else:  # Its frames hold the request's memory, perhaps in a cycle, past the end of its account.
                error.__traceback__ = error.__context__ = None
            await call.refuse(refusal)
        finally:
            if is_counted:
                self.in_flight -= 1
            account.close()
        if not record.is_forwarded:
            self._report(record, bug)
        if tracer is not None and span is not None:
            tracer.finish(span, record)

    async def _admit(self, call: Call) -> bool:
        """Refuse a request, or return whether it may write."""
        if call.grant is not None:
            return call.grant.may_write
        may_write = await self._access.may_write(call.headers, call.record.client, call.needs_key, call.as_request)
        if self.epoch:
            self.epoch.admit(call.headers.get(EPOCH_HEADER))
        if self.is_stopping and call.record.kind != "probe":
            raise OverloadedError("the server is stopping")
        return may_write

    def _report(self, record: RequestRecord, bug: Exception | None) -> None:
        seconds = time.monotonic() - record.started
        self.metrics.count(record, seconds)
        if record.statistics is not None:
            record.count_as_inference(record.statistics)
        self._request_log.write(record, seconds, bug)

    async def may_write(self, name: str, version: str | None, parameters: list[str]) -> bool:
        """Return whether a request to a model could change a tensor or a table."""
        if self.owner and self.owner.runs_everything:
            return await self.owner.may_write(name, version, parameters)
        return self.endpoints.may_write(name, version, parameters)

    async def model_statistics(self, context: RequestContext, name: str | None, version: str | None) -> dict[str, Any]:
        statistics = await self.endpoints.model_statistics(context, name, version)
        if self.workers and not (name or "").startswith(TABLE_PREFIX):  # Only the owner runs a table's verbs.
            statistics = await self.workers.sum_statistics(statistics, name, version)
        return {"model_stats": statistics}

    async def exposition(self, context: RequestContext) -> bytes:
        if self.workers:
            return exposition(await self.workers.sum_metrics())
        return exposition([*self.metrics.collect(), *await self.endpoints.tables.metrics(context)])

    async def start(self) -> None:
        """Load the models, and compile what they and the tables need. Other requests than probes wait for the load."""
        settings = self.settings
        warmup = self.endpoints.warmup
        await self.models.load_all()
        self.endpoints.tables.start()
        self._loaded.set()
        if self._store.checkpointer:
            self._store.checkpointer.start()
        if settings.is_shard:  # Its fronts are waiting for it, and it runs few of the ops.
            warmup.run_soon(self.endpoints.table_rehearsals())
        else:
            await asyncio.gather(
                self._scheduler.in_background(self.endpoints.warm_new_pipelines),
                self._scheduler.in_background(partial(warmup.run, self.endpoints.table_rehearsals())),
            )
            if self.owner is None:  # The other workers find the owner's loops on disk.
                warmup.start_on_every_op()
        if settings.models and settings.poll_seconds and self.owner is None:
            self._polling = asyncio.create_task(self.models.keep_polling(settings.poll_seconds))
        self._is_warm = True

    async def drain(self) -> None:
        """Turn not ready, and wait for the accepted requests, for up to `drain_seconds`."""
        self.is_stopping = True
        if self._polling:
            self._polling.cancel()
        _log.info("stopping, with %d requests to finish", self.in_flight)
        deadline = time.monotonic() + self.settings.drain_seconds
        while self.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.02)

    async def close(self) -> None:
        await self.endpoints.tables.close()
        await asyncio.to_thread(self.endpoints.warmup.stop)
        await asyncio.to_thread(self._scheduler.close)
        if self._store.checkpointer:
            await self._store.checkpointer.stop()
        self._compilers.close()
        if self._tracer is not None:
            await asyncio.to_thread(self._tracer.close)
