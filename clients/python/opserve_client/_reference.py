"""What every handle is, whichever client made it: a resident tensor, or an expression that has not run yet."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeGuard

from opserve_client._wire.tensors import DATATYPES, NAMES, Array, DType

_serials = itertools.count()


@dataclass(eq=False)
class Node:
    """A step of a pipeline. Its arguments are handles, arrays and plain values."""

    action: dict[str, Any]  # {"op": ...}, or {"model": ...} and perhaps its version
    args: dict[str, Any]
    serial: int = field(default_factory=lambda: next(_serials))  # later than that of any node that it reads


def model_node(model: str, version: int | str | None, args: dict[str, Any]) -> Node:
    return Node({"model": model} if version is None else {"model": model, "version": version}, args)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """A declared input of a saved pipeline."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class Reference:
    """A handle's identity, without its methods."""

    shape: tuple[int, ...]
    datatype: str
    version: int

    def __init__(self, client: Any, source: str | Node | Placeholder | Array, output: str | None = None) -> None:
        self._client = client
        self._source = source.removeprefix("@") if isinstance(source, str) else source
        self._output = output
        if not isinstance(source, str | Node):
            self.shape = source.shape
            self.datatype = source.datatype if isinstance(source, Placeholder) else NAMES[source.dtype]

    @property
    def _is_resident(self) -> bool:
        return isinstance(self._source, str)

    @property
    def name(self) -> str:
        if not isinstance(self._source, str):
            raise AttributeError
        return self._source

    @property
    def dtype(self) -> DType:
        return DATATYPES[self.datatype]

    def _learn(self, facts: Mapping[str, Any]) -> Self:
        """Take in metadata, or the response parameters of a write."""
        sizes = facts["shape"]
        self.shape = tuple(map(int, filter(None, sizes.split(",")) if isinstance(sizes, str) else sizes))
        self.datatype, self.version = facts["datatype"], facts["version"]
        return self

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name in ("shape", "datatype", "dtype", "version", "name"):
                raise AttributeError(
                    f"an expression that has not run has no {name}; call .numpy(), or store it with out="
                )
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("a handle's values are on the server; call .numpy() to fetch them")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "a handle has no truth value until it is fetched: use bool(handle.any().numpy()) or .all(),"
            " and combine conditions with &, | and ~"
        )

    def __repr__(self) -> str:
        if self._is_resident:
            return f"<{type(self).__name__} @{self.name} {self.datatype} {list(self.shape)}, version {self.version}>"
        return f"<{type(self).__name__}, not yet run>"


def is_tensor(obj: object) -> TypeGuard[Reference]:
    """Whether `obj` is a handle."""
    return isinstance(obj, Reference)
