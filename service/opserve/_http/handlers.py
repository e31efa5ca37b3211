"""What each route does: it translates between HTTP and the data plane's endpoints."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from opserve._core.context import RequestContext
from opserve._core.messages import Download, Reply, Request
from opserve._core.tensors import copy_tensor, describe_tensor, open_tensor
from opserve._core.unknowns import refuse_unknown
from opserve._dataplane.endpoints import Handler
from opserve._dataplane.metadata import describe_op
from opserve._dataplane.plane import DataPlane, exchange
from opserve._formats.table_schema import read_schema
from opserve._http import v1
from opserve._http.bodies.alignment import with_tensor_aligned
from opserve._http.bodies.compression import inflated
from opserve._http.bodies.decode import Preferences, decode
from opserve._http.bodies.encode import JSON, Encoded, accepted_form, check_json_fits, download_head, encode
from opserve._http.receiving import read_body, read_control_json, reserve_body
from opserve._http.request import HttpRequest
from opserve._http.responses import json_reply
from opserve._names import stored_table_name
from opserve._observe.metrics import CONTENT_TYPE
from opserve._store.resident import SnapshotLostError
from opserve_client._wire.messages import parameters_of
from opserve_client._wire.tensors import BYTES
from opserve_kernels._api import BOOLEAN, TEXT_COST, VARIANTS, OpError, Parameter, find_op

_LARGE_BODY = 1 << 22  # A body of this size will need a worker.
_READY_ONLY = Parameter("ready", BOOLEAN, False, "")
_log = logging.getLogger("opserve")


def _decode(http: HttpRequest, body: memoryview, max_bytes: int) -> tuple[Request, Callable[[Reply], Encoded]]:
    request, preferences = decode(body, http.headers, http.query)
    return request, partial(encode, preferences, http.headers.get("accept", ""), max_bytes)


class Handlers(NamedTuple):
    """The handlers, for one request. Each takes its path's parameters, and returns a reply unless it has sent one."""

    plane: DataPlane
    http: HttpRequest
    context: RequestContext

    async def _body(self, is_upload: bool = False) -> memoryview:
        """Read and inflate the body. That of an upload is bounded by the budget alone, and gets memory it may keep."""
        plane, http, context = self
        headers = http.headers
        limit = plane.settings.max_memory_bytes if is_upload else plane.settings.max_request_bytes
        if _LARGE_BODY < int(headers.get("content-length", 0)) <= limit:
            context.scheduler.check_room()
        body = await read_body(http, context.account, limit, kept=is_upload)
        if encoding := headers.get("content-encoding"):
            reserve = partial(reserve_body, limit, context.account, 2 * len(body))
            body = await context.on_worker(partial(inflated, body, encoding, reserve), TEXT_COST * len(body))
        if is_upload:
            body = await context.on_worker(partial(with_tensor_aligned, body, headers))
        return body

    async def _with_tensors(self, handle: Handler, is_upload: bool = False) -> Encoded:
        decode = partial(_decode, self.http, await self._body(is_upload), self.plane.settings.max_memory_bytes)
        return await exchange(self.context, decode, handle)

    async def embeddings(self) -> Encoded:
        return await v1.answer(v1.Embeddings, self.plane.endpoints, self.context, await self._body())

    async def rerank(self) -> Encoded:
        return await v1.answer(v1.Rerank, self.plane.endpoints, self.context, await self._body())

    async def list_text_models(self) -> Encoded:
        return json_reply({"object": "list", "data": v1.models(self.plane.endpoints.repository)})

    async def text_model(self, name: str) -> Encoded:
        return json_reply(v1.model(self.plane.endpoints.repository, name))

    async def run_op(self, op: str) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.op(self.context, op))

    async def infer(self, name: str, version: str | None = None) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.model(self.context, name, version))

    async def run_pipeline(self) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.pipeline)

    async def upload_tensor(self, name: str) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.upload(self.context, name), is_upload=True)

    async def remove_tensor(self, name: str) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.deletion(self.context, name))

    async def _send_copy(self, copy: Awaitable[Reply]) -> Encoded:
        reply, accept = await copy, self.http.headers.get("accept", "")
        max_bytes = self.plane.endpoints.store.available_bytes(self.context.account)
        return await self.context.compute(partial(encode, Preferences(binary=True), accept, max_bytes, reply))

    async def _stream(self, begin: Callable[[ExitStack], Awaitable[Download]]) -> None:
        _, http, context = self
        with ExitStack() as stack:
            download = await begin(stack)
            parts, headers, status = download_head(download, http.headers.get("accept", ""))
            http.start_reply(
                status, headers, sum(map(len, parts)) + sum(spec.nbytes for spec in download.specs.values())
            )
            await http.write(parts)
            context.is_committed = True
            try:
                while not http.is_lost and (piece := await download.next_piece()) is not None:
                    await http.write([piece])
                    del piece
            except (SnapshotLostError, OpError) as error:
                _log.warning("a download was cut off: %s", error)

    async def download_tensor(self, name: str) -> Encoded | None:
        store, context = self.plane.endpoints.store, self.context
        if accepted_form(self.http.headers.get("accept", "")) == JSON or store.find(name).array.dtype == BYTES:
            check_json_fits(store.find(name).array.size, store.available_bytes(context.account))
            return await self._send_copy(copy_tensor(store, name, context))
        await self._stream(partial(open_tensor, store, name, context))
        return None

    async def download_rows(self, name: str) -> Encoded | None:
        tables, stored_name = self.plane.endpoints.tables, stored_table_name(name)
        if accepted_form(self.http.headers.get("accept", "")) is not None:
            return await self._send_copy(tables.copy_rows(stored_name, self.context))
        await self._stream(partial(tables.open_rows, stored_name, self.context))
        return None

    async def make_table(self, name: str) -> Encoded:
        self.context.check_may_write()
        schema = read_schema(await self._control_json())
        return json_reply(await self.plane.endpoints.create_table(self.context, name, schema))

    async def drop_table(self, name: str) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.table_drop(self.context, name))

    async def run_verb(self, name: str, verb: str) -> Encoded:
        return await self._with_tensors(self.plane.endpoints.verb(self.context, name, verb))

    async def list_tables(self) -> Encoded:
        return json_reply({"tables": await self.plane.endpoints.tables.describe_all(self.context)})

    async def table_metadata(self, name: str) -> Encoded:
        return json_reply(await self.plane.endpoints.tables.describe(stored_table_name(name), self.context))

    async def describe_cluster(self) -> Encoded:
        return json_reply(await self.plane.endpoints.tables.describe_cluster(self.context))

    async def list_tensors(self) -> Encoded:
        return json_reply({"tensors": [describe_tensor(*named) for named in self.plane.endpoints.store.all().items()]})

    async def tensor_metadata(self, name: str) -> Encoded:
        return json_reply(describe_tensor(name, self.plane.endpoints.store.find(name)))

    async def list_ops(self) -> Encoded:
        return json_reply({"ops": [describe_op(variant) for variant in VARIANTS.values()]})

    async def explain_op(self, op: str) -> Encoded:
        return json_reply(describe_op(find_op(op)))

    async def list_models(self) -> Encoded:
        return json_reply({"models": self.plane.endpoints.repository.names()})

    async def model_metadata(self, name: str, version: str | None = None) -> Encoded:
        return json_reply(await self.plane.endpoints.model_metadata(self.context, name, version))

    async def model_config(self, name: str, version: str | None = None) -> Encoded:
        return json_reply(await self.plane.endpoints.model_config(self.context, name, version))

    async def model_ready(self, name: str, version: str | None = None) -> Encoded:
        await self.plane.endpoints.check_model_ready(self.context, name, version)
        return json_reply({"name": name, "ready": True})

    async def model_statistics(self, name: str | None = None, version: str | None = None) -> Encoded:
        return json_reply({"model_stats": await self.plane.endpoints.model_statistics(self.context, name, version)})

    async def _control_json(self) -> dict[str, Any]:
        return await read_control_json(self.http, self.context.account)

    async def _only_member(self, name: str) -> dict[str, Any]:
        body = await self._control_json()
        refuse_unknown("this route's body", "member", body, [name])
        return body

    async def repository_index(self) -> Encoded:
        ready_only = _READY_ONLY.read((await self._only_member("ready")).get("ready") or False)
        return json_reply(await self.plane.endpoints.repository_index(ready_only))

    async def load_model(self, name: str) -> Encoded:
        parameters = parameters_of(await self._only_member("parameters"))
        warnings = await self.plane.endpoints.load_model(self.context, name, parameters)
        return json_reply({"warnings": warnings} if warnings else {})

    async def unload_model(self, name: str) -> Encoded:
        parameters = parameters_of(await self._only_member("parameters"))
        warnings = await self.plane.endpoints.unload_model(self.context, name, parameters)
        return json_reply({"warnings": warnings} if warnings else {})

    async def server_metadata(self) -> Encoded:
        return json_reply(self.plane.endpoints.server_metadata)

    async def live(self) -> Encoded:
        return json_reply({"live": self.plane.is_live}, 200 if self.plane.is_live else 503)

    async def ready(self) -> Encoded:
        return json_reply({"ready": self.plane.is_ready}, 200 if self.plane.is_ready else 503)

    async def prometheus_metrics(self) -> Encoded:
        exposition = self.plane.metrics.exposition(await self.plane.endpoints.tables.metrics(self.context))
        return Encoded([exposition], {"content-type": CONTENT_TYPE})
