"""Splits a multipart form into views of its parts. Form libraries would copy each tensor, some through a file."""

from collections.abc import Iterator
from email.message import Message
from email.parser import HeaderParser
from email.utils import collapse_rfc2231_value

from opserve_client._wire.messages import MAX_TENSORS
from opserve_client._wire.tensors import LimitError, WireError

_MAX_HEADER_BYTES = 8192
_WINDOW = 1 << 18


def _find(body: memoryview, text: bytes, start: int) -> int:
    """Search a view a window at a time, so that other threads run meanwhile."""
    for at in range(start, len(body), _WINDOW):
        found = bytes(body[at : at + _WINDOW + len(text)]).find(text)
        if found >= 0:
            return at + found
    raise WireError("the multipart form ends before its closing boundary")


def _boundary(body: memoryview, content_type: str) -> bytes:
    header = Message()
    header["content-type"] = content_type
    declared = header.get_boundary()
    if declared:
        return b"--" + declared.encode("latin-1", "replace")
    first_line = bytes(body[:200]).partition(b"\r\n")[0]
    if not first_line.startswith(b"--"):
        raise WireError("the multipart form has no boundary")
    return first_line


def parts(body: memoryview, content_type: str) -> Iterator[tuple[str, bool, memoryview]]:
    """Yield each part's name, whether it is a file, and its content."""
    boundary = _boundary(body, content_type)
    at = _find(body, boundary, 0) + len(boundary)
    for _ in range(MAX_TENSORS + 1):
        if bytes(body[at : at + 2]) == b"--":
            return
        head, separator, _ = bytes(body[at : at + _MAX_HEADER_BYTES]).partition(b"\r\n\r\n")
        if not separator:
            raise WireError("a part of the multipart form has no blank line after its headers; lines must end in CRLF")
        headers = HeaderParser().parsestr(head.decode(errors="replace").lstrip())
        name = headers.get_param("name", header="content-disposition")
        if not name:
            raise WireError("a part of the multipart form has no name")
        start = at + len(head) + len(separator)
        end = _find(body, b"\r\n" + boundary, start)
        yield collapse_rfc2231_value(name), headers.get_filename() is not None, body[start:end]
        at = end + 2 + len(boundary)
    raise LimitError(f"the multipart form has over {MAX_TENSORS} parts")
