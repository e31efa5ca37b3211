"""A stand-in for the little of PyTorch that the SDK meets. It refuses NumPy what PyTorch refuses."""

import contextlib

import ml_dtypes
import numpy as np

bfloat16, float32, int16 = map(np.dtype, (ml_dtypes.bfloat16, np.float32, np.int16))


class Tensor:
    def __init__(self, memory, requires_grad=False, is_conj=False):
        self._memory, self.requires_grad, self._is_conj = memory, requires_grad, is_conj
        self.dtype = memory.dtype

    def __array__(self, dtype=None, copy=None):
        return self.numpy()

    def _values(self):
        return self._memory.conj() if self._is_conj else self._memory

    def numpy(self, force=False):
        if self.dtype == bfloat16:
            raise TypeError("Got unsupported ScalarType BFloat16")
        if (self.requires_grad or self._is_conj) and not force:
            raise RuntimeError("Can't call numpy() on this Tensor")
        return self._values()

    def copy_(self, source):
        if self.requires_grad:
            raise RuntimeError("a leaf Variable that requires grad is being used in an in-place operation")
        self._memory[...] = source._memory.conj() if self._is_conj else source._memory

    def tolist(self):
        return self._values().tolist()

    def detach(self):
        return Tensor(self._memory, is_conj=self._is_conj)

    def conj(self):
        return Tensor(self._memory, is_conj=True)

    def t(self):
        return Tensor(self._memory.T)

    def view(self, dtype):
        return Tensor(self._memory.view(dtype))

    def resolve_neg(self):
        return self

    def is_inference(self):
        return False


def tensor(values, dtype=None, requires_grad=False):
    return Tensor(np.array(values, dtype), requires_grad)


from_numpy, inference_mode = Tensor, contextlib.nullcontext
