"""One of several serving processes. Its parent accepts the connections, and hands them over."""

import asyncio
import ctypes
import gc
import logging
import math
import os
import signal
import socket
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

from opserve._api.app import App, serving_grpc
from opserve._api.peer_app import PeerApp
from opserve._api.server import HttpServer, run_event_loop
from opserve._cli.logs import start_logging
from opserve._cli.process import build_app, drain_or_exit, exit_at_once, on_signals
from opserve._cli.tuning import set_up_process
from opserve._runtime.errors import StartupError
from opserve._runtime.settings import Settings
from opserve._server.plane import DataPlane
from opserve._server.workers.shared import OWNER, State, Worker
from opserve_kernels._api import NATIVE

_SET_PARENT_DEATH_SIGNAL = 1  # This is from linux/prctl.h.
_HEALTH_SECONDS = 0.1
_A_DAY = 86_400
_log = logging.getLogger("opserve")


class Inheritance(NamedTuple):
    """What a worker gets from its parent."""

    worker: Worker
    parent_pid: int
    channel: socket.socket  # Accepted connections come over this.
    grpc_port: int | None


def _own_settings(whole: Settings, worker: Worker) -> Settings:
    """Return a worker's share of the server's settings. The memory budget is shared as it is used."""
    is_owner = worker.number == OWNER
    has_gpu = worker.shared.has_gpu
    threads = (whole.threads + whole.workers - 1 - worker.number) // whole.workers
    settings = replace(
        whole,
        threads=whole.threads if has_gpu and is_owner else max(threads, 1),
        max_connections=math.ceil(whole.max_connections / whole.workers),
        max_queued=whole.max_queued if is_owner else math.ceil(whole.max_queued / whole.workers),
    )
    if is_owner:
        return settings
    settings = replace(settings, data=None, cluster=None)
    return replace(settings, backend=NATIVE.name, models=None, model_name=None) if has_gpu else settings


def _take_connections(channel: socket.socket, http: HttpServer) -> None:
    handshakes: set[asyncio.Task[None]] = set()  # The event loop keeps only a weak reference.

    def take() -> None:
        _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        for descriptor in descriptors:
            task = asyncio.create_task(http.adopt(socket.socket(fileno=descriptor)))
            handshakes.add(task)
            task.add_done_callback(handshakes.remove)

    asyncio.get_running_loop().add_reader(channel, take)


async def _publish_health(plane: DataPlane, worker: Worker) -> None:
    while True:
        worker.shared.owner_health[0] = not plane.is_live
        worker.shared.owner_health[1] = plane.is_ready
        await asyncio.sleep(_HEALTH_SECONDS)


async def _serve(app: App, shards: AbstractAsyncContextManager[None], inherited: Inheritance) -> None:
    worker = inherited.worker
    shared = worker.shared
    http = HttpServer(app, app.settings)
    # The worker that has a caller's connection applies the limits, and the private port has none of its own.
    unlimited = replace(
        app.settings, max_connections=sys.maxsize, stall_seconds=_A_DAY, keep_alive_seconds=_A_DAY, ssl_certfile=None
    )
    async with AsyncExitStack() as stack:
        plane = await stack.enter_async_context(app.opened())
        assert plane.workers is not None
        on_signals(exit_at_once, signal.SIGTERM)
        plane.metrics.readings["connections"] = http.connections.__len__
        private = HttpServer(PeerApp(plane, shared.key), unlimited)
        await stack.enter_async_context(private.serving([shared.listeners[worker.number].dup()]))
        await stack.enter_async_context(http.serving([]))
        _take_connections(inherited.channel, http)
        shared.states[worker.number] = State.LOADING
        await stack.enter_async_context(shards)
        await plane.start()
        gc.freeze()
        if worker.number == OWNER:
            stack.callback(asyncio.create_task(_publish_health(plane, worker)).cancel)
        await plane.workers.join()
        signalled = asyncio.Event()
        on_signals(signalled.set, signal.SIGTERM)
        await stack.enter_async_context(serving_grpc(plane, inherited.grpc_port))
        shared.is_serving[worker.number] = True
        _log.info("worker %d is serving", worker.number)
        await signalled.wait()
        await drain_or_exit(plane)
        while worker.number == OWNER and shared.ready_workers() != [
            OWNER
        ]:  # They may still forward what they accepted.
            await asyncio.sleep(0.02)
        shared.is_serving[worker.number] = False


def run_worker(whole: Settings, inherited: Inheritance) -> None:
    """This is the whole life of a process that has just been forked."""
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() != inherited.parent_pid:
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends this to all, and the parent acts on it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    start_logging(whole.log_format)
    try:
        settings = set_up_process(_own_settings(whole, inherited.worker))
        run_event_loop(_serve(*build_app(settings, inherited.worker), inherited))
    except StartupError as error:
        _log.error("worker %d cannot start: %s", inherited.worker.number, error)
        sys.exit(1)
    finally:
        logging.shutdown()
