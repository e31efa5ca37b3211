"""Runs an app on uvicorn, within an event loop whose signals and life cycle are somebody else's."""

import asyncio
import socket
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.loops.auto import auto_loop_factory

from opserve._api.connection import Connection
from opserve._api.connections import Connections
from opserve._api.listening import BACKLOG, tls_context
from opserve._runtime.settings import Settings


def run_event_loop(main: Coroutine[Any, Any, None]) -> None:
    """Run a coroutine on the event loop that uvicorn would choose."""
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(main)


class HttpServer:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.connections = Connections(settings.max_connections, settings.stall_seconds)
        protocol: Any = partial(Connection, self.connections)
        config = uvicorn.Config(
            app,
            http=protocol,
            ws="none",
            lifespan="off",  # Health checks are answered while the models load, which a lifespan would not allow.
            interface="asgi3",
            log_config=None,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=settings.keep_alive_seconds,
        )
        config.load()
        config.ssl = tls_context(settings)
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._new_connection = partial(protocol, config=config, server_state=self._server.server_state, app_state={})

    @asynccontextmanager
    async def serving(self, listeners: Sequence[socket.socket]) -> AsyncIterator[None]:
        server = self._server
        await server.on_tick(0)  # This sets the Date header, which `main_loop` then keeps current.
        await server.startup(list(listeners))
        upkeep = [asyncio.create_task(server.main_loop()), asyncio.create_task(self.connections.watch())]
        try:
            yield
        finally:
            for listening in server.servers:
                listening.close()
            for task in upkeep:
                task.cancel()
            await self.connections.close_all()
        await asyncio.gather(*server.server_state.tasks)

    async def adopt(self, accepted: socket.socket) -> None:
        """Serve a connection that another process has accepted."""
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(self._new_connection, accepted, ssl=self._server.config.ssl)
        except OSError:  # The caller has left, or speaks no TLS.
            accepted.close()
