"""The `matmul` kernel, which is cuBLAS. Halves are multiplied as FP32, as on the CPU."""

from opserve_kernels._catalogue.axes import broadcast
from opserve_kernels._cuda.card import card_of
from opserve_kernels._cuda.maps import cast, converted
from opserve_kernels._datatypes import working_type
from opserve_kernels._placement import DeviceTensor


def matmul(out: DeviceTensor, x: DeviceTensor, y: DeviceTensor, transpose_y: bool) -> None:
    card = card_of(out)
    dtype = working_type(out.dtype)
    x = converted(x.reshape(1, -1) if x.ndim == 1 else x, dtype)
    y = converted(y.reshape(-1, 1) if y.ndim == 1 else y, dtype)
    shape = (*broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2 if transpose_y else -1])
    product = out.reshape(shape) if out.dtype == dtype else card.empty(dtype, shape)
    card.driver.matmul(product, x, y, transpose_y)
    if out.dtype != dtype:
        cast(out, product)
