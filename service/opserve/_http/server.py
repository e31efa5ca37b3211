"""Listens, runs the application on uvicorn, and stops it."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import threading
from functools import partial
from types import FrameType

import uvicorn

from opserve._core.service import Service
from opserve._errors import StartupError
from opserve._http.app import create_app
from opserve._http.connection import Connection
from opserve._http.connections import Connections
from opserve._http.exchange import Exchange
from opserve._observe.logs import start_logging
from opserve._settings import Settings

_log = logging.getLogger("opserve")
_CLOSING_SECONDS = 1  # for the last bytes of replies, and for clients that were refused


def _listen(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        may_be_open = settings.api_key or settings.read_key or settings.no_auth
        if not (may_be_open or ipaddress.ip_address(address[0]).is_loopback):
            raise StartupError(
                f"{settings.host} is not a loopback address, and anyone who reaches it could use the server;"
                " give it --api-key or --read-key, or pass --no-auth to allow that"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None


class _Server(uvicorn.Server):
    """After a signal it keeps listening, so that probes see it turn not ready, until what it accepted is done."""

    def __init__(self, settings: Settings) -> None:
        self._service, self._exchange = Service(settings), Exchange(settings)
        self._connections = Connections(settings.max_connections, settings.stall_seconds)
        self._gate = create_app(self._service, self._exchange, self._connections)
        self._deadline = threading.Timer(settings.drain_seconds, self._give_up)
        self._deadline.daemon = True
        config = uvicorn.Config(
            self._gate,
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        try:
            config.load()
        except OSError as error:
            raise StartupError(f"cannot use --ssl-certfile and --ssl-keyfile, which must be PEM: {error}") from None
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.start()
        self._watching = asyncio.create_task(self._connections.watch())
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._service.stopping:
            os._exit(0)
        self._service.stopping = True

    def _give_up(self) -> None:
        """As safe as a crash: an acknowledged write is on disk, and any other is whole or absent."""
        _log.warning("--drain-seconds have passed, so %d requests are dropped", self._gate.in_flight)
        logging.shutdown()
        os._exit(0)

    async def on_tick(self, counter: int) -> bool:
        if self._service.stopping and self._deadline.ident is None:
            _log.info("stopping, with %d requests to finish", self._gate.in_flight)
            self._deadline.start()
        return self._service.stopping and not self._gate.in_flight

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_CLOSING_SECONDS, self._connections.abort_all)
        await super().shutdown(sockets)
        self._exchange.close()
        self._service.stop()


def serve(settings: Settings) -> None:
    start_logging(settings.log_format)
    with _listen(settings) as listener:
        server = _Server(settings)
        host, port = listener.getsockname()[:2]
        scheme = "https" if settings.ssl_certfile else "http"
        _log.info("listening on %s://%s:%d", scheme, f"[{host}]" if ":" in host else host, port)
        gc.freeze()  # Collections need not walk the libraries' objects, which would stall requests.
        server.run([listener])
