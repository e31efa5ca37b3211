"""The part of a handle that both clients share. It refers to a resident tensor or an expression that has not run."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeGuard

from opserve_client._wire.tensors import DATATYPES, NAMES, Array, DType

_serials = itertools.count()


@dataclass(eq=False)
class Node:
    """A step of a pipeline. Its arguments are handles, arrays and plain values."""

    action: dict[str, Any]  # This is {"op": ...}, perhaps with a table, or {"model": ...}, perhaps with a version.
    args: dict[str, Any]
    owner: Any = None  # If the step needs a server's tensors or models, this is a client of that server.
    serial: int = field(default_factory=lambda: next(_serials))  # A node's serial is higher than those of its inputs.

    @property
    def writes(self) -> bool:
        """Return whether this step changes a keyed table."""
        return "table" in self.action and self.action["op"] in ("upsert", "add", "delete")

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy takes a new serial, since each process has its own counter.
        return Node, (self.action, self.args, self.owner)


def model_node(model: str, version: int | str | None, args: dict[str, Any], owner: Any) -> Node:
    action: dict[str, Any] = {"model": model}
    if version is not None:
        action["version"] = version
    return Node(action, args, owner)


@dataclass(frozen=True, eq=False)
class Placeholder:
    """A declared input of a saved pipeline."""

    name: str
    datatype: str
    shape: tuple[int, ...]


class Reference:
    """The base class of handles. It records which tensor a handle refers to, and has no op methods."""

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
    def _owner(self) -> Any:
        """Return a client of the server that owns this handle. Local arrays and placeholders have no owner."""
        if isinstance(self._source, Node):
            return self._source.owner
        return self._client if self._is_resident else None

    @property
    def name(self) -> str:
        if not isinstance(self._source, str):
            raise AttributeError  # Python then calls `__getattr__`, which gives the message.
        return self._source

    @property
    def dtype(self) -> DType:
        return DATATYPES[self.datatype]

    def _update_metadata(self, metadata: Mapping[str, Any]) -> Self:
        """Update the shape, datatype and version from metadata, or from the response parameters of a write."""
        sizes = metadata["shape"]
        if isinstance(sizes, str):  # A response parameter gives the shape as text, such as "2,3".
            sizes = [size for size in sizes.split(",") if size]
        self.shape = tuple(map(int, sizes))
        self.datatype = metadata["datatype"]
        self.version = metadata["version"]
        return self

    def __getstate__(self) -> tuple[list[Node], dict[str, Any]]:
        # Listing the nodes first, in dependency order, lets a long expression be copied without deep recursion.
        return upstream_nodes([self]), vars(self)

    def __setstate__(self, state: tuple[list[Node], dict[str, Any]]) -> None:
        _, attributes = state
        vars(self).update(attributes)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            if name in ("shape", "ndim", "datatype", "dtype", "version", "name"):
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
    """Return whether `obj` is a handle."""
    return isinstance(obj, Reference)


def upstream_nodes(roots: Iterable[Any]) -> list[Node]:
    """Return every node that `roots` depend on, each after the nodes that it reads."""
    found: set[Node] = set()
    waiting = list(roots)
    while waiting:
        item = waiting.pop()
        node = item._source if is_tensor(item) else item
        if isinstance(node, Node) and node not in found:
            found.add(node)
            waiting += node.args.values()
    return sorted(found, key=lambda node: node.serial)
