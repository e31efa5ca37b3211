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
from opserve_client._own_calls import op_node
from opserve_client._owners import first_owner
from opserve_client._reference import Node, Placeholder, Reference, model_node
from opserve_client._values import TensorLike, as_datatype, as_tensor
from opserve_client._wire.tensors import Array

if TYPE_CHECKING:
    from opserve_client._async_client import AsyncClient
    from opserve_client._client import Client

H = TypeVar("H", bound="BaseHandle")


def _operator(op: str, reflected: bool = False) -> Callable[[H, TensorLike], H]:
    """Return a binary operator's method. A reflected one, such as `__radd__`, has the handle on the right."""

    def apply(self: H, other: TensorLike) -> H:
        operands = {"x": other, "y": self} if reflected else {"x": self, "y": other}
        result: H = self._op(op, operands, {}, {})
        return result

    return apply


def _augmented(op: str, symbol: str) -> Callable[[H, TensorLike], H]:
    """Return the method for an operator such as `+=`. It refuses a resident tensor, since it would not write it."""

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
        runs_now = op.endswith("_") or options.get("out") is not None
        if "timeout" in options and not runs_now:
            raise TypeError(f"{op}() on a handle sends nothing yet; give the timeout to .numpy()")
        client = self._client
        owner = first_owner([self, *tensors.values(), *parameters.values(), *options.values()])
        # A handle to a local array belongs to no server, so it adopts the client of the other operands.
        # It keeps its own client if one of the two is blocking and the other is async.
        if owner and owner._handle_type is type(self) and owner._transport.address != client._transport.address:
            client = owner
        resolved_tensors, resolved_parameters = resolve_aliases(op, tensors, parameters, options)
        if op == "where":
            check_where(op_arguments(op, resolved_tensors, resolved_parameters, {}))
        if runs_now:
            return client._op(op, tensors, parameters, options)
        node = Node({"op": op}, op_arguments(op, resolved_tensors, resolved_parameters, options), owner)
        if op in OUTPUTS:
            return {output: type(self)(client, node, output) for output in OUTPUTS[op]}
        return type(self)(client, node)

    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __lt__ = _operator("less_than")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater_than")
    __ge__ = _operator("greater_equal")
    __and__ = _operator("bitwise_and")
    __rand__ = _operator("bitwise_and", reflected=True)
    __or__ = _operator("bitwise_or")
    __ror__ = _operator("bitwise_or", reflected=True)
    __xor__ = _operator("bitwise_xor")
    __rxor__ = _operator("bitwise_xor", reflected=True)
    __add__ = _operator("add")
    __radd__ = _operator("add", reflected=True)
    __sub__ = _operator("subtract")
    __rsub__ = _operator("subtract", reflected=True)
    __mul__ = _operator("multiply")
    __rmul__ = _operator("multiply", reflected=True)
    __truediv__ = _operator("divide")
    __rtruediv__ = _operator("divide", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__ = _operator("remainder")
    __rmod__ = _operator("remainder", reflected=True)
    __pow__ = _operator("pow")
    __rpow__ = _operator("pow", reflected=True)
    __matmul__ = _operator("matmul")
    __rmatmul__ = _operator("matmul", reflected=True)
    __iand__ = _augmented("bitwise_and", "&")
    __ior__ = _augmented("bitwise_or", "|")
    __ixor__ = _augmented("bitwise_xor", "^")
    __imatmul__ = _augmented("matmul", "@")
    __iadd__ = _augmented("add", "+")
    __isub__ = _augmented("subtract", "-")
    __imul__ = _augmented("multiply", "*")
    __itruediv__ = _augmented("divide", "/")
    __ifloordiv__ = _augmented("floor_divide", "//")
    __imod__ = _augmented("remainder", "%")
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

    __iter__ = None  # A loop would send a request for each row, and would never end on an expression.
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
    """A tensor on the server.

    For a resident tensor, `shape`, `datatype` and `version` are as of this handle's last call.
    """

    _client: "Client"

    def numpy(self, *, backend: str | None = None, timeout: float | None = None) -> Array:
        """Fetch the values, in one request."""
        return self._client._run(_calls.fetch_one(self, backend), timeout)

    def item(self, *, timeout: float | None = None) -> Any:
        """Fetch the one element, as a Python value."""
        return self.numpy(timeout=timeout).item()

    def __setitem__(self, key: Any, rows: TensorLike) -> None:
        index, updates = row_update(self, key, rows)
        self.scatter_nd_update_(index, updates)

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
        values = await self.numpy(timeout=timeout)
        return values.item()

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

    def lazy_call(self, op: str, /, *, output: str = "out", **arguments: Any) -> H:
        """Build a call of any op, a plug-in too, as a step of an expression. `output` chooses among several."""
        return self._handle_type(self, op_node(self, op, arguments), output)

    def lazy_infer(
        self, model: str, inputs: Mapping[str, TensorLike], *, version: int | str | None = None
    ) -> ModelOutputs[H]:
        """Build a model call as a step of an expression, and return handles to its outputs by name."""
        node = model_node(model, version, model_arguments(inputs), self)
        return ModelOutputs(partial(self._handle_type, self, node))
