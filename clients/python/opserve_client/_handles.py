"""Handles to tensors that stay on the server."""

from typing import TYPE_CHECKING, Self

from opserve_client import _calls
from opserve_client._reference import BaseHandle
from opserve_client._wire.tensors import Array

if TYPE_CHECKING:
    from opserve_client._async_client import AsyncClient
    from opserve_client._client import Client


class Handle(BaseHandle):
    _client: "Client"

    def numpy(self, *, timeout: float | None = None) -> Array:
        """Fetch the values."""
        return self._client._run(_calls.fetch(self), timeout)

    def refresh(self, *, timeout: float | None = None) -> Self:
        """Ask the server for the present shape, datatype and version."""
        return self._client._run(_calls.refresh(self), timeout)

    def delete(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        self._client._run(_calls.delete(self, if_version), timeout)


class AsyncHandle(BaseHandle):
    """`Handle` for an `AsyncClient`."""

    _client: "AsyncClient"

    async def numpy(self, *, timeout: float | None = None) -> Array:
        return await self._client._run(_calls.fetch(self), timeout)

    async def refresh(self, *, timeout: float | None = None) -> Self:
        return await self._client._run(_calls.refresh(self), timeout)

    async def delete(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        await self._client._run(_calls.delete(self, if_version), timeout)
