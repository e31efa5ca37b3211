"""Handles to keyed tables on the server."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from opserve_client import _table_calls
from opserve_client._calls import Call, downloaded_version, outputs_of
from opserve_client._handles import AsyncHandle, Handle
from opserve_client._reference import Node
from opserve_client._table_calls import COLUMN_PREFIX, Filter, group_columns, output_names, table_path, verb_arguments
from opserve_client._transport import Request, Response
from opserve_client._values import TensorLike
from opserve_client._wire.tensors import Array

if TYPE_CHECKING:
    from opserve_client._async_client import AsyncClient
    from opserve_client._client import Client

Written = TypeVar("Written")
Result = TypeVar("Result")
Results = TypeVar("Results")
H = TypeVar("H")


def _column_tensors(columns: Mapping[str, TensorLike] | None) -> dict[str, Any]:
    if not isinstance(columns, Mapping | None):
        raise TypeError('columns must give the values by name, as {"vector": values}')
    return {COLUMN_PREFIX + name: values for name, values in (columns or {}).items()}


class Verbs(ABC, Generic[Written, Result, Results]):
    """A table's operations on rows. The type parameters are what a write, `bag`, and `lookup` or `search` return."""

    @abstractmethod
    def _verb(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any], timeout: float | None) -> Any: ...

    def upsert(
        self,
        keys: TensorLike,
        columns: Mapping[str, TensorLike] | None = None,
        *,
        if_version: int | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Set some columns of the keys. A new key's other columns are zero, and the last duplicate wins."""
        tensors = {"keys": keys, **_column_tensors(columns)}
        result: Written = self._verb("upsert", tensors, {"if_version": if_version}, timeout)
        return result

    def add(
        self,
        keys: TensorLike,
        columns: Mapping[str, TensorLike] | None = None,
        *,
        if_version: int | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Add to some columns of the keys. A new key starts at zero."""
        tensors = {"keys": keys, **_column_tensors(columns)}
        result: Written = self._verb("add", tensors, {"if_version": if_version}, timeout)
        return result

    def delete(self, keys: TensorLike, *, if_version: int | None = None, timeout: float | None = None) -> Written:
        """Remove the keys. Keys that the table does not have are ignored."""
        result: Written = self._verb("delete", {"keys": keys}, {"if_version": if_version}, timeout)
        return result

    def lookup(
        self,
        keys: TensorLike,
        columns: Sequence[str] | None = None,
        missing: str = "error",
        *,
        timeout: float | None = None,
    ) -> Results:
        """Return the keys' "columns", by default all, and "found". With missing="zero", an absent key gives zeros."""
        result: Results = self._verb("lookup", {"keys": keys}, {"columns": columns, "missing": missing}, timeout)
        return result

    def bag(
        self,
        keys: TensorLike,
        offsets: TensorLike = None,
        weights: TensorLike = None,
        column: str | None = None,
        mode: str = "sum",
        missing: str = "error",
        *,
        timeout: float | None = None,
    ) -> Result:
        """Return `embedding_bag` of a column, by key. With missing="skip", absent keys are left out."""
        tensors = {"keys": keys, "offsets": offsets, "weights": weights}
        result: Result = self._verb("bag", tensors, {"column": column, "mode": mode, "missing": missing}, timeout)
        return result

    def search(
        self,
        queries: TensorLike,
        column: str | None = None,
        k: int = 10,
        metric: str = "dot",
        filter: Filter | None = None,
        columns: Sequence[str] | None = None,
        *,
        timeout: float | None = None,
    ) -> Results:
        """Return the "keys", "scores" and "columns" of the best `k` rows that meet every condition in `filter`.

        A condition is (column, operator, value). Its value may be a number, a list, an array or a handle.
        """
        parameters = {"column": column, "k": k, "metric": metric, "filter": filter, "columns": columns}
        result: Results = self._verb("search", {"queries": queries}, parameters, timeout)
        return result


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
        if verb in ("lookup", "search"):
            return group_columns(handles)
        return handles[outputs[0]]


class BaseTable:
    columns: dict[str, tuple[str, list[int]]]
    key_datatype: str
    version: int

    def __init__(self, client: Any, name: str) -> None:
        self._client = client
        self.name = name

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name} of {', '.join(self.columns) or 'keys'}, version {self.version}>"

    def _update_metadata(self, described: Mapping[str, Any]) -> Self:
        self.columns = {name: (each["datatype"], each["shape"]) for name, each in described["columns"].items()}
        self.key_datatype = described["key_datatype"]
        self.version = described["version"]
        return self

    def _update_version(self, version: int) -> Self:
        self.version = version
        return self

    def _step(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any]) -> tuple[Node, list[str]]:
        arguments = verb_arguments(tensors, parameters)
        node = Node({"table": self.name, "op": verb}, arguments, self._client)
        return node, output_names(verb, arguments, list(self.columns))

    def _verb(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any], timeout: float | None) -> Any:
        node, outputs = self._step(verb, tensors, parameters)
        return self._client._run(_table_calls.run_verb(node, outputs, self._update_version), timeout)

    def _count_call(self) -> Call[int]:
        def read(described: Mapping[str, Any]) -> int:
            self._update_metadata(described)
            return int(described["rows"])

        return _table_calls.describe(self.name, read)

    def _rows_call(self) -> Call[dict[str, Any]]:
        def read(response: Response) -> dict[str, Any]:
            self.version = downloaded_version(response)
            return group_columns(outputs_of(response))

        return Call(Request("GET", f"{table_path(self.name)}/rows"), read)


class Table(BaseTable, Verbs["Table", Array, dict[str, Any]]):
    """A keyed table on the server. Its `columns`, `key_datatype` and `version` are as of this handle's last call."""

    _client: "Client"

    @property
    def lazy(self) -> LazyVerbs[Handle]:
        return LazyVerbs(self)

    def count(self, *, timeout: float | None = None) -> int:
        """Ask the server how many rows the table has."""
        return self._client._run(self._count_call(), timeout)

    def __len__(self) -> int:
        return self.count()

    def __bool__(self) -> bool:
        return True

    def rows(self, *, timeout: float | None = None) -> dict[str, Any]:
        """Fetch all the "keys" and "columns", as of one version, in no particular order."""
        return self._client._run(self._rows_call(), timeout)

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

    async def count(self, *, timeout: float | None = None) -> int:
        return await self._client._run(self._count_call(), timeout)

    async def rows(self, *, timeout: float | None = None) -> dict[str, Any]:
        return await self._client._run(self._rows_call(), timeout)

    async def drop(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        await self._client._run(_table_calls.drop(self.name, if_version), timeout)
