"""Listens, and runs the application on uvicorn."""

import gc
import ipaddress
import logging
import socket

import uvicorn

from opserve._core.service import Service
from opserve._errors import StartupError
from opserve._http.app import create_app
from opserve._http.connection import Connection
from opserve._settings import Settings

_log = logging.getLogger("opserve")
_KEEP_ALIVE_SECONDS = 75  # Longer than the 60 s for which proxies usually keep an idle connection.


def _listen(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        if not ipaddress.ip_address(address[0]).is_loopback and not settings.no_auth:
            raise StartupError(
                f"{settings.host} is not a loopback address, and anyone who reaches it could use the server;"
                " pass --no-auth to allow that"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {settings.host} port {settings.port}: {error}") from None


def serve(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    with _listen(settings) as listener:
        app = create_app(Service(settings))
        host, port = listener.getsockname()[:2]
        _log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        config = uvicorn.Config(
            app,
            http=Connection,  # type: ignore[arg-type]
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        gc.freeze()  # Collections need not walk the libraries' objects, which would stall requests.
        uvicorn.Server(config).run([listener])
