"""A client's method for each op. `make generate` writes this file from the op catalogue: do not edit it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, Unpack

from numpy.typing import DTypeLike

from opserve_client._options import Options
from opserve_client._values import TensorLike

Result = TypeVar("Result")
Results = TypeVar("Results")

INDEX_ARGUMENTS = frozenset(["index", "indices", "offsets", "segment_ids"])
TYPED_LIKE_X = frozenset(["updates", "weights"])
# In these, a list for x or y may take the other's type.
FITTING_OPS = frozenset(
    [
        "add",
        "bitwise_and",
        "bitwise_and_",
        "bitwise_or",
        "bitwise_or_",
        "bitwise_xor",
        "bitwise_xor_",
        "concat",
        "divide",
        "matmul",
        "multiply",
        "subtract",
        "where",
    ]
)


class OpMethods(ABC, Generic[Result, Results]):
    @abstractmethod
    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Any: ...

    def max(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The largest value; NaN if there is one."""
        result: Result = self._op(
            "max", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def min(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The smallest value; NaN if there is one."""
        result: Result = self._op(
            "min", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def sum(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The sum. Integers widen to 64 bits, and wrap there."""
        result: Result = self._op(
            "sum", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def mean(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The mean. An integer mean is exact, truncated toward zero."""
        result: Result = self._op(
            "mean", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def prod(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The product. Integers widen to 64 bits, and wrap there."""
        result: Result = self._op(
            "prod", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def all(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """Whether every value is nonzero."""
        result: Result = self._op(
            "all", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def any(
        self,
        x: TensorLike = None,
        *,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """Whether some value is nonzero."""
        result: Result = self._op(
            "any", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def argmax(
        self,
        x: TensorLike = None,
        *,
        axis: int | None = None,
        output_dtype: DTypeLike = "INT64",
        keep_dim: bool = False,
        flatten: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The position of the first largest value, or of the first NaN."""
        result: Result = self._op(
            "argmax",
            {"x": x},
            {"axis": axis, "output_dtype": output_dtype, "keep_dim": keep_dim, "flatten": flatten},
            options,
        )
        return result

    def argmin(
        self,
        x: TensorLike = None,
        *,
        axis: int | None = None,
        output_dtype: DTypeLike = "INT64",
        keep_dim: bool = False,
        flatten: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The position of the first smallest value, or of the first NaN."""
        result: Result = self._op(
            "argmin",
            {"x": x},
            {"axis": axis, "output_dtype": output_dtype, "keep_dim": keep_dim, "flatten": flatten},
            options,
        )
        return result

    def top_k(
        self, x: TensorLike = None, *, k: int, axis: int = -1, largest: bool = True, **options: Unpack[Options]
    ) -> Results:
        """The k best `values` and their `indices`, sorted. Ties go to the lower index, and NaN is the largest value."""
        result: Results = self._op("top_k", {"x": x}, {"k": k, "axis": axis, "largest": largest}, options)
        return result

    def segment_sum(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The sum of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_sum", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_mean(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The mean of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_mean", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_min(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The minimum of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_min", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_max(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The maximum of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_max", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x == y, by exact value."""
        result: Result = self._op("equal", {"x": x, "y": y}, {}, options)
        return result

    def equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`equal` in place: `x` becomes the result."""
        return self._op("equal_", {"x": x, "y": y}, {}, options)

    def not_equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x != y, by exact value."""
        result: Result = self._op("not_equal", {"x": x, "y": y}, {}, options)
        return result

    def not_equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`not_equal` in place: `x` becomes the result."""
        return self._op("not_equal_", {"x": x, "y": y}, {}, options)

    def less_than(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x < y, by exact value."""
        result: Result = self._op("less_than", {"x": x, "y": y}, {}, options)
        return result

    def less_than_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_than` in place: `x` becomes the result."""
        return self._op("less_than_", {"x": x, "y": y}, {}, options)

    def less(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """An alias of `less_than`."""
        result: Result = self._op("less", {"x": x, "y": y}, {}, options)
        return result

    def less_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_than` in place: `x` becomes the result."""
        return self._op("less_", {"x": x, "y": y}, {}, options)

    def less_equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x <= y, by exact value."""
        result: Result = self._op("less_equal", {"x": x, "y": y}, {}, options)
        return result

    def less_equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_equal` in place: `x` becomes the result."""
        return self._op("less_equal_", {"x": x, "y": y}, {}, options)

    def greater_than(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x > y, by exact value."""
        result: Result = self._op("greater_than", {"x": x, "y": y}, {}, options)
        return result

    def greater_than_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`greater_than` in place: `x` becomes the result."""
        return self._op("greater_than_", {"x": x, "y": y}, {}, options)

    def greater_equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x >= y, by exact value."""
        result: Result = self._op("greater_equal", {"x": x, "y": y}, {}, options)
        return result

    def greater_equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`greater_equal` in place: `x` becomes the result."""
        return self._op("greater_equal_", {"x": x, "y": y}, {}, options)

    def equal_all(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether the shapes are identical and every pair is equal."""
        result: Result = self._op("equal_all", {"x": x, "y": y}, {}, options)
        return result

    def isclose(
        self,
        x: TensorLike = None,
        y: TensorLike = None,
        *,
        rtol: float = 1e-05,
        atol: float = 1e-08,
        equal_nan: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """Whether x is within atol + rtol * abs(y) of y."""
        result: Result = self._op(
            "isclose", {"x": x, "y": y}, {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}, options
        )
        return result

    def allclose(
        self,
        x: TensorLike = None,
        y: TensorLike = None,
        *,
        rtol: float = 1e-05,
        atol: float = 1e-08,
        equal_nan: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """Whether `isclose` holds for every pair."""
        result: Result = self._op(
            "allclose", {"x": x, "y": y}, {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}, options
        )
        return result

    def logical_and(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether both x and y are nonzero."""
        result: Result = self._op("logical_and", {"x": x, "y": y}, {}, options)
        return result

    def logical_and_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_and` in place: `x` becomes the result."""
        return self._op("logical_and_", {"x": x, "y": y}, {}, options)

    def logical_or(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x or y is nonzero."""
        result: Result = self._op("logical_or", {"x": x, "y": y}, {}, options)
        return result

    def logical_or_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_or` in place: `x` becomes the result."""
        return self._op("logical_or_", {"x": x, "y": y}, {}, options)

    def logical_xor(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether exactly one of x and y is nonzero."""
        result: Result = self._op("logical_xor", {"x": x, "y": y}, {}, options)
        return result

    def logical_xor_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_xor` in place: `x` becomes the result."""
        return self._op("logical_xor_", {"x": x, "y": y}, {}, options)

    def logical_not(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x is zero."""
        result: Result = self._op("logical_not", {"x": x}, {}, options)
        return result

    def logical_not_(self, x: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_not` in place: `x` becomes the result."""
        return self._op("logical_not_", {"x": x}, {}, options)

    def bitwise_and(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The bitwise AND of two tensors of one type."""
        result: Result = self._op("bitwise_and", {"x": x, "y": y}, {}, options)
        return result

    def bitwise_and_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_and` in place: `x` becomes the result."""
        return self._op("bitwise_and_", {"x": x, "y": y}, {}, options)

    def bitwise_or(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The bitwise OR of two tensors of one type."""
        result: Result = self._op("bitwise_or", {"x": x, "y": y}, {}, options)
        return result

    def bitwise_or_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_or` in place: `x` becomes the result."""
        return self._op("bitwise_or_", {"x": x, "y": y}, {}, options)

    def bitwise_xor(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The bitwise XOR of two tensors of one type."""
        result: Result = self._op("bitwise_xor", {"x": x, "y": y}, {}, options)
        return result

    def bitwise_xor_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_xor` in place: `x` becomes the result."""
        return self._op("bitwise_xor_", {"x": x, "y": y}, {}, options)

    def bitwise_not(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Every bit of x inverted."""
        result: Result = self._op("bitwise_not", {"x": x}, {}, options)
        return result

    def bitwise_not_(self, x: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_not` in place: `x` becomes the result."""
        return self._op("bitwise_not_", {"x": x}, {}, options)

    def bitwise_invert(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """An alias of `bitwise_not`."""
        result: Result = self._op("bitwise_invert", {"x": x}, {}, options)
        return result

    def bitwise_invert_(self, x: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_not` in place: `x` becomes the result."""
        return self._op("bitwise_invert_", {"x": x}, {}, options)

    def is_empty(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x has no elements."""
        result: Result = self._op("is_empty", {"x": x}, {}, options)
        return result

    def gather(
        self,
        x: TensorLike = None,
        indices: TensorLike = None,
        *,
        axis: int = 0,
        batch_dims: int = 0,
        **options: Unpack[Options],
    ) -> Result:
        """The slices of x along an axis, at the given indices."""
        result: Result = self._op(
            "gather", {"x": x, "indices": indices}, {"axis": axis, "batch_dims": batch_dims}, options
        )
        return result

    def gather_nd(self, x: TensorLike = None, index: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The slices of x at the coordinates along the last axis of index."""
        result: Result = self._op("gather_nd", {"x": x, "index": index}, {}, options)
        return result

    def scatter_nd(
        self, index: TensorLike, updates: TensorLike, *, shape: int | Sequence[int], **options: Unpack[Options]
    ) -> Result:
        """Zeros of the given shape, with updates added at the coordinates in index."""
        result: Result = self._op("scatter_nd", {"index": index, "updates": updates}, {"shape": shape}, options)
        return result

    def scatter_nd_add(
        self, x: TensorLike = None, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x with updates added at the coordinates in index. Duplicates add up."""
        result: Result = self._op("scatter_nd_add", {"x": x, "index": index, "updates": updates}, {}, options)
        return result

    def scatter_nd_add_(
        self, x: TensorLike = None, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[Options]
    ) -> Any:
        """`scatter_nd_add` in place: `x` becomes the result."""
        return self._op("scatter_nd_add_", {"x": x, "index": index, "updates": updates}, {}, options)

    def embedding_bag(
        self,
        x: TensorLike = None,
        indices: TensorLike = None,
        segment_ids: TensorLike = None,
        offsets: TensorLike = None,
        weights: TensorLike = None,
        *,
        mode: str = "sum",
        num_segments: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The rows of x at the indices, reduced bag by bag, without the gathered rows in between."""
        result: Result = self._op(
            "embedding_bag",
            {"x": x, "indices": indices, "segment_ids": segment_ids, "offsets": offsets, "weights": weights},
            {"mode": mode, "num_segments": num_segments},
            options,
        )
        return result

    def scatter_nd_update(
        self, x: TensorLike = None, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x with the slices at the coordinates in index replaced by updates. The last duplicate wins."""
        result: Result = self._op("scatter_nd_update", {"x": x, "index": index, "updates": updates}, {}, options)
        return result

    def scatter_nd_update_(
        self, x: TensorLike = None, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[Options]
    ) -> Any:
        """`scatter_nd_update` in place: `x` becomes the result."""
        return self._op("scatter_nd_update_", {"x": x, "index": index, "updates": updates}, {}, options)

    def full(
        self, *, shape: int | Sequence[int], value: float, datatype: DTypeLike | None = None, **options: Unpack[Options]
    ) -> Any:
        """A tensor with one value throughout."""
        return self._op("full", {}, {"shape": shape, "value": value, "datatype": datatype}, options)

    def add(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """x + y."""
        result: Result = self._op("add", {"x": x, "y": y}, {}, options)
        return result

    def subtract(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """x - y."""
        result: Result = self._op("subtract", {"x": x, "y": y}, {}, options)
        return result

    def multiply(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """x * y."""
        result: Result = self._op("multiply", {"x": x, "y": y}, {}, options)
        return result

    def divide(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """x / y. At least one must be a float."""
        result: Result = self._op("divide", {"x": x, "y": y}, {}, options)
        return result

    def where(
        self, condition: TensorLike = None, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x where the condition is nonzero, and y elsewhere."""
        result: Result = self._op("where", {"condition": condition, "x": x, "y": y}, {}, options)
        return result

    def matmul(
        self, x: TensorLike = None, y: TensorLike = None, *, transpose_y: bool = False, **options: Unpack[Options]
    ) -> Result:
        """The matrix product, as in NumPy. At least one of x and y must be a float."""
        result: Result = self._op("matmul", {"x": x, "y": y}, {"transpose_y": transpose_y}, options)
        return result

    def sigmoid(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """1 / (1 + exp(-x))."""
        result: Result = self._op("sigmoid", {"x": x}, {}, options)
        return result

    def softmax(self, x: TensorLike = None, *, axis: int = -1, **options: Unpack[Options]) -> Result:
        """exp(x), scaled to sum to 1 along an axis."""
        result: Result = self._op("softmax", {"x": x}, {"axis": axis}, options)
        return result

    def normalize(self, x: TensorLike = None, *, axis: int = -1, **options: Unpack[Options]) -> Result:
        """x scaled to an L2 norm of 1 along an axis. A zero vector stays zero."""
        result: Result = self._op("normalize", {"x": x}, {"axis": axis}, options)
        return result

    def concat(
        self, x: TensorLike = None, y: TensorLike = None, *, axis: int = 0, **options: Unpack[Options]
    ) -> Result:
        """x and y joined along an axis."""
        result: Result = self._op("concat", {"x": x, "y": y}, {"axis": axis}, options)
        return result

    def cast(self, x: TensorLike = None, *, datatype: DTypeLike, **options: Unpack[Options]) -> Result:
        """x in another datatype. A float that an integer type cannot hold is an error."""
        result: Result = self._op("cast", {"x": x}, {"datatype": datatype}, options)
        return result

    def reshape(self, x: TensorLike = None, *, shape: int | Sequence[int], **options: Unpack[Options]) -> Result:
        """The same elements, in C order, in another shape."""
        result: Result = self._op("reshape", {"x": x}, {"shape": shape}, options)
        return result

    def transpose(
        self, x: TensorLike = None, *, perm: int | Sequence[int] | None = None, **options: Unpack[Options]
    ) -> Result:
        """x with its axes in another order."""
        result: Result = self._op("transpose", {"x": x}, {"perm": perm}, options)
        return result

    def unsqueeze(self, x: TensorLike = None, *, axis: int, **options: Unpack[Options]) -> Result:
        """x with a new axis of size 1."""
        result: Result = self._op("unsqueeze", {"x": x}, {"axis": axis}, options)
        return result

    def nonzero(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The coordinates of the nonzero elements, as INT64 [count, rank], ready for `gather_nd`."""
        result: Result = self._op("nonzero", {"x": x}, {}, options)
        return result
