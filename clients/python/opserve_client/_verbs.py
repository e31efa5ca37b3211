"""A table's operations on rows, which the blocking, the asyncio and the lazy tables share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

from opserve_client._filters import Filter
from opserve_client._table_calls import record_tensors
from opserve_client._values import TensorLike
from opserve_client._wire.table_values import COLUMN_PREFIX

Written = TypeVar("Written")
Result = TypeVar("Result")
Results = TypeVar("Results")


def _column_tensors(columns: Mapping[str, TensorLike] | None) -> dict[str, Any]:
    if not isinstance(columns, Mapping | None):
        raise TypeError('columns must give the values by name, as {"vector": values}')
    return {COLUMN_PREFIX + name: values for name, values in (columns or {}).items()}


class Verbs(ABC, Generic[Written, Result, Results]):
    """The type parameters are what a write, `bag`, and the verbs that give columns return."""

    @abstractmethod
    def _verb(self, verb: str, tensors: dict[str, Any], parameters: dict[str, Any], timeout: float | None) -> Any: ...

    def upsert(
        self,
        keys: TensorLike,
        columns: Mapping[str, TensorLike] | None = None,
        *,
        if_absent: str | None = None,
        if_version: int | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Set some columns of the keys. The last duplicate wins.

        A new key's other columns are zero, empty or null. With if_absent="skip", a new key is left out.
        """
        tensors = {"keys": keys, **_column_tensors(columns)}
        result: Written = self._verb("upsert", tensors, {"if_absent": if_absent, "if_version": if_version}, timeout)
        return result

    def upsert_records(
        self, rows: Any, *, if_absent: str | None = None, if_version: int | None = None, timeout: float | None = None
    ) -> Written:
        """Upsert dicts or a data frame, each row with its "key". A column that a dict lacks stays as it is."""
        parameters = {"if_absent": if_absent, "if_version": if_version}
        result: Written = self._verb("upsert", record_tensors(rows), parameters, timeout)
        return result

    def add(
        self,
        keys: TensorLike,
        columns: Mapping[str, TensorLike] | None = None,
        *,
        if_absent: str | None = None,
        if_version: int | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Add to some columns of the keys. A new key starts at zero."""
        tensors = {"keys": keys, **_column_tensors(columns)}
        result: Written = self._verb("add", tensors, {"if_absent": if_absent, "if_version": if_version}, timeout)
        return result

    def delete(
        self,
        keys: TensorLike = None,
        *,
        filter: Filter | None = None,
        if_version: int | None = None,
        timeout: float | None = None,
    ) -> Written:
        """Remove the keys, or the rows that pass a filter. Keys that the table does not have are ignored."""
        result: Written = self._verb("delete", {"keys": keys}, {"filter": filter, "if_version": if_version}, timeout)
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
        exact: bool = False,
        timeout: float | None = None,
    ) -> Results:
        """Return the "keys", "scores" and "columns" of the best `k` rows that meet every condition in `filter`.

        A condition is (column, operator, value), or {"any": [...]}, {"all": [...]} or {"not": ...} of others.
        An `exact` search does not use the column's index.
        """
        parameters = {"column": column, "k": k, "metric": metric, "filter": filter, "columns": columns}
        if exact:
            parameters["exact"] = True
        result: Results = self._verb("search", {"queries": queries}, parameters, timeout)
        return result

    def scan(
        self,
        filter: Filter | None = None,
        columns: Sequence[str] | None = None,
        after: TensorLike = None,
        limit: int = 1000,
        *,
        timeout: float | None = None,
    ) -> Results:
        """Return the "keys" and "columns" of the first `limit` rows that pass, in key order, `after` some key."""
        parameters = {"filter": filter, "columns": columns, "limit": limit}
        result: Results = self._verb("scan", {"after": after}, parameters, timeout)
        return result
