"""Decides whether a caller gets in, and may write: by its key, by the owner's function, or by where it comes from."""

import hashlib
import hmac
import inspect
import ipaddress
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Literal, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request

from opserve._runtime.errors import ForbiddenError, UnauthenticatedError
from opserve._runtime.settings import Settings
from opserve._server.refusals import RefusedError, from_http_exception
from opserve_kernels._api import show

Rights: TypeAlias = Literal["write", "read"] | None
Authorize: TypeAlias = Callable[[Request], Rights | Awaitable[Rights]]


def _digest(key: str) -> bytes:
    """Hash a key for comparing, so that the time tells nothing of its length either."""
    return hashlib.sha256(key.encode()).digest()


@lru_cache(maxsize=64)
def _is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return bool((getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback)


@lru_cache(maxsize=64)
def _names_this_machine(host: str, own_name: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower().removesuffix(".")
    return _is_loopback(name) or name in ("localhost", own_name) or name.endswith(".localhost")


class Access:
    def __init__(self, settings: Settings) -> None:
        keys = ((settings.api_key, True), (settings.read_key, False))
        self._keys = [(_digest(key), may_write) for key, may_write in keys if key]
        self._authorize: Authorize | None = settings.authorize
        self._is_local_only = not (settings.no_auth or settings.checks_callers)
        self._own_name = settings.host.lower()
        self._origins = settings.cors_origin

    async def may_write(
        self, headers: Mapping[str, str], client: str | None, needs_key: bool, as_request: Callable[[], Request]
    ) -> bool:
        """Refuse a request, or return whether it may write."""
        if self._keys:
            return needs_key and self._check_key(headers)
        if self._is_local_only:
            self._refuse_other_machines(headers, client)
        self._refuse_web_pages(headers)
        if self._authorize is None:
            return True
        return needs_key and await self._ask(self._authorize, as_request())

    def _check_key(self, headers: Mapping[str, str]) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError("this server needs a key, in the header Authorization: Bearer KEY")
        offered = _digest(key.strip())
        matches = [may_write for digest, may_write in self._keys if hmac.compare_digest(offered, digest)]
        if not matches:
            raise UnauthenticatedError("the key is not one of this server's")
        return matches[0]

    async def _ask(self, authorize: Authorize, request: Request) -> bool:
        try:
            is_async = inspect.iscoroutinefunction(authorize)
            rights = authorize(request) if is_async else await run_in_threadpool(authorize, request)
            if inspect.isawaitable(rights):
                rights = await rights
        except HTTPException as error:
            raise RefusedError(from_http_exception(error)) from None
        if rights is None:
            raise UnauthenticatedError("the request is not authorized")
        if rights not in ("write", "read"):
            raise TypeError('authorize must return "write", "read" or None')
        return rights == "write"

    def _refuse_other_machines(self, headers: Mapping[str, str], client: str | None) -> None:
        if client is not None and not _is_loopback(client):  # A Unix socket's peer has no address.
            raise ForbiddenError(
                f"the caller {show(client)} is not on this machine; give the app a key or authorize=, or no_auth=True"
            )
        # A page can point a name of its own at this machine, and so have the same origin as the server.
        host = headers.get("host")
        if host and not _names_this_machine(host, self._own_name):
            raise ForbiddenError(f"the Host {show(host)} is not this machine; give the server a key, or --no-auth")

    def _refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        origin = headers.get("origin")
        if origin in self._origins:
            return
        if origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower():
            raise ForbiddenError(
                f"the Origin {show(origin)} is not this server, which has no key; --cors-origin would let it in"
            )
        # An image or a script sends no Origin. A link that the user follows is harmless.
        if headers.get("sec-fetch-site", "").endswith("-site") and headers.get("sec-fetch-dest") != "document":
            raise ForbiddenError("the request comes from another site's page, and this server has no key")
