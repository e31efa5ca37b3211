"""Seeded cases for every op, each with a plain reference answer. `opserve check` and the tests both run them.

The references share no code with the shape rules or the kernels.
"""

from opserve_kernels._check import (
    arithmetic,
    comparisons,
    images,
    indexing,
    reductions,
    segments,
    sets,
    shaping,
    tables,
)
from opserve_kernels._check.case import CaseMaker

CASE_MAKERS: dict[str, CaseMaker] = {
    **reductions.CASES,
    **segments.CASES,
    **comparisons.CASES,
    **indexing.CASES,
    **tables.CASES,
    **arithmetic.CASES,
    **shaping.CASES,
    **sets.CASES,
    **images.CASES,
}
