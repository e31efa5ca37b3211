"""The server's process: it starts the data plane and its transports, and stops them on a signal."""

import asyncio
import gc
import os
import signal

from opserve._dataplane.plane import DataPlane
from opserve._http.server import HttpServer
from opserve._observe.logs import start_logging
from opserve._settings import Settings

try:
    from uvloop import new_event_loop
except ImportError:
    from asyncio import new_event_loop  # type: ignore[assignment]


async def _serve_until_signalled(plane: DataPlane, http: HttpServer) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: os._exit(0) if signalled.is_set() else signalled.set()
        )
    async with http.serving(plane):
        plane.start()
        await signalled.wait()
        await plane.drain()  # It goes on listening, so that probes see it turn not ready.
    await plane.stop()


def run_server(settings: Settings) -> None:
    start_logging(settings.log_format)
    http, plane = HttpServer(settings), DataPlane(settings)
    gc.freeze()  # Collections need not walk the libraries' objects, which would stall requests.
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        runner.run(_serve_until_signalled(plane, http))
