"""The asyncio client."""

import asyncio
import os
import time
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeVar

from opserve_client import _calls, _own_calls, _table_calls, _text_calls
from opserve_client._client import DEFAULT_RETRIES, DEFAULT_TIMEOUT, DEFAULT_URL
from opserve_client._errors import DeadlineError, OpserveError
from opserve_client._handles import AsyncHandle, LazyMethods
from opserve_client._op_methods import OpMethods
from opserve_client._options import Options
from opserve_client._table_calls import Columns
from opserve_client._tables import AsyncTable
from opserve_client._text_calls import Ranked
from opserve_client._transport import CallContext, Transport
from opserve_client._values import TensorLike
from opserve_client._warnings import warn
from opserve_client._wire.tensors import Array

T = TypeVar("T")


class AsyncClient(
    OpMethods[Coroutine[Any, Any, Array], Coroutine[Any, Any, dict[str, Array]]], LazyMethods[AsyncHandle]
):
    """The asyncio version of `Client`. It has the same methods, as coroutines.

    Up to `max_connections` calls run at once, each on a thread, so that moving a large tensor never stalls the loop.
    """

    _handle_type = AsyncHandle

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        api_key: str | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
        headers: Mapping[str, str] | None = None,
        retries: int = DEFAULT_RETRIES,
        max_connections: int = 32,
    ) -> None:
        self._transport = Transport(url, headers or {}, api_key)
        self._timeout = timeout
        self._retries = retries
        self._max_connections = max_connections
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._executor()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pools": {}}

    def _executor(self) -> ThreadPoolExecutor:
        """Return this process's thread pool. A forked child needs a new one, since it inherits no threads."""
        process = os.getpid()
        if process not in self._pools:
            self._pools = {process: ThreadPoolExecutor(self._max_connections, "opserve-client")}
        return self._pools[process]

    @property
    def url(self) -> str:
        return self._transport.url

    async def _run(
        self, call: _calls.Call[T], timeout: float | None, retry: bool = True, started: float | None = None
    ) -> T:
        if timeout is None:
            timeout = self._timeout
        retries = self._retries if retry else 0
        context = CallContext(timeout, retries, started)
        try:
            seconds = context.seconds_left()
            pending = self._executor().submit(call.run, self._transport, context)
            return await asyncio.wait_for(asyncio.wrap_future(pending), seconds)
        except DeadlineError:
            raise
        except TimeoutError:  # The call may have timed out while it waited for a thread.
            error = DeadlineError(f"no reply within {context.timeout} s")
            (context.call or call).attach_to(error)
            raise error from None
        finally:
            context.cancel()

    async def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Any:
        return await self._run(_calls.run_op(self, op, tensors, parameters, options), options.get("timeout"))

    async def put(
        self,
        name: str,
        tensor: TensorLike,
        *,
        if_version: int | None = None,
        progress: Callable[[int, int], object] | None = None,
        timeout: float | None = None,
    ) -> AsyncHandle:
        """See `Client.put`."""
        return await self._run(_calls.put(AsyncHandle(self, name), tensor, if_version, progress), timeout)

    async def tensor(self, name: str, *, timeout: float | None = None) -> AsyncHandle:
        """See `Client.tensor`."""
        return await AsyncHandle(self, name).refresh(timeout=timeout)

    async def fetch(
        self, *handles: AsyncHandle, backend: str | None = None, timeout: float | None = None
    ) -> tuple[Array, ...]:
        """See `Client.fetch`."""
        return await self._run(_calls.fetch(handles, backend), timeout)

    async def list_tensors(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """See `Client.list_tensors`."""
        return await self._run(_calls.list_tensors(), timeout)

    async def create_table(
        self, name: str, columns: Columns, key_datatype: Any = "INT64", *, timeout: float | None = None
    ) -> AsyncTable:
        """See `Client.create_table`."""
        table = AsyncTable(self, name)
        return await self._run(_table_calls.create(name, columns, key_datatype, table._update_metadata), timeout)

    async def table(self, name: str, *, timeout: float | None = None) -> AsyncTable:
        """See `Client.table`."""
        table = AsyncTable(self, name)
        return await self._run(_table_calls.describe(name, table._update_metadata), timeout)

    async def list_tables(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """See `Client.list_tables`."""
        return await self._run(_table_calls.list_tables(), timeout)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, TensorLike],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """See `Client.infer`."""
        started = time.monotonic()
        if not outputs and _calls.is_lazy(inputs.values()):
            metadata = await self.model_metadata(model, version=version, timeout=timeout)
            outputs = [output["name"] for output in metadata["outputs"]]
        return await self._run(_calls.infer(self, model, inputs, outputs, version), timeout, started=started)

    async def call(self, op: str, /, *, timeout: float | None = None, **arguments: Any) -> Any:
        """See `Client.call`."""
        if op in vars(OpMethods) and not op.startswith("_"):
            return await getattr(self, op)(**arguments, timeout=timeout)
        return await self._run(_own_calls.call(self, op, arguments), timeout)

    async def predict(
        self, model: str, rows: Any, *, version: int | str | None = None, timeout: float | None = None
    ) -> list[Any]:
        """See `Client.predict`."""
        return await self._run(_own_calls.predict(model, rows, version), timeout)

    async def embed(
        self,
        model: str,
        texts: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        input_type: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> Array:
        """See `Client.embed`."""
        return await self._run(_text_calls.embed(model, texts, prompt_name, input_type, truncate), timeout)

    async def rerank(
        self,
        model: str,
        query: str,
        documents: Iterable[str],
        *,
        top_n: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
        timeout: float | None = None,
    ) -> list[Ranked]:
        """See `Client.rerank`."""
        return await self._run(_text_calls.rerank(model, query, documents, top_n, prompt_name, truncate), timeout)

    async def model_metadata(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """See `Client.model_metadata`."""
        return await self._run(_calls.model_metadata(model, version), timeout)

    async def list_models(self, *, timeout: float | None = None) -> list[dict[str, Any]]:
        """See `Client.list_models`."""
        return await self._run(_calls.list_models(), timeout)

    async def load_model(self, model: str, *, timeout: float | None = None) -> None:
        """See `Client.load_model`."""
        warnings = await self._run(_calls.manage_model(model, "load"), timeout)
        warn(*warnings)

    async def unload_model(self, model: str, *, timeout: float | None = None) -> None:
        """See `Client.unload_model`."""
        warnings = await self._run(_calls.manage_model(model, "unload"), timeout)
        warn(*warnings)

    async def finish(self, error: OpserveError, *, timeout: float | None = None) -> Any:
        """See `Client.finish`."""
        return await self._run(_calls.unfinished(error), timeout)

    async def is_ready(self, model: str | None = None, *, timeout: float | None = None) -> bool:
        """See `Client.is_ready`."""
        try:
            return await self._run(_calls.check_ready(model), timeout, retry=False)
        except OpserveError:
            return False

    async def close(self) -> None:
        """Close the idle connections."""
        self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
