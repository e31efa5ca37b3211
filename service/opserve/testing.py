"""A server within the test's own process."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from opserve._api.app import App, serving_grpc
from opserve._api.listening import listen, url_of
from opserve._api.server import HttpServer, run_event_loop
from opserve._server.flags import isolated_settings
from opserve_client import Client

__all__ = ["serve"]


async def _serve(app: App, started: Future[str], stopping: Future[None]) -> None:
    with listen(app.settings) as listener:
        url = url_of(listener, app.settings)
        http = HttpServer(app, app.settings)
        async with app.opened() as plane, http.serving([listener]), serving_grpc(plane):
            plane.metrics.readings["connections"] = http.connections.__len__
            await plane.start()
            started.set_result(url)
            await asyncio.wrap_future(stopping)
            await plane.drain()


@contextmanager
def serve(**flags: Any) -> Iterator[Client]:
    """Run a server on a free port of loopback, and give a client of it: `with serve(models="models") as client`.

    `flags` are those of `opserve serve`. Its variables are not read, so a test never opens a real data folder.
    """
    app = App(isolated_settings(flags))
    started: Future[str] = Future()
    stopping: Future[None] = Future()
    ended: Future[None] = Future()

    def run() -> None:
        try:
            run_event_loop(_serve(app, started, stopping))
        except BaseException as error:
            (ended if started.done() else started).set_exception(error)
        else:
            ended.set_result(None)

    threading.Thread(target=run, name="opserve-server", daemon=True).start()
    url = started.result()
    try:
        with Client(url, api_key=app.settings.api_key or app.settings.read_key) as client:
            yield client
    finally:
        stopping.set_result(None)
        ended.result()
