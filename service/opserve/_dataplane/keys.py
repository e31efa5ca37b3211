"""Checks a request's key. A server without keys keeps web pages out instead."""

import hashlib
import hmac
import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from opserve._errors import ForbiddenError, UnauthenticatedError
from opserve._settings import Settings
from opserve_kernels._api import show


def _digest(key: str) -> bytes:
    """Hash a key for comparing, so that the time tells nothing of its length either."""
    return hashlib.sha256(key.encode()).digest()


@lru_cache(maxsize=64)
def _names_this_machine(host: str, own_name: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0].lower().removesuffix(".")
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name in ("localhost", own_name) or name.endswith(".localhost")


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        keys = ((settings.api_key, True), (settings.read_key, False))
        self._keys = [(_digest(key), may_write) for key, may_write in keys if key]
        self._own_name = None if settings.no_auth else settings.host.lower()

    def check(self, headers: Mapping[str, str], needs_key: bool) -> bool:
        """Refuse a request, or return whether it may write."""
        if not self._keys:
            self._refuse_web_pages(headers)
            return True
        if not needs_key:
            return False
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError("this server needs a key, in the header Authorization: Bearer KEY")
        offered = _digest(key.strip())
        for may_write in [may_write for digest, may_write in self._keys if hmac.compare_digest(offered, digest)]:
            return may_write
        raise UnauthenticatedError("the key is not one of this server's")

    def _refuse_web_pages(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # A page can point a name of its own at this machine, and so have the same origin as the server.
        if host and self._own_name is not None and not _names_this_machine(host, self._own_name):
            raise ForbiddenError(f"the Host {show(host)} is not this machine; give the server a key, or --no-auth")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise ForbiddenError(f"the Origin {show(origin)} is not this server, which has no key")
        # An image or a script sends no Origin. A link that the user follows is harmless.
        if headers.get("sec-fetch-site", "").endswith("-site") and headers.get("sec-fetch-dest") != "document":
            raise ForbiddenError("the request comes from another site's page, and this server has no key")
