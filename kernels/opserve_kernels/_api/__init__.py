"""All that the server may use of the kernels. It is private to the two packages, and `make lint` holds them to it.

An op is found by `find_op`, and then goes through `bind`, `check_values` and `run`. The rest describes ops and
tensors, or lets the server bound the time and the memory that a thread spends.
"""

from opserve_kernels._arguments import check_given, with_declared_names
from opserve_kernels._backends import BACKENDS, NATIVE, ORT_CPU, ORT_CUDA, Backend, backend_named, device_failure
from opserve_kernels._call import call
from opserve_kernels._caller import Caller, check_wanted, this_thread
from opserve_kernels._catalogue import FAMILIES, OPS, VARIANTS, find_op
from opserve_kernels._catalogue.declaration import UNKNOWN, Op, OpVariant, Plan, Tensor, TensorOrSpec, TensorSpec
from opserve_kernels._catalogue.numbers import list_as_tensor
from opserve_kernels._catalogue.parameters import (
    BOOLEAN,
    FLOAT,
    INTEGER,
    INTEGER_LIST,
    NUMBER,
    Kind,
    Parameter,
    datatype_among,
    read_number,
    word_among,
)
from opserve_kernels._cost import FREE, SORT_COST, TEXT_COST, WAITS, Cost, text_cost
from opserve_kernels._datatypes import (
    BF16,
    BOOL,
    BYTES,
    DATATYPES,
    EVERY,
    FLOATS,
    FP16,
    FP32,
    FP64,
    INEXACT,
    INT64,
    INTEGERS,
    NAMES,
    UINT8,
    UINT16,
    UINT64,
    Array,
    DType,
    Shape,
    names_of,
)
from opserve_kernels._device import Device, ProgrammableDevice
from opserve_kernels._engine import BoundOp, bind, check_fits, check_results_fit, check_values, run
from opserve_kernels._errors import (
    DatatypeError,
    InvalidArgumentError,
    OpError,
    TooLargeError,
    UnsupportedError,
    show,
    suggest,
)
from opserve_kernels._machine import spinning_thread_count, usable_cores, usable_memory
from opserve_kernels._memory import DEFAULT_LIMIT, charge_memory, empty, release_pages, set_pool_limit, unmapped
from opserve_kernels._placement import device_of, on_host
from opserve_kernels._row_updates import RowWrite, preview
from opserve_kernels._value_checks import PendingCheck, check_indices
