"""Binds the server's address, unless that would open it to anyone."""

import ipaddress
import socket
import ssl
from typing import Any

from opserve._runtime.errors import StartupError
from opserve._runtime.settings import Settings

BACKLOG = 2048


def resolve(settings: Settings, port: int) -> tuple[socket.AddressFamily, Any]:
    try:
        found = socket.getaddrinfo(settings.host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {settings.host} port {port}: {error}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if not (settings.checks_callers or settings.no_auth or ipaddress.ip_address(address[0]).is_loopback):
        raise StartupError(
            f"{settings.host} is not a loopback address, and anyone who reaches it could use the server;"
            " give it --api-key or --read-key, or pass --no-auth to allow that"
        )
    return family, address


def listen(settings: Settings) -> socket.socket:
    """Take the port. Callers who come while the server starts then wait rather than fail."""
    family, address = resolve(settings, settings.port)
    try:
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise StartupError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def grpc_host(settings: Settings) -> str:
    return _in_url(resolve(settings, settings.grpc_port or 0)[1][0])


def url_of(listener: socket.socket, settings: Settings) -> str:
    host, port, *_ = listener.getsockname()
    return f"{'https' if settings.ssl_certfile else 'http'}://{_in_url(host)}:{port}"


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    except OSError as error:
        raise StartupError(f"cannot use --ssl-certfile and --ssl-keyfile, which must be PEM: {error}") from None
    return context
