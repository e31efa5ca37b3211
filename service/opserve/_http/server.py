"""Listens for HTTP, and hands each request to the data plane."""

import asyncio
import ipaddress
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from opserve._dataplane.plane import DataPlane
from opserve._errors import StartupError
from opserve._http.call import HttpCall
from opserve._http.connection import Connection
from opserve._http.connections import Connections
from opserve._settings import Settings

_BACKLOG = 2048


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
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None


def _tls(settings: Settings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    except OSError as error:
        raise StartupError(f"cannot use --ssl-certfile and --ssl-keyfile, which must be PEM: {error}") from None
    return context


class HttpServer:
    """It takes its port when it is made, so that callers who come while the server starts wait rather than fail."""

    def __init__(self, settings: Settings) -> None:
        self._listener, self._tls = _listen(settings), _tls(settings)
        self._connections = Connections(settings.max_connections, settings.stall_seconds)
        host, port, *_ = self._listener.getsockname()
        self.address: tuple[str, int] = host, port
        self.host = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self._tls else 'http'}://{self.host}:{port}"

    @asynccontextmanager
    async def serving(self, plane: DataPlane) -> AsyncIterator[None]:
        connections = self._connections
        plane.metrics.readings["connections"] = connections.__len__

        def connect() -> Connection:
            return Connection(connections, lambda request: plane.serve(HttpCall(plane, connections, request)))

        server = await asyncio.get_running_loop().create_server(
            connect, sock=self._listener, ssl=self._tls, backlog=_BACKLOG
        )
        watching = asyncio.create_task(connections.watch())
        try:
            yield
        finally:
            server.close()
            watching.cancel()
        await connections.close_all()
