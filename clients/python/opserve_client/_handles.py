"""Handles to tensors on the server. Their methods and operators build a pipeline, which `.numpy()` runs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from numpy.typing import DTypeLike

from opserve_client import _calls
from opserve_client._conditions import check_where
from opserve_client._handle_methods import OUTPUTS, HandleMethods
from opserve_client._indexing import indexed, row_update
from opserve_client._operands import model_arguments, op_arguments, resolve_aliases
from opserve_client._options import Options
from opserve_client._owners import first_owner
from opserve_client._reference import Node, Placeholder, Reference, model_node
from opserve_client._values import TensorLike, as_datatype, as_tensor
from opserve_client._wire.tensors import Array

if TYPE_CHECKING:
    from opserve_client._async_client import AsyncClient
    from opserve_client._client import Client

H = TypeVar("H", bound="BaseHandle")


def _operator(op: str, reflected: bool = False) -> Callable[[H, TensorLike], H]:
    def apply(self: H, other: TensorLike) -> H:
        result: H = self._op(op, {"x": other, "y": self} if reflected else {"x": self, "y": other}, {}, {})
        return result

    return apply


def _augmented(op: str, symbol: str) -> Callable[[H, TensorLike], H]:
    def apply(self: H, other: TensorLike) -> H:
        if self._is_resident:
            raise TypeError(
                f"w {symbol}= y would not write @{self.name}; to write it,"
                f" call w.{op}(y, out=w), and to build an expression, write w = w {symbol} y"
            )
        return _operator(op)(self, other)

    return apply


class BaseHandle(Reference, HandleMethods):
    __array_ufunc__ = None  # This makes NumPy leave `array < handle` to the handle, without fetching its values.

    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Any:
        runs = op.endswith("_") or options.get("out") is not None
        if "timeout" in options and not runs:
            raise TypeError(f"{op}() on a handle sends nothing yet; give the timeout to .numpy()")
        client, owner = self._client, first_owner([self, *tensors.values(), *parameters.values(), *options.values()])
        # A local value suits any server, so it takes the other handles' client, unless that mixes async and blocking.
        if owner and owner._handle_type is type(self) and owner._transport.address != client._transport.address:
            client = owner
        declared = resolve_aliases(op, tensors, parameters, options)
        if op == "where":
            check_where(op_arguments(op, *declared, {}))
        if runs:
            return client._op(op, tensors, parameters, options)
        node = Node({"op": op}, op_arguments(op, *declared, options), owner)
        if op in OUTPUTS:
            return {output: type(self)(client, node, output) for output in OUTPUTS[op]}
        return type(self)(client, node)

    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __lt__, __le__ = _operator("less_than"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater_than"), _operator("greater_equal")
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __iand__, __ior__ = _augmented("bitwise_and", "&"), _augmented("bitwise_or", "|")
    __ixor__, __imatmul__ = _augmented("bitwise_xor", "^"), _augmented("matmul", "@")
    __iadd__, __isub__ = _augmented("add", "+"), _augmented("subtract", "-")
    __imul__, __itruediv__ = _augmented("multiply", "*"), _augmented("divide", "/")
    __ifloordiv__, __imod__ = _augmented("floor_divide", "//"), _augmented("remainder", "%")
    __ipow__ = _augmented("pow", "**")

    def __invert__(self) -> Self:
        return self.bitwise_not()

    def __neg__(self) -> Self:
        return self.multiply(-1)

    def __abs__(self) -> Self:
        return self.abs()

    def __getitem__(self, key: Any) -> Self:
        result: Self = indexed(self, key)
        return result

    def __len__(self) -> int:
        if not hasattr(self, "shape"):
            raise TypeError("an expression that has not run has no length; call .numpy(), or use .shape_of()")
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    __iter__ = None  # A loop over rows would send a request for each, or on an expression never end.
    __reversed__ = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Self:
        return self.transpose()

    def astype(self, dtype: DTypeLike) -> Self:
        return self.cast(dtype)


class Handle(BaseHandle):
    """A tensor on the server. A resident one's `shape`, `datatype` and `version` date from this handle's last call."""

    _client: "Client"

    def numpy(self, *, backend: str | None = None, timeout: float | None = None) -> Array:
        """Fetch the values, in one request."""
        return self._client._run(_calls.fetch_one(self, backend), timeout)

    def item(self, *, timeout: float | None = None) -> Any:
        """Fetch the one element, as a Python value."""
        return self.numpy(timeout=timeout).item()

    def __setitem__(self, key: Any, rows: TensorLike) -> None:
        self.scatter_nd_update_(*row_update(self, key, rows))

    def refresh(self, *, timeout: float | None = None) -> Self:
        """Ask the server for a resident tensor's current shape, datatype and version."""
        return self._client._run(_calls.refresh(self), timeout)

    def delete(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        self._client._run(_calls.delete(self, if_version), timeout)


class AsyncHandle(BaseHandle):
    """The `Handle` of an `AsyncClient`. Await the methods that send a request, but not those that build expressions."""

    _client: "AsyncClient"

    async def numpy(self, *, backend: str | None = None, timeout: float | None = None) -> Array:
        return await self._client._run(_calls.fetch_one(self, backend), timeout)

    async def item(self, *, timeout: float | None = None) -> Any:
        return (await self.numpy(timeout=timeout)).item()

    def __setitem__(self, key: Any, rows: TensorLike) -> None:
        raise TypeError("an assignment cannot be awaited; use `await t.scatter_nd_update_(ids[:, None], rows)`")

    async def refresh(self, *, timeout: float | None = None) -> Self:
        return await self._client._run(_calls.refresh(self), timeout)

    async def delete(self, *, if_version: int | None = None, timeout: float | None = None) -> None:
        await self._client._run(_calls.delete(self, if_version), timeout)


class ModelOutputs(Generic[H]):
    """The outputs of a model call that has not run yet, by name."""

    __iter__ = None  # Only the server knows the output names, so they cannot be listed.

    def __init__(self, handle_for: Callable[[str], H]) -> None:
        self._handle_for = handle_for

    def __getitem__(self, output: str) -> H:
        return self._handle_for(output)


class LazyMethods(Generic[H]):
    """The methods of both clients that start an expression. They send nothing."""

    _handle_type: type[H]

    def lazy(self, tensor: TensorLike) -> H:
        """Wrap a local tensor in a handle. The tensor is not copied, and is sent with each request that needs it."""
        return self._handle_type(self, as_tensor("tensor", tensor))

    def placeholder(self, name: str, datatype: Any, shape: Sequence[int]) -> H:
        """Declare an input of a pipeline that will be saved. A size of -1 matches any size."""
        return self._handle_type(self, Placeholder(name, as_datatype(datatype), tuple(map(int, shape))))

    def lazy_infer(
        self, model: str, inputs: Mapping[str, TensorLike], *, version: int | str | None = None
    ) -> ModelOutputs[H]:
        """Build a model call as a step of an expression, and return handles to its outputs by name."""
        node = model_node(model, version, model_arguments(inputs), self)
        return ModelOutputs(partial(self._handle_type, self, node))
