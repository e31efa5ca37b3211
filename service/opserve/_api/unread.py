"""Refuses the parts of an HTTP request that its route would not read, if they could change the answer."""

from collections.abc import Mapping

from opserve._api.bodies.decode import query_fields
from opserve._runtime.errors import NotFoundError
from opserve._runtime.unknown_fields import refuse_unknown
from opserve._tensors.controls import TIMINGS
from opserve_kernels._api import InvalidArgumentError, UnsupportedError

_WRITE_CONDITIONS = frozenset({"if-match", "if-none-match", "if-unmodified-since"})
_AZURE_VERSION = "api-version"  # OpenAI's client for Azure adds this to every URL.


def check_path(encoded_path: bytes) -> None:
    """Refuse an encoded slash. Once decoded, it would lead to another route or another name."""
    if b"%2f" in encoded_path.lower():
        raise NotFoundError("no name here has a slash in it")


def without_timings(query: bytes) -> tuple[bytes, bool]:
    """Take the parameter `timings` out of a query, since it means the same on every route. Return its value too."""
    fields = query.split(b"&")
    own = [field for field in fields if field.partition(b"=")[0] == b"timings"]
    if not own:
        return query, False
    is_wanted = TIMINGS.read(query_fields(b"&".join(own))[TIMINGS.name])
    return b"&".join(field for field in fields if field not in own), is_wanted


def check_no_query(path: str, query: bytes) -> None:
    if query and path.startswith(("/v1", "/v2")) and not path.startswith("/v2/health/"):
        known = [_AZURE_VERSION] if path.startswith("/v1") else []
        refuse_unknown("this route", "query parameter", query_fields(query), known)


def check_headers(method: str, headers: Mapping[str, str]) -> None:
    if method in ("GET", "HEAD"):
        if int(headers.get("content-length", 0)):
            raise InvalidArgumentError(f"a {method} takes no body")
        return
    for name in _WRITE_CONDITIONS.intersection(headers):
        raise UnsupportedError(f"the header {name} is not honoured; make a write conditional with if_version")
    if "content-range" in headers:
        raise UnsupportedError("the header content-range is not honoured; send the whole body")
