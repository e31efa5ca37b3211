"""A serving process: it runs the app on uvicorn, and stops on a signal."""

import asyncio
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial

from opserve._api.app import App, serving_grpc
from opserve._api.listening import listen, tls_context, url_of
from opserve._api.server import HttpServer, run_event_loop
from opserve._cli.logs import start_logging
from opserve._cli.tuning import set_up_process
from opserve._runtime.settings import Settings
from opserve._server.plane import DataPlane
from opserve._server.workers.shared import Worker

_log = logging.getLogger("opserve")


def exit_at_once() -> None:
    """Exit without waiting. Acknowledged writes are on disk, so this is as safe as a crash."""
    logging.shutdown()
    os._exit(0)


def on_signals(handler: Callable[[], None], *numbers: int) -> None:
    for number in numbers:
        asyncio.get_running_loop().add_signal_handler(number, handler)


async def drain_or_exit(plane: DataPlane) -> None:
    """Finish the accepted requests. The process exits if stopping takes too long, even with the loop stuck."""

    def give_up() -> None:
        _log.warning("--drain-seconds have passed, so %d requests are dropped", plane.in_flight)
        exit_at_once()

    deadline = threading.Timer(plane.settings.drain_seconds, give_up)
    deadline.daemon = True
    deadline.start()
    await plane.drain()
    if plane.in_flight:
        deadline.join()


def build_app(settings: Settings, worker: Worker | None = None) -> tuple[App, AbstractAsyncContextManager[None]]:
    """Return the app, and what keeps it in touch with its cluster's shards, if it has any."""
    if settings.cluster is None:
        return App(settings, partial(DataPlane, worker=worker)), nullcontext()
    # Ray is optional, and one server starts sooner without these.
    from opserve._cli.shard import ShardActor
    from opserve._tables.cluster.front import ClusterTables
    from opserve._tables.cluster.membership import Membership

    membership = Membership(settings.cluster, ShardActor)
    new_plane = partial(DataPlane, make_tables=partial(ClusterTables, membership.shards), worker=worker)
    return App(settings, new_plane), membership.following()


async def _serve(app: App, shards: AbstractAsyncContextManager[None], listener: socket.socket) -> None:
    settings = app.settings
    url = url_of(listener, settings)
    http = HttpServer(app, settings)
    signalled = asyncio.Event()
    async with app.opened() as plane, http.serving([listener]), serving_grpc(plane):
        # A load cannot be interrupted, and a server that is not ready has nothing to drain.
        on_signals(exit_at_once, signal.SIGTERM, signal.SIGINT)
        plane.metrics.readings["connections"] = http.connections.__len__
        if settings.models:
            _log.info("loading the models, while %s answers health checks", url)
        async with shards:
            await plane.start()
            gc.freeze()  # Collections need not walk the libraries' objects, which would stall requests.
            on_signals(lambda: exit_at_once() if signalled.is_set() else signalled.set(), signal.SIGTERM, signal.SIGINT)
            _log.info("listening on %s", url)
            await signalled.wait()
            await drain_or_exit(plane)  # It goes on listening, so that probes see it turn not ready.


def run_alone(settings: Settings) -> None:
    start_logging(settings.log_format)
    listener = listen(settings)
    tls_context(settings)  # A wrong certificate is reported before anything slow is done.
    run_event_loop(_serve(*build_app(set_up_process(settings)), listener))
