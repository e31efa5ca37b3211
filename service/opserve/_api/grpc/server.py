"""Listens for gRPC, on the same event loop as HTTP."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from opserve._api.grpc.intake import largest_message
from opserve._api.grpc.service import handlers
from opserve._runtime.errors import StartupError
from opserve._runtime.settings import Settings
from opserve._server.plane import DataPlane

_CLOSING_SECONDS = 1  # Streams that are still open after the drain are idle.


def _options(settings: Settings, shares_port: bool) -> dict[str, int]:
    stall_ms = round(settings.stall_seconds * 1000)
    return {
        "grpc.max_receive_message_length": largest_message(settings),
        "grpc.max_allowed_incoming_connections": min(settings.max_connections, 2**31 - 1),
        "grpc.server_handshake_timeout_ms": stall_ms,
        "grpc.keepalive_time_ms": max(stall_ms, 10_000),  # A peer that has vanished then counts as having left.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 1000,  # By default, a client that pings often is thrown out.
        # By default, gRPC takes in 4 MB or more of each message that has not had its turn, outside the budget.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": 1 << 20,
        "grpc.http2.max_frame_size": 1 << 20,
        # Only workers share a port. A second server on it would otherwise take half of the calls in silence.
        "grpc.so_reuseport": int(shares_port),
    }


@asynccontextmanager
async def serving(plane: DataPlane, host: str, shared_port: int | None) -> AsyncIterator[int]:
    """Serve, and give the port."""
    settings = plane.settings
    server = grpc.aio.server(
        handlers=handlers(plane), options=list(_options(settings, shared_port is not None).items())
    )
    address = f"{host}:{shared_port or settings.grpc_port}"
    try:
        chain = settings.ssl_certfile
        if chain:
            pair = (settings.ssl_keyfile or chain).read_bytes(), chain.read_bytes()
            port = server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"cannot listen for gRPC on {address}; is the port in use?") from None
    await server.start()
    try:
        yield port
    finally:
        await server.stop(_CLOSING_SECONDS)
