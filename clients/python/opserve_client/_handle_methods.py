"""A handle's method for each op. `make generate` writes this file from the op catalogue: do not edit it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, Unpack

from numpy.typing import DTypeLike

from opserve_client._op_methods import (
    AxisKeepDimOptions,
    AxisOptions,
    DimsKeepDimOptions,
    IndexOptions,
    IndicesAxisOptions,
    IndicesOptions,
)
from opserve_client._options import Options
from opserve_client._values import TensorLike

# These are the ops that have several outputs.
OUTPUTS = {"top_k": ("values", "indices"), "nearest": ("scores", "indices"), "unique": ("values", "inverse", "counts")}
# These ops return BOOL.
PREDICATES = frozenset(
    [
        "all",
        "allclose",
        "any",
        "equal",
        "equal_all",
        "greater_equal",
        "greater_than",
        "is_empty",
        "isclose",
        "isin",
        "less",
        "less_equal",
        "less_than",
        "logical_and",
        "logical_not",
        "logical_or",
        "logical_xor",
        "not_equal",
    ]
)


class HandleMethods(ABC):
    @abstractmethod
    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Any: ...

    def max(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """The largest value; NaN if there is one."""
        result: Self = self._op(
            "max", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def min(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """The smallest value; NaN if there is one."""
        result: Self = self._op(
            "min", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def sum(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """The sum. Integers widen to 64 bits, and wrap there."""
        result: Self = self._op(
            "sum", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def mean(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """The mean. An integer mean is exact, truncated toward zero."""
        result: Self = self._op(
            "mean", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def prod(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """The product. Integers widen to 64 bits, and wrap there."""
        result: Self = self._op(
            "prod", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def all(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """Whether every value is nonzero."""
        result: Self = self._op(
            "all", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def any(
        self,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Self:
        """Whether some value is nonzero."""
        result: Self = self._op(
            "any", {"x": self}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def argmax(
        self,
        axis: int | None = None,
        output_dtype: DTypeLike = "INT64",
        keep_dim: bool = False,
        flatten: bool = False,
        **options: Unpack[AxisKeepDimOptions],
    ) -> Self:
        """The position of the first largest value, or of the first NaN."""
        result: Self = self._op(
            "argmax",
            {"x": self},
            {"axis": axis, "output_dtype": output_dtype, "keep_dim": keep_dim, "flatten": flatten},
            options,
        )
        return result

    def argmin(
        self,
        axis: int | None = None,
        output_dtype: DTypeLike = "INT64",
        keep_dim: bool = False,
        flatten: bool = False,
        **options: Unpack[AxisKeepDimOptions],
    ) -> Self:
        """The position of the first smallest value, or of the first NaN."""
        result: Self = self._op(
            "argmin",
            {"x": self},
            {"axis": axis, "output_dtype": output_dtype, "keep_dim": keep_dim, "flatten": flatten},
            options,
        )
        return result

    def top_k(
        self,
        k: int | None = None,
        axis: int = -1,
        largest: bool = True,
        clamp: bool = False,
        **options: Unpack[AxisOptions],
    ) -> dict[str, Self]:
        """The k best `values` and their `indices`, sorted. Ties go to the lower index, and NaN is the largest value."""
        result: dict[str, Self] = self._op(
            "top_k", {"x": self}, {"k": k, "axis": axis, "largest": largest, "clamp": clamp}, options
        )
        return result

    def cumsum(self, axis: int | None = None, **options: Unpack[AxisOptions]) -> Self:
        """The running sums along an axis, with the type and accuracy of `sum`."""
        result: Self = self._op("cumsum", {"x": self}, {"axis": axis}, options)
        return result

    def segment_sum(
        self,
        segment_ids: TensorLike = None,
        num_segments: int | None = None,
        output_dtype: DTypeLike | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """The sum of the rows that share an id. An empty segment is 0."""
        result: Self = self._op(
            "segment_sum",
            {"data": self, "segment_ids": segment_ids},
            {"num_segments": num_segments, "output_dtype": output_dtype},
            options,
        )
        return result

    def segment_mean(
        self, segment_ids: TensorLike = None, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Self:
        """The mean of the rows that share an id. An empty segment is 0."""
        result: Self = self._op(
            "segment_mean", {"data": self, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_min(
        self, segment_ids: TensorLike = None, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Self:
        """The minimum of the rows that share an id. An empty segment is 0."""
        result: Self = self._op(
            "segment_min", {"data": self, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_max(
        self, segment_ids: TensorLike = None, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Self:
        """The maximum of the rows that share an id. An empty segment is 0."""
        result: Self = self._op(
            "segment_max", {"data": self, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_softmax(
        self, segment_ids: TensorLike = None, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Self:
        """`softmax` over the rows that share an id. It has the shape of data."""
        result: Self = self._op(
            "segment_softmax", {"data": self, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def equal(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x == y, by exact value."""
        result: Self = self._op("equal", {"x": self, "y": y}, {}, options)
        return result

    def equal_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`equal` in place: `x` becomes the result."""
        return self._op("equal_", {"x": self, "y": y}, {}, options)

    def not_equal(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x != y, by exact value."""
        result: Self = self._op("not_equal", {"x": self, "y": y}, {}, options)
        return result

    def not_equal_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`not_equal` in place: `x` becomes the result."""
        return self._op("not_equal_", {"x": self, "y": y}, {}, options)

    def less_than(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x < y, by exact value."""
        result: Self = self._op("less_than", {"x": self, "y": y}, {}, options)
        return result

    def less_than_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_than` in place: `x` becomes the result."""
        return self._op("less_than_", {"x": self, "y": y}, {}, options)

    def less(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """An alias of `less_than`."""
        result: Self = self._op("less", {"x": self, "y": y}, {}, options)
        return result

    def less_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_than` in place: `x` becomes the result."""
        return self._op("less_", {"x": self, "y": y}, {}, options)

    def less_equal(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x <= y, by exact value."""
        result: Self = self._op("less_equal", {"x": self, "y": y}, {}, options)
        return result

    def less_equal_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_equal` in place: `x` becomes the result."""
        return self._op("less_equal_", {"x": self, "y": y}, {}, options)

    def greater_than(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x > y, by exact value."""
        result: Self = self._op("greater_than", {"x": self, "y": y}, {}, options)
        return result

    def greater_than_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`greater_than` in place: `x` becomes the result."""
        return self._op("greater_than_", {"x": self, "y": y}, {}, options)

    def greater_equal(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x >= y, by exact value."""
        result: Self = self._op("greater_equal", {"x": self, "y": y}, {}, options)
        return result

    def greater_equal_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`greater_equal` in place: `x` becomes the result."""
        return self._op("greater_equal_", {"x": self, "y": y}, {}, options)

    def equal_all(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether the shapes are identical and every pair is equal."""
        result: Self = self._op("equal_all", {"x": self, "y": y}, {}, options)
        return result

    def isclose(
        self,
        y: TensorLike = None,
        rtol: float = 1e-05,
        atol: float = 1e-08,
        equal_nan: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """Whether x is within atol + rtol * abs(y) of y."""
        result: Self = self._op(
            "isclose", {"x": self, "y": y}, {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}, options
        )
        return result

    def allclose(
        self,
        y: TensorLike = None,
        rtol: float = 1e-05,
        atol: float = 1e-08,
        equal_nan: bool = False,
        **options: Unpack[Options],
    ) -> Self:
        """Whether `isclose` holds for every pair."""
        result: Self = self._op(
            "allclose", {"x": self, "y": y}, {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}, options
        )
        return result

    def logical_and(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether both x and y are nonzero."""
        result: Self = self._op("logical_and", {"x": self, "y": y}, {}, options)
        return result

    def logical_and_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_and` in place: `x` becomes the result."""
        return self._op("logical_and_", {"x": self, "y": y}, {}, options)

    def logical_or(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether x or y is nonzero."""
        result: Self = self._op("logical_or", {"x": self, "y": y}, {}, options)
        return result

    def logical_or_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_or` in place: `x` becomes the result."""
        return self._op("logical_or_", {"x": self, "y": y}, {}, options)

    def logical_xor(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether exactly one of x and y is nonzero."""
        result: Self = self._op("logical_xor", {"x": self, "y": y}, {}, options)
        return result

    def logical_xor_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_xor` in place: `x` becomes the result."""
        return self._op("logical_xor_", {"x": self, "y": y}, {}, options)

    def logical_not(self, **options: Unpack[Options]) -> Self:
        """Whether x is zero."""
        result: Self = self._op("logical_not", {"x": self}, {}, options)
        return result

    def logical_not_(self, **options: Unpack[Options]) -> Any:
        """`logical_not` in place: `x` becomes the result."""
        return self._op("logical_not_", {"x": self}, {}, options)

    def bitwise_and(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """The bitwise AND of two tensors of one type."""
        result: Self = self._op("bitwise_and", {"x": self, "y": y}, {}, options)
        return result

    def bitwise_and_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_and` in place: `x` becomes the result."""
        return self._op("bitwise_and_", {"x": self, "y": y}, {}, options)

    def bitwise_or(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """The bitwise OR of two tensors of one type."""
        result: Self = self._op("bitwise_or", {"x": self, "y": y}, {}, options)
        return result

    def bitwise_or_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_or` in place: `x` becomes the result."""
        return self._op("bitwise_or_", {"x": self, "y": y}, {}, options)

    def bitwise_xor(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """The bitwise XOR of two tensors of one type."""
        result: Self = self._op("bitwise_xor", {"x": self, "y": y}, {}, options)
        return result

    def bitwise_xor_(self, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_xor` in place: `x` becomes the result."""
        return self._op("bitwise_xor_", {"x": self, "y": y}, {}, options)

    def bitwise_not(self, **options: Unpack[Options]) -> Self:
        """Every bit of x inverted."""
        result: Self = self._op("bitwise_not", {"x": self}, {}, options)
        return result

    def bitwise_not_(self, **options: Unpack[Options]) -> Any:
        """`bitwise_not` in place: `x` becomes the result."""
        return self._op("bitwise_not_", {"x": self}, {}, options)

    def bitwise_invert(self, **options: Unpack[Options]) -> Self:
        """An alias of `bitwise_not`."""
        result: Self = self._op("bitwise_invert", {"x": self}, {}, options)
        return result

    def bitwise_invert_(self, **options: Unpack[Options]) -> Any:
        """`bitwise_not` in place: `x` becomes the result."""
        return self._op("bitwise_invert_", {"x": self}, {}, options)

    def is_empty(self, **options: Unpack[Options]) -> Self:
        """Whether x has no elements."""
        result: Self = self._op("is_empty", {"x": self}, {}, options)
        return result

    def gather(
        self, indices: TensorLike = None, axis: int = 0, batch_dims: int = 0, **options: Unpack[IndicesOptions]
    ) -> Self:
        """The slices of x along an axis, at the given indices."""
        result: Self = self._op(
            "gather", {"x": self, "indices": indices}, {"axis": axis, "batch_dims": batch_dims}, options
        )
        return result

    def take_along_axis(
        self, indices: TensorLike = None, axis: int = -1, **options: Unpack[IndicesAxisOptions]
    ) -> Self:
        """One element of x for each index along an axis, as PyTorch's `gather` gives. The other axes broadcast."""
        result: Self = self._op("take_along_axis", {"x": self, "indices": indices}, {"axis": axis}, options)
        return result

    def gather_nd(self, index: TensorLike = None, **options: Unpack[IndexOptions]) -> Self:
        """The slices of x at the coordinates along the last axis of index."""
        result: Self = self._op("gather_nd", {"x": self, "index": index}, {}, options)
        return result

    def scatter_nd(
        self, updates: TensorLike = None, shape: int | Sequence[int] | None = None, **options: Unpack[IndexOptions]
    ) -> Self:
        """Zeros of the given shape, with updates added at the coordinates in index."""
        result: Self = self._op("scatter_nd", {"index": self, "updates": updates}, {"shape": shape}, options)
        return result

    def scatter_nd_add(
        self, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[IndexOptions]
    ) -> Self:
        """x with updates added at the coordinates in index. Duplicates add up."""
        result: Self = self._op("scatter_nd_add", {"x": self, "index": index, "updates": updates}, {}, options)
        return result

    def scatter_nd_add_(
        self, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[IndexOptions]
    ) -> Any:
        """`scatter_nd_add` in place: `x` becomes the result."""
        return self._op("scatter_nd_add_", {"x": self, "index": index, "updates": updates}, {}, options)

    def embedding_bag(
        self,
        indices: TensorLike = None,
        segment_ids: TensorLike = None,
        offsets: TensorLike = None,
        weights: TensorLike = None,
        mode: str = "sum",
        num_segments: int | None = None,
        padding_idx: int | None = None,
        output_dtype: DTypeLike | None = None,
        **options: Unpack[IndicesOptions],
    ) -> Self:
        """The rows of x at the indices, reduced bag by bag, without the gathered rows in between."""
        result: Self = self._op(
            "embedding_bag",
            {"x": self, "indices": indices, "segment_ids": segment_ids, "offsets": offsets, "weights": weights},
            {"mode": mode, "num_segments": num_segments, "padding_idx": padding_idx, "output_dtype": output_dtype},
            options,
        )
        return result

    def scatter_nd_update(
        self, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[IndexOptions]
    ) -> Self:
        """x with the slices at the coordinates in index replaced by updates. The last duplicate wins."""
        result: Self = self._op("scatter_nd_update", {"x": self, "index": index, "updates": updates}, {}, options)
        return result

    def scatter_nd_update_(
        self, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[IndexOptions]
    ) -> Any:
        """`scatter_nd_update` in place: `x` becomes the result."""
        return self._op("scatter_nd_update_", {"x": self, "index": index, "updates": updates}, {}, options)

    def nearest(
        self,
        queries: TensorLike = None,
        mask: TensorLike = None,
        k: int = 10,
        metric: str = "dot",
        **options: Unpack[Options],
    ) -> dict[str, Self]:
        """The k rows of x that score best for each query, of those that the mask lets through, best first."""
        result: dict[str, Self] = self._op(
            "nearest", {"x": self, "queries": queries, "mask": mask}, {"k": k, "metric": metric}, options
        )
        return result

    def add(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x + y."""
        result: Self = self._op("add", {"x": self, "y": y}, {}, options)
        return result

    def subtract(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x - y."""
        result: Self = self._op("subtract", {"x": self, "y": y}, {}, options)
        return result

    def multiply(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x * y."""
        result: Self = self._op("multiply", {"x": self, "y": y}, {}, options)
        return result

    def divide(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x / y. At least one must be a float."""
        result: Self = self._op("divide", {"x": self, "y": y}, {}, options)
        return result

    def floor_divide(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x / y, rounded down. Dividing an integer by zero is an error."""
        result: Self = self._op("floor_divide", {"x": self, "y": y}, {}, options)
        return result

    def remainder(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """What `floor_divide` leaves over, with the sign of y."""
        result: Self = self._op("remainder", {"x": self, "y": y}, {}, options)
        return result

    def pow(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x to the power y. Integers are exact and wrap, and have no negative power."""
        result: Self = self._op("pow", {"x": self, "y": y}, {}, options)
        return result

    def maximum(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """The larger of x and y; NaN if either is."""
        result: Self = self._op("maximum", {"x": self, "y": y}, {}, options)
        return result

    def minimum(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """The smaller of x and y; NaN if either is."""
        result: Self = self._op("minimum", {"x": self, "y": y}, {}, options)
        return result

    def clip(self, min: TensorLike = None, max: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x, raised to min and then lowered to max."""
        result: Self = self._op("clip", {"x": self, "min": min, "max": max}, {}, options)
        return result

    def where(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """x where the condition is nonzero, and y elsewhere."""
        result: Self = self._op("where", {"condition": self, "x": x, "y": y}, {}, options)
        return result

    def matmul(self, y: TensorLike = None, transpose_y: bool = False, **options: Unpack[Options]) -> Self:
        """The matrix product, as in NumPy. At least one of x and y must be a float."""
        result: Self = self._op("matmul", {"x": self, "y": y}, {"transpose_y": transpose_y}, options)
        return result

    def abs(self, **options: Unpack[Options]) -> Self:
        """The magnitude of x. That of a complex number is real."""
        result: Self = self._op("abs", {"x": self}, {}, options)
        return result

    def round(self, **options: Unpack[Options]) -> Self:
        """The nearest whole number. A tie goes to the even one."""
        result: Self = self._op("round", {"x": self}, {}, options)
        return result

    def sqrt(self, **options: Unpack[Options]) -> Self:
        """The square root."""
        result: Self = self._op("sqrt", {"x": self}, {}, options)
        return result

    def exp(self, **options: Unpack[Options]) -> Self:
        """e to the power x, within 4 units in the last place."""
        result: Self = self._op("exp", {"x": self}, {}, options)
        return result

    def log(self, **options: Unpack[Options]) -> Self:
        """The natural logarithm, within 4 units in the last place."""
        result: Self = self._op("log", {"x": self}, {}, options)
        return result

    def sigmoid(self, **options: Unpack[Options]) -> Self:
        """1 / (1 + exp(-x))."""
        result: Self = self._op("sigmoid", {"x": self}, {}, options)
        return result

    def softmax(self, axis: int = -1, **options: Unpack[AxisOptions]) -> Self:
        """exp(x), scaled to sum to 1 along an axis."""
        result: Self = self._op("softmax", {"x": self}, {"axis": axis}, options)
        return result

    def log_softmax(self, axis: int = -1, **options: Unpack[AxisOptions]) -> Self:
        """The logarithm of `softmax`. Nothing overflows, and -inf stays -inf."""
        result: Self = self._op("log_softmax", {"x": self}, {"axis": axis}, options)
        return result

    def normalize(self, axis: int = -1, **options: Unpack[AxisOptions]) -> Self:
        """x scaled to an L2 norm of 1 along an axis. A zero vector stays zero."""
        result: Self = self._op("normalize", {"x": self}, {"axis": axis}, options)
        return result

    def concat(self, y: TensorLike = None, axis: int = 0, **options: Unpack[AxisOptions]) -> Self:
        """x and y joined along an axis."""
        result: Self = self._op("concat", {"x": self, "y": y}, {"axis": axis}, options)
        return result

    def cast(self, datatype: DTypeLike | None = None, **options: Unpack[Options]) -> Self:
        """x in another datatype. A float that an integer type cannot hold is an error."""
        result: Self = self._op("cast", {"x": self}, {"datatype": datatype}, options)
        return result

    def reshape(self, shape: int | Sequence[int] | None = None, **options: Unpack[Options]) -> Self:
        """The same elements, in C order, in another shape."""
        result: Self = self._op("reshape", {"x": self}, {"shape": shape}, options)
        return result

    def transpose(self, perm: int | Sequence[int] | None = None, **options: Unpack[Options]) -> Self:
        """x with its axes in another order."""
        result: Self = self._op("transpose", {"x": self}, {"perm": perm}, options)
        return result

    def unsqueeze(self, axis: int | None = None, **options: Unpack[AxisOptions]) -> Self:
        """x with a new axis of size 1."""
        result: Self = self._op("unsqueeze", {"x": self}, {"axis": axis}, options)
        return result

    def squeeze(self, axis: int | Sequence[int] | None = None, **options: Unpack[AxisOptions]) -> Self:
        """x without some axes of size 1."""
        result: Self = self._op("squeeze", {"x": self}, {"axis": axis}, options)
        return result

    def slice(
        self,
        starts: int | Sequence[int] | None = None,
        ends: int | Sequence[int] | None = None,
        axes: int | Sequence[int] | None = None,
        steps: int | Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """A part of x. Starts and ends count from the end if negative, and are clamped, as in Python."""
        result: Self = self._op(
            "slice", {"x": self}, {"starts": starts, "ends": ends, "axes": axes, "steps": steps}, options
        )
        return result

    def pad(
        self,
        before: int | Sequence[int] | None = None,
        after: int | Sequence[int] | None = None,
        value: float = 0,
        **options: Unpack[Options],
    ) -> Self:
        """x within a border of one value."""
        result: Self = self._op("pad", {"x": self}, {"before": before, "after": after, "value": value}, options)
        return result

    def shape_of(self, **options: Unpack[Options]) -> Self:
        """The shape of x as INT64 [rank], which can feed another step's parameter."""
        result: Self = self._op("shape_of", {"x": self}, {}, options)
        return result

    def nonzero(self, **options: Unpack[Options]) -> Self:
        """The coordinates of the nonzero elements, as INT64 [count, rank], ready for `gather_nd`."""
        result: Self = self._op("nonzero", {"x": self}, {}, options)
        return result

    def isin(self, y: TensorLike = None, **options: Unpack[Options]) -> Self:
        """Whether each x is among the values of y, by exact value. NaN never is."""
        result: Self = self._op("isin", {"x": self, "y": y}, {}, options)
        return result

    def searchsorted(self, y: TensorLike = None, side: str = "left", **options: Unpack[Options]) -> Self:
        """Where each y would go in x, by exact value. x must be sorted, with any NaN last; that is not checked."""
        result: Self = self._op("searchsorted", {"x": self, "y": y}, {"side": side}, options)
        return result

    def unique(self, **options: Unpack[Options]) -> dict[str, Self]:
        """The distinct `values`, sorted, with each element's place among them as `inverse`, and their `counts`."""
        result: dict[str, Self] = self._op("unique", {"x": self}, {}, options)
        return result

    def decode_image(
        self,
        size: int | Sequence[int] | None = None,
        fit: str = "stretch",
        shortest_edge: int | None = None,
        resample: str = "bilinear",
        **options: Unpack[Options],
    ) -> Self:
        """Image files, or `data:` URLs of them, as upright RGB pixels: UINT8 [n, height, width, 3]."""
        result: Self = self._op(
            "decode_image",
            {"x": self},
            {"size": size, "fit": fit, "shortest_edge": shortest_edge, "resample": resample},
            options,
        )
        return result

    def image_size(self, **options: Unpack[Options]) -> Self:
        """The height and width of each image file, once it is upright: INT64 [n, 2]."""
        result: Self = self._op("image_size", {"x": self}, {}, options)
        return result

    def resize(
        self, size: int | Sequence[int] | None = None, resample: str = "bilinear", **options: Unpack[Options]
    ) -> Self:
        """Images of [n, height, width, channels] at another size, as Pillow gives each channel."""
        result: Self = self._op("resize", {"x": self}, {"size": size, "resample": resample}, options)
        return result

    def nms(
        self,
        scores: TensorLike = None,
        classes: TensorLike = None,
        iou_threshold: float = 0.5,
        score_threshold: float | None = None,
        max_boxes: int | None = None,
        **options: Unpack[Options],
    ) -> Self:
        """The indices of the boxes (x1, y1, x2, y2) that no better kept box of their class overlaps, best first."""
        result: Self = self._op(
            "nms",
            {"boxes": self, "scores": scores, "classes": classes},
            {"iou_threshold": iou_threshold, "score_threshold": score_threshold, "max_boxes": max_boxes},
            options,
        )
        return result
