"""Runs one op for a request."""

from typing import Any

from opserve._core.messages import Request
from opserve_kernels._catalogue.declaration import Op
from opserve_kernels._datatypes import Array
from opserve_kernels._engine import NATIVE, Job, run
from opserve_kernels._errors import InvalidArgumentError, UnsupportedError, show


def op_arguments(op: Op, request: Request, parameters: dict[str, Any]) -> dict[str, Any]:
    if request.raw is not None:
        raise InvalidArgumentError("an op needs its tensors' datatypes and shapes; send a .npy file, or a JSON header")
    tensor_names = [tensor.name for tensor in op.tensors]
    request.name_the_unnamed(tensor_names)
    for name, value in parameters.items():
        if name in request.inputs:
            raise InvalidArgumentError(f"{show(name)} is given both as an input and as a parameter")
        if name in tensor_names and isinstance(value, list | dict):
            raise InvalidArgumentError(f"{name} must be a tensor under inputs, or a number, not {show(value)}")
    return parameters | request.inputs


def run_on(job: Job, named: str | None, default: str) -> tuple[Array, str]:
    """The result, and the back end that gave it. Only a back end that the caller named may refuse."""
    try:
        return run(job, named or default), named or default
    except UnsupportedError:
        if named:
            raise
    return run(job, NATIVE), NATIVE
