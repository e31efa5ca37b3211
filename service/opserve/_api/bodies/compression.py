"""Inflates a compressed request, up to a limit."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator

from opserve_client._wire.tensors import WireError
from opserve_kernels._api import UnsupportedError, show

_PIECE = 1 << 20


def _gzip_pieces(body: memoryview) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(body)) as stream:
        yield from iter(lambda: stream.read(_PIECE), b"")


def _deflate_pieces(body: memoryview) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    for at in range(0, len(body), _PIECE):
        yield stream.decompress(body[at : at + _PIECE], _PIECE)
        while stream.unconsumed_tail and not stream.eof:
            yield stream.decompress(stream.unconsumed_tail, _PIECE)
        if stream.unused_data:
            raise zlib.error("bytes are left over after the stream")
    yield stream.flush()
    if not stream.eof:
        raise zlib.error("the stream ends early")


_CODINGS = {"gzip": _gzip_pieces, "x-gzip": _gzip_pieces, "deflate": _deflate_pieces}


def inflated(body: memoryview, content_encoding: str, reserve: Callable[[int], None]) -> memoryview:
    """Return the plain body. `reserve` is told its size as it grows, and may refuse it."""
    coding = content_encoding.strip().lower()
    if coding in ("", "identity"):
        return body
    if coding not in _CODINGS:
        raise UnsupportedError(f"Content-Encoding must be gzip or deflate, not {show(content_encoding)}")
    result = bytearray()
    try:
        for piece in _CODINGS[coding](body):
            reserve(len(result) + len(piece))
            result += piece
    except (zlib.error, gzip.BadGzipFile, EOFError) as error:
        raise WireError(f"the body is not valid {coding}: {error}") from None
    return memoryview(result)
