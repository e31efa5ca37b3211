"""The op catalogue, which declares every op, by family. The kernels are in the back ends."""

from collections.abc import Mapping

from opserve_kernels._catalogue import (
    arithmetic,
    comparisons,
    filling,
    images,
    indexing,
    reductions,
    segments,
    sets,
    shaping,
    tables,
)
from opserve_kernels._catalogue.declaration import OpVariant
from opserve_kernels._errors import InvalidArgumentError, show, suggest

FAMILIES = {
    "Reductions": reductions.OPS,
    "Segments": segments.OPS,
    "Comparison and logic": comparisons.OPS,
    "Gather and scatter": indexing.OPS,
    "Tables": tables.OPS,
    "Arithmetic": arithmetic.OPS,
    "Shapes and types": shaping.OPS,
    "New tensors": filling.OPS,
    "Sets and sorted values": sets.OPS,
    "Images and boxes": images.OPS,
}
OPS = {op.name: op for family in FAMILIES.values() for op in family}


def _variants() -> dict[str, OpVariant]:
    """Return every name that an op can be called by. An in-place variant's name ends in an underscore."""
    variants = {}
    for op in OPS.values():
        for name in (op.name, *op.aliases):
            variants[name] = OpVariant(name, op, None)
            if op.mutates:
                variants[f"{name}_"] = OpVariant(f"{name}_", op, op.mutates)
    return variants


VARIANTS = _variants()


class UnknownOpError(InvalidArgumentError):
    code = "not_found"


def find_op(name: str, variants: Mapping[str, OpVariant] = VARIANTS) -> OpVariant:
    try:
        return variants[name]
    except KeyError:
        raise UnknownOpError(f"there is no op {show(name)}{suggest(name, variants)}") from None
