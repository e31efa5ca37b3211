"""Handles to keyed tables on the server."""

from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from opserve_client import _table_calls
from opserve_client._calls import Call, downloaded_version, outputs_of, response_parameters
from opserve_client._column_values import ColumnType
from opserve_client._filters import Filter
from opserve_client._handles import AsyncHandle, Handle
from opserve_client._reference import Node
from opserve_client._table_calls import NULLABLE, Column, group_columns, output_names, table_path, verb_arguments
from opserve_client._transport import Request, Response
from opserve_client._verbs import Verbs
from opserve_client._wire.table_values import COLUMN_PREFIX, KEY, as_records, decoded
from opserve_client._wire.tensors import Array

if TYPE_CHECKING:
    from opserve_client._async_client import AsyncClient
    from opserve_client._client import Client

H = TypeVar("H")
Record = dict[str, Any]


def _as_column(described: ColumnType) -> Column:
    if described.get(NULLABLE):
        return described["datatype"], described["shape"], NULLABLE
    return described["datatype"], described["shape"]


def _records_in(page: Mapping[str, Any]) -> list[Record]:
    return as_records(page["keys"], page["columns"], page.get("valid", {}))


class LazyVerbs(Verbs[H, H, dict[str, Any]]):
    """The same operations as steps of an expression. A write returns a handle to the table's new version."""

    def __init__(self, table: "BaseTable") -> None:
        self._table = table

    def _verb(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any], timeout: float | None) -> Any:
        if timeout is not None:
            raise TypeError(f"lazy.{verb}() sends nothing yet; give the timeout to .numpy()")
        client = self._table._client
        node, outputs = self._table._step(verb, tensors, parameters)
        handles = {name: client._handle_type(client, node, name) for name in outputs}
        if verb in ("lookup", "search", "scan"):
            return group_columns(handles)
        return handles[outputs[0]]

    def count(self, filter: Filter | None = None) -> H:
        """Return the number of rows that pass the filter."""
        result: H = self._verb("count", {}, {"filter": filter}, None)
        return result


class BaseTable:
    columns: dict[str, Column]
    key_datatype: str
    indexes: dict[str, dict[str, Any]]
    version: int
    _types: dict[str, ColumnType]  # This has the key too.

    def __init__(self, client: Any, name: str) -> None:
        self._client = client
        self.name = name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} of {', '.join(self.columns) or 'keys'}, version {self.version}>"

    def _update_metadata(self, described: Mapping[str, Any]) -> Self:
        self.columns = {name: _as_column(each) for name, each in described["columns"].items()}
        self.key_datatype = described["key_datatype"]
        self.indexes = described.get("indexes", {})
        self.version = described["version"]
        self._types = {KEY: {"datatype": self.key_datatype, "shape": []}, **described["columns"]}
        return self

    def _lacks_type_of(self, tensors: Mapping[str, Any]) -> bool:
        """Return whether some tensor is of a column that another client may have added meanwhile."""
        names = (name.removeprefix(COLUMN_PREFIX) for name in tensors if name.startswith(COLUMN_PREFIX))
        return any(name not in self._types for name in names)

    def _step(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any]) -> tuple[Node, list[str]]:
        arguments = verb_arguments(tensors, parameters, self._types)
        node = Node({"table": self.name, "op": verb}, arguments, self._client)
        return node, output_names(verb, arguments, self._types)

    def _decoded(self, outputs: Mapping[str, Array]) -> dict[str, Any]:
        grouped = group_columns(outputs)
        if "keys" in grouped:
            grouped["keys"] = decoded(grouped["keys"], self._types[KEY])
        grouped["columns"] = {name: decoded(each, self._types[name]) for name, each in grouped["columns"].items()}
        return grouped

    def _read_rows(self, response: Response) -> dict[str, Any] | Call[dict[str, Any]]:
        outputs = outputs_of(response)
        if self._lacks_type_of(outputs):
            return _table_calls.describe(self.name, lambda found: self._update_metadata(found)._decoded(outputs))
        return self._decoded(outputs)

    def _verb_call(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any]) -> Call[Any]:
        node, outputs = self._step(verb, tensors, parameters)

        def read(response: Response) -> Any:
            if node.writes:
                self.version = response_parameters(response)["version"]
                return self
            if verb == "bag":
                return outputs_of(response)["out"]
            if verb == "count":
                return int(outputs_of(response)["count"])
            return self._read_rows(response)

        return _table_calls.run_verb(node, outputs, read)

    def _verb(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any], timeout: float | None) -> Any:
        def with_fresh_types(described: Mapping[str, Any]) -> Call[Any]:
            return self._update_metadata(described)._verb_call(verb, tensors, parameters)

        if self._lacks_type_of(tensors):
            return self._client._run(_table_calls.describe(self.name, with_fresh_types), timeout)
        return self._client._run(self._verb_call(verb, tensors, parameters), timeout)

    def _count_call(self, filter: Filter | None) -> Call[int]:
        def read(described: Mapping[str, Any]) -> int:
            self._update_metadata(described)
            return int(described["rows"])

        if filter is None:
            return _table_calls.describe(self.name, read)
        return self._verb_call("count", {}, {"filter": filter})

    def _rows_call(self) -> Call[dict[str, Any]]:
        def read(response: Response) -> dict[str, Any] | Call[dict[str, Any]]:
            self.version = downloaded_version(response)
            return self._read_rows(response)

        return Call(Request("GET", f"{table_path(self.name)}/rows"), read)

    def _index_call(self, column: str, metric: str, recall: float, wait: bool) -> Call[Self]:
        settings = {"metric": metric, "recall": recall}
        return _table_calls.create_index(self.name, column, settings, wait, self._update_metadata)


