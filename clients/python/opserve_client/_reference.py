"""What every handle is, whichever client made it."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self, TypeGuard

from opserve_client._wire.tensors import DATATYPES, DType


class BaseHandle:
    """A resident tensor. Its `shape`, `datatype` and `version` are as of the last call through this handle."""

    __array_ufunc__ = None
    shape: tuple[int, ...]
    datatype: str
    version: int

    def __init__(self, client: Any, name: str) -> None:
        self._client = client
        self.name = name.removeprefix("@")

    @property
    def dtype(self) -> DType:
        return DATATYPES[self.datatype]

    def _learn(self, facts: Mapping[str, Any]) -> Self:
        """Take in metadata, or the response parameters of a write."""
        sizes = facts["shape"]
        self.shape = tuple(map(int, filter(None, sizes.split(",")) if isinstance(sizes, str) else sizes))
        self.datatype, self.version = facts["datatype"], facts["version"]
        return self

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a handle's values are on the server; call .numpy() to fetch them")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} @{self.name} {self.datatype} {list(self.shape)}, version {self.version}>"


def is_tensor(obj: object) -> TypeGuard[BaseHandle]:
    """Whether `obj` is a handle."""
    return isinstance(obj, BaseHandle)
