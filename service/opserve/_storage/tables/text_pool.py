"""The distinct texts of a column, each under a small number, its code. This is dictionary encoding.

The loops here are comprehensions rather than calls of `map`, since a call would hold the GIL until its end.
"""

import numpy as np

from opserve._storage.formats.texts import as_texts, text_lengths
from opserve_kernels._api import BYTES, INT64, Array

ABSENT = -1
BYTES_PER_CODE = 176  # This covers a text's Python object, its entry in the dictionary, and its counters.
_MIN_SPARE_CODES = 1024


class TextPool:
    """Code 0 is the empty value, which a row has until it is set. A code that no row uses is given out again."""

    def __init__(self, empty: bytes) -> None:
        self.texts = as_texts([empty])  # A free code has the empty value too.
        self.code_count = 1
        self.text_bytes = 0  # A text counts once for each row that has it, as it does on disk.
        self._codes = {empty: 0}
        self._uses = np.ones(1, INT64)
        self._lengths = text_lengths(self.texts)
        self._free: list[int] = []

    @property
    def nbytes(self) -> int:
        return self.text_bytes + BYTES_PER_CODE * (self.code_count - 1)

    def growth_for(self, texts: Array) -> int:
        """Return the most that `nbytes` can grow by if rows get these texts."""
        codes = self._codes
        new_count = len({text for text in texts.flat if text not in codes})
        return int(text_lengths(texts).sum()) + BYTES_PER_CODE * max(new_count - len(self._free), 0)

    def find(self, texts: Array) -> Array:
        codes = self._codes
        return np.array([codes.get(text, ABSENT) for text in texts.flat], INT64).reshape(texts.shape)

    def bytes_of(self, codes: Array) -> int:
        return int(self._lengths[codes].sum())

    def _new_code(self, text: bytes) -> int:
        if self._free:
            code = self._free.pop()
        else:
            code = self.code_count
            self.code_count += 1
        self._codes[text] = code
        return code

    def _grow(self) -> None:
        extra = self.code_count + self.code_count // 4 - len(self.texts)
        self.texts = np.concatenate([self.texts, np.full(extra, self.texts[:1], BYTES)])
        self._uses = np.concatenate([self._uses, np.zeros(extra, INT64)])
        self._lengths = np.concatenate([self._lengths, np.zeros(extra, INT64)])

    def acquire(self, texts: Array) -> Array:
        """Return the codes of a vector of texts, and count a use of each."""
        known = self._codes
        codes = np.array([known[text] if text in known else self._new_code(text) for text in texts], INT64)
        if self.code_count > len(self.texts):
            self._grow()
        # Going backwards keeps the first of equal texts, which is the object that the dictionary has.
        new = np.flatnonzero(self._uses[codes] == 0)[::-1]
        self.texts[codes[new]] = texts[new]
        self._lengths[codes[new]] = text_lengths(texts[new])
        np.add.at(self._uses, codes, 1)
        self.text_bytes += self.bytes_of(codes)
        return codes

    def acquire_empty(self, count: int) -> None:
        self._uses[0] += count
        self.text_bytes += count * int(self._lengths[0])

    def release(self, codes: Array) -> Array:
        """Count one use less of each code. Return those that no row has now, which `forget` must then be given."""
        np.subtract.at(self._uses, codes, 1)
        self.text_bytes -= self.bytes_of(codes)
        return np.unique(codes[self._uses[codes] == 0])

    def forget(self, codes: Array) -> None:
        for text in self.texts[codes]:
            del self._codes[text]
        self.texts[codes] = self.texts[:1]
        self._free += codes.tolist()

    def is_sparse(self, freed: int = 0) -> bool:
        """Return whether most codes are free, or would be after so many more."""
        return len(self._free) + freed > max(self.code_count // 2, _MIN_SPARE_CODES)

    def renumber(self) -> Array:
        """Drop the free codes, and return the new code of each old one."""
        is_used = self._uses[: self.code_count] > 0
        kept = np.flatnonzero(is_used)
        self.texts = self.texts[kept]
        self._uses = self._uses[kept]
        self._lengths = self._lengths[kept]
        self._codes = {text: code for code, text in enumerate(self.texts)}
        self._free = []
        self.code_count = kept.size
        new_codes: Array = is_used.cumsum() - 1
        return new_codes
