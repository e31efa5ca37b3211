"""opserve's ops, run in process. Only the names in `__all__` are public."""

from opserve_kernels._call import call
from opserve_kernels._errors import InvalidArgumentError, OpError, TooLargeError, UnsupportedError

__all__ = ["InvalidArgumentError", "OpError", "TooLargeError", "UnsupportedError", "call"]
