"""One method for each op. `make generate` writes this file from the op catalogue: do not edit it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar, Unpack

from numpy.typing import DTypeLike

from opserve_client._options import Options
from opserve_client._values import TensorLike

Result = TypeVar("Result")

INDEX_ARGUMENTS = frozenset(["index", "indices", "offsets", "segment_ids"])
TYPED_LIKE_X = frozenset(["updates", "weights"])


class OpMethods(ABC, Generic[Result]):
    @abstractmethod
    def _op(self, op: str, tensors: dict[str, Any], parameters: dict[str, Any], options: Options) -> Result: ...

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
        return self._op("max", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op("min", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op("sum", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op("mean", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op("prod", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op("all", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op("any", {"x": x}, {"dims": dims, "keep_dim": keep_dim, "reduce_all": reduce_all}, options)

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
        return self._op(
            "argmax",
            {"x": x},
            {"axis": axis, "output_dtype": output_dtype, "keep_dim": keep_dim, "flatten": flatten},
            options,
        )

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
        return self._op(
            "argmin",
            {"x": x},
            {"axis": axis, "output_dtype": output_dtype, "keep_dim": keep_dim, "flatten": flatten},
            options,
        )

    def segment_sum(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The sum of the rows that share an id. An empty segment is 0."""
        return self._op(
            "segment_sum", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )

    def segment_mean(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The mean of the rows that share an id. An empty segment is 0."""
        return self._op(
            "segment_mean", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )

    def segment_min(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The minimum of the rows that share an id. An empty segment is 0."""
        return self._op(
            "segment_min", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )

    def segment_max(
        self, data: TensorLike, segment_ids: TensorLike, *, num_segments: int | None = None, **options: Unpack[Options]
    ) -> Result:
        """The maximum of the rows that share an id. An empty segment is 0."""
        return self._op(
            "segment_max", {"data": data, "segment_ids": segment_ids}, {"num_segments": num_segments}, options
        )

    def equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x == y, by exact value."""
        return self._op("equal", {"x": x, "y": y}, {}, options)

    def equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`equal` in place: `x` becomes the result."""
        return self._op("equal_", {"x": x, "y": y}, {}, options)

    def not_equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x != y, by exact value."""
        return self._op("not_equal", {"x": x, "y": y}, {}, options)

    def not_equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`not_equal` in place: `x` becomes the result."""
        return self._op("not_equal_", {"x": x, "y": y}, {}, options)

    def less_than(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x < y, by exact value."""
        return self._op("less_than", {"x": x, "y": y}, {}, options)

    def less_than_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_than` in place: `x` becomes the result."""
        return self._op("less_than_", {"x": x, "y": y}, {}, options)

    def less(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """An alias of `less_than`."""
        return self._op("less", {"x": x, "y": y}, {}, options)

    def less_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_than` in place: `x` becomes the result."""
        return self._op("less_", {"x": x, "y": y}, {}, options)

    def less_equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x <= y, by exact value."""
        return self._op("less_equal", {"x": x, "y": y}, {}, options)

    def less_equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`less_equal` in place: `x` becomes the result."""
        return self._op("less_equal_", {"x": x, "y": y}, {}, options)

    def greater_than(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x > y, by exact value."""
        return self._op("greater_than", {"x": x, "y": y}, {}, options)

    def greater_than_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`greater_than` in place: `x` becomes the result."""
        return self._op("greater_than_", {"x": x, "y": y}, {}, options)

    def greater_equal(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x >= y, by exact value."""
        return self._op("greater_equal", {"x": x, "y": y}, {}, options)

    def greater_equal_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`greater_equal` in place: `x` becomes the result."""
        return self._op("greater_equal_", {"x": x, "y": y}, {}, options)

    def equal_all(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether the shapes are identical and every pair is equal."""
        return self._op("equal_all", {"x": x, "y": y}, {}, options)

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
        return self._op("isclose", {"x": x, "y": y}, {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}, options)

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
        return self._op("allclose", {"x": x, "y": y}, {"rtol": rtol, "atol": atol, "equal_nan": equal_nan}, options)

    def logical_and(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether both x and y are nonzero."""
        return self._op("logical_and", {"x": x, "y": y}, {}, options)

    def logical_and_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_and` in place: `x` becomes the result."""
        return self._op("logical_and_", {"x": x, "y": y}, {}, options)

    def logical_or(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x or y is nonzero."""
        return self._op("logical_or", {"x": x, "y": y}, {}, options)

    def logical_or_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_or` in place: `x` becomes the result."""
        return self._op("logical_or_", {"x": x, "y": y}, {}, options)

    def logical_xor(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether exactly one of x and y is nonzero."""
        return self._op("logical_xor", {"x": x, "y": y}, {}, options)

    def logical_xor_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_xor` in place: `x` becomes the result."""
        return self._op("logical_xor_", {"x": x, "y": y}, {}, options)

    def logical_not(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x is zero."""
        return self._op("logical_not", {"x": x}, {}, options)

    def logical_not_(self, x: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`logical_not` in place: `x` becomes the result."""
        return self._op("logical_not_", {"x": x}, {}, options)

    def bitwise_and(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The bitwise AND of two tensors of one type."""
        return self._op("bitwise_and", {"x": x, "y": y}, {}, options)

    def bitwise_and_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_and` in place: `x` becomes the result."""
        return self._op("bitwise_and_", {"x": x, "y": y}, {}, options)

    def bitwise_or(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The bitwise OR of two tensors of one type."""
        return self._op("bitwise_or", {"x": x, "y": y}, {}, options)

    def bitwise_or_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_or` in place: `x` becomes the result."""
        return self._op("bitwise_or_", {"x": x, "y": y}, {}, options)

    def bitwise_xor(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The bitwise XOR of two tensors of one type."""
        return self._op("bitwise_xor", {"x": x, "y": y}, {}, options)

    def bitwise_xor_(self, x: TensorLike = None, y: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_xor` in place: `x` becomes the result."""
        return self._op("bitwise_xor_", {"x": x, "y": y}, {}, options)

    def bitwise_not(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Every bit of x inverted."""
        return self._op("bitwise_not", {"x": x}, {}, options)

    def bitwise_not_(self, x: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_not` in place: `x` becomes the result."""
        return self._op("bitwise_not_", {"x": x}, {}, options)

    def bitwise_invert(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """An alias of `bitwise_not`."""
        return self._op("bitwise_invert", {"x": x}, {}, options)

    def bitwise_invert_(self, x: TensorLike = None, **options: Unpack[Options]) -> Any:
        """`bitwise_not` in place: `x` becomes the result."""
        return self._op("bitwise_invert_", {"x": x}, {}, options)

    def is_empty(self, x: TensorLike = None, **options: Unpack[Options]) -> Result:
        """Whether x has no elements."""
        return self._op("is_empty", {"x": x}, {}, options)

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
        return self._op("gather", {"x": x, "indices": indices}, {"axis": axis, "batch_dims": batch_dims}, options)

    def gather_nd(self, x: TensorLike = None, index: TensorLike = None, **options: Unpack[Options]) -> Result:
        """The slices of x at the coordinates along the last axis of index."""
        return self._op("gather_nd", {"x": x, "index": index}, {}, options)

    def scatter_nd(
        self, index: TensorLike, updates: TensorLike, *, shape: int | Sequence[int], **options: Unpack[Options]
    ) -> Result:
        """Zeros of the given shape, with updates added at the coordinates in index."""
        return self._op("scatter_nd", {"index": index, "updates": updates}, {"shape": shape}, options)

    def scatter_nd_add(
        self, x: TensorLike = None, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x with updates added at the coordinates in index. Duplicates add up."""
        return self._op("scatter_nd_add", {"x": x, "index": index, "updates": updates}, {}, options)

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
        return self._op(
            "embedding_bag",
            {"x": x, "indices": indices, "segment_ids": segment_ids, "offsets": offsets, "weights": weights},
            {"mode": mode, "num_segments": num_segments},
            options,
        )

    def scatter_nd_update(
        self, x: TensorLike = None, index: TensorLike = None, updates: TensorLike = None, **options: Unpack[Options]
    ) -> Result:
        """x with the slices at the coordinates in index replaced by updates. The last duplicate wins."""
        return self._op("scatter_nd_update", {"x": x, "index": index, "updates": updates}, {}, options)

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
