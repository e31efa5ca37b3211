"""A contiguous tensor whose values are out of reach. Kernels reshape and view it as they would an array."""

import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

from opserve_kernels._datatypes import DType, Shape


@dataclass(frozen=True, eq=False)
class Opaque:
    dtype: DType
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *sizes: Any) -> Self:
        shape = sizes[0] if isinstance(sizes[0], tuple) else sizes
        rest = self.size // max(abs(math.prod(shape)), 1)
        reshaped = replace(self, shape=tuple(rest if size < 0 else size for size in shape))
        assert reshaped.size == self.size
        return reshaped

    def ravel(self) -> Self:
        return self.reshape(-1)

    def view(self, dtype: DType) -> Self:
        last = (size * self.itemsize // dtype.itemsize for size in self.shape[-1:])
        viewed = replace(self, dtype=dtype, shape=(*self.shape[:-1], *last))
        assert viewed.nbytes == self.nbytes
        return viewed

    def _needs_values(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"the values of a {type(self).__name__} cannot be read here")

    __array__ = __bool__ = __eq__ = __getattr__ = __getitem__ = __setitem__ = _needs_values
