"""The way of every request: its key, its admission, its context, and afterwards its metrics and its log line."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol, TypeVar

from threadpoolctl import threadpool_limits

from opserve._core.classification import classified
from opserve._core.context import LONG_TEXT_BYTES, RequestContext
from opserve._core.messages import Reply, Request
from opserve._dataplane.compilers import Compilers
from opserve._dataplane.endpoints import Endpoints, Handler
from opserve._dataplane.keys import Authenticator
from opserve._dataplane.refusals import Refusal, refusal_for
from opserve._disk.epoch import EPOCH_HEADER
from opserve._errors import OverloadedError, StartupError
from opserve._observe.logs import RequestLog
from opserve._observe.metrics import Metrics
from opserve._observe.record import COMPUTING, DECODING, ENCODING, IN_TRANSIT, RequestRecord
from opserve._repository.polling import Poller
from opserve._scheduler.scheduler import Scheduler
from opserve._settings import Settings
from opserve._store.budget import MemoryAccount
from opserve._store.malloc import tune_malloc
from opserve._store.store import Store
from opserve._tables.local import LocalTables
from opserve._tables.tables import Tables
from opserve_kernels._api import (
    UnsupportedError,
    backend_named,
    device_failure,
    set_thread_count,
    spinning_thread_count,
)
from opserve_kernels._api.compiling import compile_with

T = TypeVar("T")
_log = logging.getLogger("opserve")


class Call(Protocol):
    """One request, as a transport presents it. A record of the kind "probe" is answered even while stopping."""

    record: RequestRecord
    headers: Mapping[str, str]
    needs_key: bool

    async def answer(self, context: RequestContext) -> None: ...

    async def refuse(self, refusal: Refusal) -> None: ...


def _encode_classes(encode: Callable[[Reply], T], counts: Mapping[str, int], reply: Reply) -> T:
    return encode(classified(reply, counts))


async def exchange(
    context: RequestContext, decode: Callable[[], tuple[Request, Callable[[Reply], T]]], handle: Handler
) -> T:
    """Decode, handle and encode a request. `decode` also returns the function that encodes the reply."""
    record = context.record
    try:
        record.enter(DECODING)
        request, encode = await context.compute(decode)
        if request.class_counts:
            encode = partial(_encode_classes, encode, request.class_counts)
        request.check_encodable, context.may_use_loop = encode, request.text_bytes <= LONG_TEXT_BYTES
        record.enter(COMPUTING)
        reply = await handle(request, context)
        context.deadline, context.may_use_loop = None, request.text_bytes <= LONG_TEXT_BYTES
        record.enter(ENCODING)
        return await context.compute(partial(encode, reply))
    finally:
        record.enter(IN_TRANSIT)


class DataPlane:
    def __init__(self, settings: Settings, make_tables: Callable[[Store], Tables] = LocalTables) -> None:
        tune_malloc()
        compile_with(Compilers().submit)
        set_thread_count(settings.threads)
        threadpool_limits(spinning_thread_count())  # NumPy's matmul would otherwise use every core of the host.
        try:
            backend_named(settings.backend)
        except UnsupportedError as error:
            raise StartupError(str(error)) from None
        self.settings, self.is_stopping, self._in_flight = settings, False, 0
        self._scheduler = Scheduler(settings.threads, settings.max_queued)
        self._store = store = Store(settings, self._scheduler)
        self.epoch = store.folder.epoch if store.folder else None
        self.endpoints = Endpoints(settings, make_tables(store))
        self._authenticator, self._request_log = Authenticator(settings), RequestLog(settings)
        self._warmup, self._loaded = self.endpoints.warmup, asyncio.Event()
        self._is_warm = False
        self._polling: asyncio.Task[None] | None = None
        self.metrics = Metrics(
            self.endpoints.repository.statistics,
            memory_budget_bytes=lambda: store.budget.limit,
            memory_used_bytes=lambda: store.budget.used_bytes,
            memory_request_bytes=lambda: store.budget.request_bytes,
            device_resident_bytes=lambda: store.device_copies.nbytes,
            device_copied_bytes_total=lambda: store.device_copies.copied_bytes,
            requests_in_flight=lambda: self._in_flight,
            requests_queued=lambda: self._scheduler.queued,
        )

    @property
    def is_live(self) -> bool:
        """Return whether the process is of use. Only a restart brings a failed GPU back."""
        return device_failure() is None

    @property
    def is_ready(self) -> bool:
        has_started = self._is_warm and self.endpoints.repository.is_ready
        return self.is_live and has_started and not (self.is_stopping or self._warmup.failed)

    async def serve(self, call: Call) -> None:
        record, account, bug, accepted = call.record, MemoryAccount(self._store.budget), None, False
        try:
            may_write = self._authenticator.check(call.headers, call.needs_key)
            if self.epoch:
                self.epoch.admit(call.headers.get(EPOCH_HEADER))
            if self.is_stopping and record.kind != "probe":
                raise OverloadedError("the server is stopping")
            accepted = record.kind != "probe"
            self._in_flight += accepted
            if accepted and not self._loaded.is_set():
                await self._loaded.wait()
            await call.answer(RequestContext(self._scheduler, record, account, may_write))
        except Exception as error:
            status, record.code, record.error = refusal = refusal_for(error)
            if status == 500:
                bug = error
            else:  # Its frames hold the request's memory, perhaps in a cycle, past the end of its account.
                error.__traceback__ = error.__context__ = None
            await call.refuse(refusal)
        finally:
            self._in_flight -= accepted
            account.close()
        seconds = time.monotonic() - record.started
        self.metrics.count(record, seconds)
        if record.statistics is not None:
            record.count_as_inference(record.statistics)
        self._request_log.write(record, seconds, bug)

    async def start(self) -> None:
        """Load the models, and compile what they and the tables need. Other requests than probes wait for the load."""
        settings, repository = self.settings, self.endpoints.repository
        if settings.models and settings.poll_seconds:
            poller = await asyncio.to_thread(Poller, repository, settings.models.absolute())
            self.endpoints.poller = poller
            self._polling = asyncio.create_task(self._keep_polling(poller))
        await asyncio.to_thread(repository.load_all)
        self._loaded.set()
        if self._store.checkpointer:
            self._store.checkpointer.start()
        if settings.is_shard:  # Its fronts are waiting for it, and it runs few of the ops.
            self._warmup.run_soon(self.endpoints.table_rehearsals())
        else:
            await asyncio.gather(
                asyncio.to_thread(self.endpoints.warm_new_pipelines),
                asyncio.to_thread(self._warmup.run, self.endpoints.table_rehearsals()),
            )
            self._warmup.start_on_every_op()
        self._is_warm = True

    async def _keep_polling(self, poller: Poller) -> None:
        await self._loaded.wait()
        while True:
            await asyncio.sleep(self.settings.poll_seconds)
            try:
                await asyncio.to_thread(poller.poll)
                await asyncio.to_thread(self.endpoints.warm_new_pipelines)
            except OSError as error:  # The folder changed while it was being read.
                _log.warning("the models folder could not be read, and will be tried again: %r", error)

    async def drain(self) -> None:
        """Turn not ready, and wait for the accepted requests. The process exits if stopping takes too long."""
        self.is_stopping = True
        if self._polling:
            self._polling.cancel()
        _log.info("stopping, with %d requests to finish", self._in_flight)
        deadline = threading.Timer(self.settings.drain_seconds, self._give_up)
        deadline.daemon = True
        deadline.start()
        while self._in_flight:
            await asyncio.sleep(0.02)

    def _give_up(self) -> None:
        """Exit without waiting. Acknowledged writes are on disk, so this is as safe as a crash."""
        _log.warning("--drain-seconds have passed, so %d requests are dropped", self._in_flight)
        logging.shutdown()
        os._exit(0)

    async def stop(self) -> None:
        self._warmup.stop()
        if self._store.checkpointer:
            await self._store.checkpointer.stop()
        self._scheduler.close()
