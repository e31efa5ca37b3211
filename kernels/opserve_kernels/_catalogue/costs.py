"""Rules that estimate an op's cost from shapes alone. They need to be right only within a factor of ten."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

from opserve_kernels._cost import SORT_COST, TEXT_COST, Cost
from opserve_kernels._datatypes import BYTES, working_type

if TYPE_CHECKING:
    from opserve_kernels._catalogue.declaration import Plan, TensorSpec

Specs: TypeAlias = Mapping[str, "TensorSpec"]
_INDEX_COST = 64  # Reaching a row by its index takes about as long as a pass over this many bytes.
_SLOW_ELEMENT_COST = 256  # So does an element that the C library or Pillow works on.
_PILLOW_CALL_COST = 1 << 19
_THREADED_PRODUCTS = 1 << 18  # OpenBLAS uses its threads for a matrix product with more multiplications than this.
_QUERIES_PER_PASS = 4


def _size(spec: "TensorSpec") -> int:
    """Count the elements. A shape with an unknown size counts as if that were 1."""
    return abs(math.prod(spec.shape))


def _written(plan: "Plan") -> int:
    specs = [plan.out, *plan.extra_outputs]
    if plan.intermediate is not None:
        specs.append(plan.intermediate)
    return sum(abs(spec.nbytes) for spec in specs)


def one_pass(tensors: Specs, plan: "Plan") -> Cost:
    return Cost(sum(spec.nbytes for spec in tensors.values()) + _written(plan))


def slow_elements(tensors: Specs, plan: "Plan") -> Cost:
    return Cost(_SLOW_ELEMENT_COST * max(map(_size, [plan.out, *tensors.values()])))


def picking(tensors: Specs, plan: "Plan") -> Cost:
    """The op reads only the part of `x` that it returns."""
    indices = sum(_size(spec) for name, spec in tensors.items() if name != "x")
    per_byte = TEXT_COST if plan.out.dtype == BYTES else 2
    return Cost(_INDEX_COST * indices + per_byte * _written(plan))


def sorting(tensors: Specs, plan: "Plan") -> Cost:
    return Cost(SORT_COST * sum(map(_size, tensors.values())))


def binary_search(tensors: Specs, plan: "Plan") -> Cost:
    converted = 0 if tensors["x"].dtype == tensors["y"].dtype else _INDEX_COST * _size(tensors["x"])
    return Cost(SORT_COST * _size(tensors["y"]) + converted)


def selecting(tensors: Specs, plan: "Plan") -> Cost:
    """The op reads all of `x`, and sorts only what it keeps."""
    return Cost(tensors["x"].nbytes + SORT_COST * _size(plan.out))


def segments(tensors: Specs, plan: "Plan") -> Cost:
    """Sorted and unsorted ids take different loops, so any call may be the first to need the compiler."""
    nbytes = one_pass(tensors, plan).nbytes + _INDEX_COST * _size(tensors["segment_ids"])
    return Cost(nbytes, may_wait=True)


def row_update(tensors: Specs, plan: "Plan") -> Cost:
    """The part of a scatter's cost that remains when it is made in place."""
    updates = tensors["updates"]
    nbytes = _INDEX_COST * _size(tensors["index"]) + 4 * updates.nbytes
    is_grouped = updates.dtype != working_type(updates.dtype)  # 16-bit floats are added up as segments are.
    return Cost(nbytes, may_wait=is_grouped)


def scattering(tensors: Specs, plan: "Plan") -> Cost:
    return row_update(tensors, plan).plus(Cost(2 * _written(plan)))


def bags(tensors: Specs, plan: "Plan") -> Cost:
    x = tensors["x"]
    row_bytes = math.prod(x.shape[1:]) * x.dtype.itemsize
    nbytes = _size(tensors["indices"]) * (row_bytes + _INDEX_COST) + _written(plan)
    # Unless each bag is one run of the indices, the op works as segments do.
    has_bags_by_column = "offsets" in tensors and len(tensors["indices"].shape) > 1
    is_grouped = has_bags_by_column or "segment_ids" in tensors or plan.settings["padding_idx"] is not None
    return Cost(nbytes, may_wait=is_grouped)


def search(tensors: Specs, plan: "Plan") -> Cost:
    x = tensors["x"]
    queries = math.prod(tensors["queries"].shape[:-1])
    passes = math.ceil(queries / _QUERIES_PER_PASS)
    return Cost(passes * max(x.nbytes, _INDEX_COST * x.shape[0]) + 8 * SORT_COST * _size(plan.out))


def matrix_product(tensors: Specs, plan: "Plan") -> Cost:
    x = tensors["x"]
    y = tensors["y"]
    dtype = working_type(plan.out.dtype)
    products = _size(plan.out) * x.shape[-1]
    converted = sum(_size(spec) for spec in (x, y, plan.out) if spec.dtype != dtype)
    matrices = max(math.prod(x.shape[:-2]), math.prod(y.shape[:-2]), 1)
    nbytes = one_pass(tensors, plan).nbytes + 32 * converted + products // 4
    return Cost(nbytes, uses_all_cores=products // matrices > _THREADED_PRODUCTS)


def resizing(tensors: Specs, plan: "Plan") -> Cost:
    count, _, _, channels = tensors["x"].shape
    return slow_elements(tensors, plan).plus(Cost(_PILLOW_CALL_COST * count * channels))


def unbounded(tensors: Specs, plan: "Plan") -> Cost:
    """Shapes say nothing of the cost, as when a small file holds a large image."""
    return Cost(math.inf)
