"""The server's process: it starts the data plane and its transports, and stops them on a signal."""

import asyncio
import gc
import logging
import os
import signal
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from functools import partial

from opserve._dataplane.plane import DataPlane
from opserve._http.server import HttpServer
from opserve._observe.logs import start_logging
from opserve._settings import Settings

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]

_log = logging.getLogger("opserve")


def _exit_at_once() -> None:
    logging.shutdown()
    os._exit(0)


def _on_signals(handler: Callable[[], None]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, handler)


async def _serve_until_signalled(plane: DataPlane, http: HttpServer, shards: AbstractAsyncContextManager[None]) -> None:
    signalled, settings = asyncio.Event(), plane.settings
    _on_signals(_exit_at_once)  # A load cannot be interrupted, and a server that is not ready has nothing to drain.
    async with AsyncExitStack() as transports:
        await transports.enter_async_context(http.serving(plane))
        if settings.grpc_port is not None:
            from opserve._grpc.server import serving  # Importing grpcio is slow.

            port = await transports.enter_async_context(serving(plane, http.host))
            _log.info("gRPC is on %s:%d", http.host, port)
        if settings.models:
            _log.info("loading the models, while %s answers health checks", http.url)
        await transports.enter_async_context(shards)
        await plane.start()
        gc.freeze()  # Collections need not walk the libraries' objects, which would stall requests.
        _on_signals(lambda: _exit_at_once() if signalled.is_set() else signalled.set())
        _log.info("listening on %s", http.url)
        await signalled.wait()
        await plane.drain()  # It goes on listening, so that probes see it turn not ready.
    await plane.stop()


def run_server(settings: Settings) -> None:
    start_logging(settings.log_format)
    http = HttpServer(settings)
    shards: AbstractAsyncContextManager[None] = nullcontext()
    if settings.cluster is None:
        plane = DataPlane(settings)
    else:
        # Ray is optional, and one server starts sooner without these.
        from opserve._cluster.front import ClusterTables
        from opserve._ray.membership import Membership

        membership = Membership(settings.cluster)
        plane, shards = DataPlane(settings, partial(ClusterTables, membership.shards)), membership.following()
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve_until_signalled(plane, http, shards))
