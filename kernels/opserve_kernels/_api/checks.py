"""What `opserve check` needs to test the ops against their references."""

from opserve_kernels._check.runner import SMALL_AND_VECTOR_SIZES, THREADED_BYTES, Verdict, cases, datatypes_of, judge
