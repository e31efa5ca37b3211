"""A client's method for each op. `make generate` writes this file from the op catalogue: do not edit it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, Unpack

from numpy.typing import DTypeLike

from opserve_client._options import Options
from opserve_client._values import TensorLike

Result = TypeVar("Result")
Results = TypeVar("Results")

# A list that is given for one of these arguments becomes INT64.
INDEX_ARGUMENTS = frozenset(["index", "indices", "offsets", "segment_ids"])
# A list that is given for one of these arguments takes the type of x.
TYPED_LIKE_X = frozenset(["max", "min", "updates", "weights"])
# A list that is given for one of these pairs of op and argument takes a fixed type.
LIST_TYPES = {("nearest", "x"): "FP32", ("nearest", "queries"): "FP64"}
# In these ops, a list that is given for x or y may take the other operand's type.
LIST_COERCING_OPS = frozenset(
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
        "floor_divide",
        "matmul",
        "maximum",
        "minimum",
        "multiply",
        "pow",
        "remainder",
        "subtract",
        "where",
    ]
)
REQUIRED = {
    "top_k": ["k"],
    "segment_sum": ["data", "segment_ids"],
    "segment_mean": ["data", "segment_ids"],
    "segment_min": ["data", "segment_ids"],
    "segment_max": ["data", "segment_ids"],
    "segment_softmax": ["data", "segment_ids"],
    "scatter_nd": ["index", "updates", "shape"],
    "cast": ["datatype"],
    "reshape": ["shape"],
    "unsqueeze": ["axis"],
    "slice": ["starts", "ends"],
    "full": ["shape", "value"],
    "arange": ["stop"],
    "resize": ["size"],
    "nms": ["boxes", "scores"],
}
# Each alias stands for whichever of the listed arguments the op has.
ALIASES = {
    "axis": ["dims"],
    "dim": ["axis", "dims"],
    "index": ["indices"],
    "indices": ["index"],
    "keepdim": ["keep_dim"],
    "keepdims": ["keep_dim"],
}
# These keywords mean something else in another library, so they are refused with this advice.
REFUSED_KEYWORDS = {"gather": {"dim": "PyTorch's gather is take_along_axis here, and this op's argument is axis"}}


class AxisKeepDimOptions(Options, total=False):
    dim: Any
    keepdim: Any
    keepdims: Any


class AxisOptions(Options, total=False):
    dim: Any


class DimsKeepDimOptions(Options, total=False):
    axis: Any
    dim: Any
    keepdim: Any
    keepdims: Any


class IndexOptions(Options, total=False):
    indices: Any


class IndicesAxisOptions(Options, total=False):
    index: Any
    dim: Any


class IndicesOptions(Options, total=False):
    index: Any


class OpMethods(ABC, Generic[Result, Results]):
    @abstractmethod
    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Any: ...

    def max(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """The largest value; NaN if there is one."""
        result: Result = self._op(
            "max", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def min(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """The smallest value; NaN if there is one."""
        result: Result = self._op(
            "min", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def sum(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """The sum. Integers widen to 64 bits, and wrap there."""
        result: Result = self._op(
            "sum", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def mean(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """The mean. An integer mean is exact, truncated toward zero."""
        result: Result = self._op(
            "mean", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def prod(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """The product. Integers widen to 64 bits, and wrap there."""
        result: Result = self._op(
            "prod", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def all(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """Whether every value is nonzero."""
        result: Result = self._op(
            "all", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def any(
        self,
        x: TensorLike = None,
        dims: int | Sequence[int] | None = None,
        keep_dim: bool = False,
        reduce_all: bool = False,
        **options: Unpack[DimsKeepDimOptions],
    ) -> Result:
        """Whether some value is nonzero."""
        result: Result = self._op(
            "any", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options
        )
        return result

    def argmax(
        self,
        x: TensorLike = None,
        axis: int | None = None,
        output_dtype: DTypeLike = "INT64",
        keep_dim: bool = False,
        flatten: bool = False,
        **options: Unpack[AxisKeepDimOptions],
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
        axis: int | None = None,
        output_dtype: DTypeLike = "INT64",
        keep_dim: bool = False,
        flatten: bool = False,
        **options: Unpack[AxisKeepDimOptions],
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
        self,
        x: TensorLike = None,
        k: int | None = None,
        axis: int = -1,
        largest: bool = True,
        clamp: bool = False,
        **options: Unpack[AxisOptions],
    ) -> Results:
        """The k best `values` and their `indices`, sorted. Ties go to the lower index, and NaN is the largest value."""
        result: Results = self._op(
            "top_k", {"x": x}, {"k": k, "axis": axis, "largest": largest, "clamp": clamp}, options
        )
        return result

    def cumsum(self, x: TensorLike = None, axis: int | None = None, **options: Unpack[AxisOptions]) -> Result:
        """The running sums along an axis, with the type and accuracy of `sum`."""
        result: Result = self._op("cumsum", {"x": x}, {"axis": axis}, options)
        return result

    def segment_sum(
        self,
        data: TensorLike = None,
        segment_ids: TensorLike = None,
        num_segments: int | None = None,
        output_dtype: DTypeLike | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The sum of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_sum",
            {"data": data, "segment_ids": segment_ids},
            {"num_segments": num_segments, "output_dtype": output_dtype},
            options,
        )
        return result

    def segment_mean(
        self,
        data: TensorLike = None,
        segment_ids: TensorLike = None,
        num_segments: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The mean of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_mean", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_min(
        self,
        data: TensorLike = None,
        segment_ids: TensorLike = None,
        num_segments: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The minimum of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_min", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_max(
        self,
        data: TensorLike = None,
        segment_ids: TensorLike = None,
        num_segments: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The maximum of the rows that share an id. An empty segment is 0."""
        result: Result = self._op(
            "segment_max", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )
        return result

    def segment_softmax(
        self,
        data: TensorLike = None,
        segment_ids: TensorLike = None,
        num_segments: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """`softmax` over the rows that share an id. It has the shape of data."""
        result: Result = self._op(
            "segment_softmax", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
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
        axis: int = 0,
        batch_dims: int = 0,
        **options: Unpack[IndicesOptions],
    ) -> Result:
        """The slices of x along an axis, at the given indices."""
        result: Result = self._op(
            "gather", {"x": x, "indices": indices}, {"axis": axis, "batch_dims": batch_dims}, options
        )
        return result

    def take_along_axis(
        self, x: TensorLike = None, indices: TensorLike = None, axis: int = -1, **options: Unpack[IndicesAxisOptions]
    ) -> Result:
        """One element of x for each index along an axis, as PyTorch's `gather` gives. The other axes broadcast."""
        result: Result = self._op("take_along_axis", {"x": x, "indices": indices}, {"axis": axis}, options)
        return result

    def gather_nd(self, x: TensorLike = None, index: TensorLike = None, **options: Unpack[IndexOptions]) -> Result:
        """The slices of x at the coordinates along the last axis of index."""
        result: Result = self._op("gather_nd", {"x": x, "index": index}, {}, options)
        return result

    def scatter_nd(
        self,
        index: TensorLike = None,
        updates: TensorLike = None,
        shape: int | Sequence[int] | None = None,
        **options: Unpack[IndexOptions],
    ) -> Result:
        """Zeros of the given shape, with updates added at the coordinates in index."""
        result: Result = self._op("scatter_nd", {"index": index, "updates": updates}, {"shape": shape}, options)
        return result

    def scatter_nd_add(
        self,
        x: TensorLike = None,
        index: TensorLike = None,
        updates: TensorLike = None,
        **options: Unpack[IndexOptions],
    ) -> Result:
        """x with updates added at the coordinates in index. Duplicates add up."""
        result: Result = self._op("scatter_nd_add", {"x": x, "index": index, "updates": updates}, {}, options)
        return result

    def scatter_nd_add_(
        self,
        x: TensorLike = None,
        index: TensorLike = None,
        updates: TensorLike = None,
        **options: Unpack[IndexOptions],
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
        mode: str = "sum",
        num_segments: int | None = None,
        padding_idx: int | None = None,
        output_dtype: DTypeLike | None = None,
        **options: Unpack[IndicesOptions],
    ) -> Result:
        """The rows of x at the indices, reduced bag by bag, without the gathered rows in between."""
        result: Result = self._op(
            "embedding_bag",
            {"x": x, "indices": indices, "segment_ids": segment_ids, "offsets": offsets, "weights": weights},
            {"mode": mode, "num_segments": num_segments, "padding_idx": padding_idx, "output_dtype": output_dtype},
            options,
        )
        return result

    def scatter_nd_update(
        self,
        x: TensorLike = None,
        index: TensorLike = None,
        updates: TensorLike = None,
        **options: Unpack[IndexOptions],
    ) -> Result:
        """x with the slices at the coordinates in index replaced by updates. The last duplicate wins."""
        result: Result = self._op("scatter_nd_update", {"x": x, "index": index, "updates": updates}, {}, options)
        return result

    def scatter_nd_update_(
        self,
        x: TensorLike = None,
        index: TensorLike = None,
        updates: TensorLike = None,
        **options: Unpack[IndexOptions],
    ) -> Any:
        """`scatter_nd_update` in place: `x` becomes the result."""
        return self._op("scatter_nd_update_", {"x": x, "index": index, "updates": updates}, {}, options)

    def nearest(
        self,
        x: TensorLike = None,
        queries: TensorLike = None,
        mask: TensorLike = None,
        k: int = 10,
        metric: str = "dot",
        **options: Unpack[Options],
    ) -> Results:
        """The k rows of x that score best for each query, of those that the mask lets through, best first."""
        result: Results = self._op(
            "nearest", {"x": x, "queries": queries, "mask": mask}, {"k": k, "metric": metric}, options
        )
        return result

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

    def floor_divide(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """x / y, rounded down. Dividing an integer by zero is an error."""
        result: Result = self._op("floor_divide", {"x": x, "y": y}, {}, options)
        return result

    def remainder(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """What `floor_divide` leaves over, with the sign of y."""
        result: Result = self._op("remainder", {"x": x, "y": y}, {}, options)
        return result

    def pow(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """x to the power y. Integers are exact and wrap, and have no negative power."""
        result: Result = self._op("pow", {"x": x, "y": y}, {}, options)
        return result

    def maximum(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The larger of x and y; NaN if either is."""
        result: Result = self._op("maximum", {"x": x, "y": y}, {}, options)
        return result

    def minimum(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The smaller of x and y; NaN if either is."""
        result: Result = self._op("minimum", {"x": x, "y": y}, {}, options)
        return result

    def clip(
        self, x: TensorLike = None, min: TensorLike = None, max: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x, raised to min and then lowered to max."""
        result: Result = self._op("clip", {"x": x, "min": min, "max": max}, {}, options)
        return result

    def where(
        self, condition: TensorLike = None, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x where the condition is nonzero, and y elsewhere."""
        result: Result = self._op("where", {"condition": condition, "x": x, "y": y}, {}, options)
        return result

    def matmul(
        self, x: TensorLike = None, y: TensorLike = None, transpose_y: bool = False, **options: Unpack[Options]
    ) -> Result:
        """The matrix product, as in NumPy. At least one of x and y must be a float."""
        result: Result = self._op("matmul", {"x": x, "y": y}, {"transpose_y": transpose_y}, options)
        return result

    def abs(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The magnitude of x. That of a complex number is real."""
        result: Result = self._op("abs", {"x": x}, {}, options)
        return result

    def round(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The nearest whole number. A tie goes to the even one."""
        result: Result = self._op("round", {"x": x}, {}, options)
        return result

    def sqrt(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The square root."""
        result: Result = self._op("sqrt", {"x": x}, {}, options)
        return result

    def exp(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """e to the power x, within 4 units in the last place."""
        result: Result = self._op("exp", {"x": x}, {}, options)
        return result

    def log(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The natural logarithm, within 4 units in the last place."""
        result: Result = self._op("log", {"x": x}, {}, options)
        return result

    def sigmoid(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """1 / (1 + exp(-x))."""
        result: Result = self._op("sigmoid", {"x": x}, {}, options)
        return result

    def softmax(self, x: TensorLike = None, axis: int = -1, **options: Unpack[AxisOptions]) -> Result:
        """exp(x), scaled to sum to 1 along an axis."""
        result: Result = self._op("softmax", {"x": x}, {"axis": axis}, options)
        return result

    def log_softmax(self, x: TensorLike = None, axis: int = -1, **options: Unpack[AxisOptions]) -> Result:
        """The logarithm of `softmax`. Nothing overflows, and -inf stays -inf."""
        result: Result = self._op("log_softmax", {"x": x}, {"axis": axis}, options)
        return result

    def normalize(self, x: TensorLike = None, axis: int = -1, **options: Unpack[AxisOptions]) -> Result:
        """x scaled to an L2 norm of 1 along an axis. A zero vector stays zero."""
        result: Result = self._op("normalize", {"x": x}, {"axis": axis}, options)
        return result

    def concat(
        self, x: TensorLike = None, y: TensorLike = None, axis: int = 0, **options: Unpack[AxisOptions]
    ) -> Result:
        """x and y joined along an axis."""
        result: Result = self._op("concat", {"x": x, "y": y}, {"axis": axis}, options)
        return result

    def cast(self, x: TensorLike = None, datatype: DTypeLike | None = None, **options: Unpack[Options]) -> Result:
        """x in another datatype. A float that an integer type cannot hold is an error."""
        result: Result = self._op("cast", {"x": x}, {"datatype": datatype}, options)
        return result

    def reshape(
        self, x: TensorLike = None, shape: int | Sequence[int] | None = None, **options: Unpack[Options]
    ) -> Result:
        """The same elements, in C order, in another shape."""
        result: Result = self._op("reshape", {"x": x}, {"shape": shape}, options)
        return result

    def transpose(
        self, x: TensorLike = None, perm: int | Sequence[int] | None = None, **options: Unpack[Options]
    ) -> Result:
        """x with its axes in another order."""
        result: Result = self._op("transpose", {"x": x}, {"perm": perm}, options)
        return result

    def unsqueeze(self, x: TensorLike = None, axis: int | None = None, **options: Unpack[AxisOptions]) -> Result:
        """x with a new axis of size 1."""
        result: Result = self._op("unsqueeze", {"x": x}, {"axis": axis}, options)
        return result

    def squeeze(
        self, x: TensorLike = None, axis: int | Sequence[int] | None = None, **options: Unpack[AxisOptions]
    ) -> Result:
        """x without some axes of size 1."""
        result: Result = self._op("squeeze", {"x": x}, {"axis": axis}, options)
        return result

    def slice(
        self,
        x: TensorLike = None,
        starts: int | Sequence[int] | None = None,
        ends: int | Sequence[int] | None = None,
        axes: int | Sequence[int] | None = None,
        steps: int | Sequence[int] | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """A part of x. Starts and ends count from the end if negative, and are clamped, as in Python."""
        result: Result = self._op(
            "slice", {"x": x}, {"starts": starts, "ends": ends, "axes": axes, "steps": steps}, options
        )
        return result

    def pad(
        self,
        x: TensorLike = None,
        before: int | Sequence[int] | None = None,
        after: int | Sequence[int] | None = None,
        value: float = 0,
        **options: Unpack[Options],
    ) -> Result:
        """x within a border of one value."""
        result: Result = self._op("pad", {"x": x}, {"before": before, "after": after, "value": value}, options)
        return result

    def shape_of(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The shape of x as INT64 [rank], which can feed another step's parameter."""
        result: Result = self._op("shape_of", {"x": x}, {}, options)
        return result

    def nonzero(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The coordinates of the nonzero elements, as INT64 [count, rank], ready for `gather_nd`."""
        result: Result = self._op("nonzero", {"x": x}, {}, options)
        return result

    def full(
        self,
        shape: int | Sequence[int] | None = None,
        value: float | None = None,
        datatype: DTypeLike | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """A tensor with one value throughout."""
        return self._op("full", {}, {"shape": shape, "value": value, "datatype": datatype}, options)

    def arange(
        self,
        start: float = 0,
        stop: float | None = None,
        step: float = 1,
        datatype: DTypeLike = "INT64",
        **options: Unpack[Options],
    ) -> Any:
        """start, start + step and so on, up to but without stop."""
        return self._op("arange", {}, {"start": start, "stop": stop, "step": step, "datatype": datatype}, options)

    def isin(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether each x is among the values of y, by exact value. NaN never is."""
        result: Result = self._op("isin", {"x": x, "y": y}, {}, options)
        return result

    def searchsorted(
        self, x: TensorLike = None, y: TensorLike = None, side: str = "left", **options: Unpack[Options]
    ) -> Result:
        """Where each y would go in x, by exact value. x must be sorted, with any NaN last; that is not checked."""
        result: Result = self._op("searchsorted", {"x": x, "y": y}, {"side": side}, options)
        return result

    def unique(self, x: TensorLike = None, **options: Unpack[Options]) -> Results:
        """The distinct `values`, sorted, with each element's place among them as `inverse`, and their `counts`."""
        result: Results = self._op("unique", {"x": x}, {}, options)
        return result

    def decode_image(
        self,
        x: TensorLike = None,
        size: int | Sequence[int] | None = None,
        fit: str = "stretch",
        shortest_edge: int | None = None,
        resample: str = "bilinear",
        **options: Unpack[Options],
    ) -> Result:
        """Image files, or `data:` URLs of them, as upright RGB pixels: UINT8 [n, height, width, 3]."""
        result: Result = self._op(
            "decode_image",
            {"x": x},
            {"size": size, "fit": fit, "shortest_edge": shortest_edge, "resample": resample},
            options,
        )
        return result

    def image_size(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The height and width of each image file, once it is upright: INT64 [n, 2]."""
        result: Result = self._op("image_size", {"x": x}, {}, options)
        return result

    def resize(
        self,
        x: TensorLike = None,
        size: int | Sequence[int] | None = None,
        resample: str = "bilinear",
        **options: Unpack[Options],
    ) -> Result:
        """Images of [n, height, width, channels] at another size, as Pillow gives each channel."""
        result: Result = self._op("resize", {"x": x}, {"size": size, "resample": resample}, options)
        return result

    def nms(
        self,
        boxes: TensorLike = None,
        scores: TensorLike = None,
        classes: TensorLike = None,
        iou_threshold: float = 0.5,
        score_threshold: float | None = None,
        max_boxes: int | None = None,
        **options: Unpack[Options],
    ) -> Result:
        """The indices of the boxes (x1, y1, x2, y2) that no better kept box of their class overlaps, best first."""
        result: Result = self._op(
            "nms",
            {"boxes": boxes, "scores": scores, "classes": classes},
            {"iou_threshold": iou_threshold, "score_threshold": score_threshold, "max_boxes": max_boxes},
            options,
        )
        return result
