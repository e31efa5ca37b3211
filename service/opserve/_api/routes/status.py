"""The status page. Its files tell nothing of this server, so only the data that it asks for needs a key."""

import html
from functools import cache
from pathlib import Path
from urllib.parse import quote

from opserve._api.bodies.encode import Encoded
from opserve._api.responses import json_reply
from opserve._api.route import Call, OpenCall, new_router, traits
from opserve._runtime.errors import NotFoundError
from opserve._server.status import server_status
from opserve_kernels._api import show, text_cost

router = new_router("server")
_FOLDER = Path(__file__).parents[1] / "status_page"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob:; base-uri 'self'; form-action 'none';"
    " frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}
_BYTES_PER_MODEL = 200


@cache
def _files() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in _FOLDER.iterdir() if path.suffix in _TYPES}


def _reply(name: str, content: bytes) -> Encoded:
    return Encoded([content], _HEADERS | {"content-type": f"{_TYPES[Path(name).suffix]}; charset=utf-8"})


@router.get("/", response_model=None, include_in_schema=False)
@traits(needs_key=False)
async def status_page(call: OpenCall) -> Encoded:
    # A browser at /prefix, with no slash after it, would look for the files beside the prefix.
    root = call.scope.get("root_path")
    base = html.escape(quote(root)) + "/" if root else "./"
    return _reply("index.html", _files()["index.html"].replace(b"{base}", base.encode()))


@router.get("/status/{name}", response_model=None, include_in_schema=False)
@traits(needs_key=False)
async def status_file(call: OpenCall, name: str) -> Encoded:
    if name not in _files():
        raise NotFoundError(f"the status page has no file {show(name)}")
    return _reply(name, _files()[name])


@router.get("/v2/status", response_model=None, include_in_schema=False)  # Its form is the page's own affair.
@traits("probe", "status", on_owner=True)
async def status(call: Call) -> Encoded:
    found = await server_status(call.plane, call.context)
    return await call.context.run(lambda: json_reply(found), text_cost(_BYTES_PER_MODEL * len(found["models"])))