class Table(BaseTable, Verbs["Table", Array, dict[str, Any]]):
    """A keyed table on the server. Its attributes are as of this handle's last call that gave them."""

    _client: "Client"

    @property
    def lazy(self) -> LazyVerbs[Handle]:
        return LazyVerbs(self)

    def count(self, filter: Filter | None = None, *, timeout: float | None = None) -> int:
        """Ask the server how many rows the table has, or how many pass a filter."""
        return self._client._run(self._count_call(filter), timeout)

    def __len__(self) -> int:
        return self.count()

    def __bool__(self) -> bool:
        return True

    def rows(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Fetch all the "keys" and "columns", as of one version, in no particular order."""
        return self._client._run(self._rows_call(), timeout)

    def records(
        self,
        filter: Filter | None = None,
        columns: Sequence[str] | None = None,
        *,
        page_rows: int = 1000,
        timeout: float | None = None,
    ) -> Iterator[Record]:
        """Yield a dict for each row that passes, in key order. Each page is a request, with its own `timeout`."""
        after = None
        while True:
            page = _records_in(self.scan(filter, columns, after, page_rows, timeout=timeout))
            after = page[-1][KEY] if len(page) == page_rows else None
            yield from page
            if after is None:
                return

    def add_column(self, name: str, type: Column, *, timeout: float | None = None) -> Self:
        """Add a column, which is zero, empty or null in the rows that exist."""
        return self._client._run(_table_calls.add_column(self.name, name, type, self._update_metadata), timeout)

    def create_index(
        self, column: str, metric: str = "dot", recall: float = 0.95, *, wait: bool = True, timeout: float | None = None
    ) -> Self:
        """Index a column of vectors for searches by `metric`. Unless it may `wait`, return while that is under way."""
        return self._client._run(self._index_call(column, metric, recall, wait), timeout)

    def drop_index(self, column: str, *, timeout: float | None = None) -> Self:
        """Remove a column's index, so that its searches are exact."""
        return self._client._run(_table_calls.drop_index(self.name, column, self._update_metadata), timeout)

    def drop(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        """Delete the table."""
        self._client._run(_table_calls.drop(self.name, if_version), timeout)


class AsyncTable(
    BaseTable, Verbs[Coroutine[Any, Any, "AsyncTable"], Coroutine[Any, Any, Array], Coroutine[Any, Any, dict[str, Any]]]
):
    """The `Table` of an `AsyncClient`. Await its methods, but not those of `lazy`."""

    _client: "AsyncClient"

    @property
    def lazy(self) -> LazyVerbs[AsyncHandle]:
        return LazyVerbs(self)

    async def count(self, filter: Filter | None = None, *, timeout: float | None = None) -> int:
        return await self._client._run(self._count_call(filter), timeout)

    async def rows(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await self._client._run(self._rows_call(), timeout)

    async def records(
        self,
        filter: Filter | None = None,
        columns: Sequence[str] | None = None,
        *,
        page_rows: int = 1000,
        timeout: float | None = None,
    ) -> AsyncIterator[Record]:
        after = None
        while True:
            page = _records_in(await self.scan(filter, columns, after, page_rows, timeout=timeout))
            after = page[-1][KEY] if len(page) == page_rows else None
            for record in page:
                yield record
            if after is None:
                return

    async def add_column(self, name: str, type: Column, *, timeout: float | None = None) -> Self:
        return await self._client._run(_table_calls.add_column(self.name, name, type, self._update_metadata), timeout)

    async def create_index(
        self, column: str, metric: str = "dot", recall: float = 0.95, *, wait: bool = True, timeout: float | None = None
    ) -> Self:
        return await self._client._run(self._index_call(column, metric, recall, wait), timeout)

    async def drop_index(self, column: str, *, timeout: float | None = None) -> Self:
        return await self._client._run(_table_calls.drop_index(self.name, column, self._update_metadata), timeout)

    async def drop(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        await self._client._run(_table_calls.drop(self.name, if_version), timeout)
