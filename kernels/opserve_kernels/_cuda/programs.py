"""Puts together the C++ text of one kernel, from the files in `source`."""

import hashlib
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opserve_kernels._datatypes import DATATYPES

BLOCK = 256  # These three are as in base.cuh.
WARP = 32
PACK_BYTES = 16
ENTRY = "run_kernel"

_SPELLINGS = {"BOOL": "Bool", "FP16": "Half", "BF16": "BFloat16", "FP32": "float", "FP64": "double"}
C_TYPES = {
    dtype: _SPELLINGS.get(name, f"{dtype.kind}{8 * dtype.itemsize}")
    for name, dtype in DATATYPES.items()
    if dtype.kind != "c"
}
# They are read at import, so that a process whose files change under it never mixes old text with new.
_SOURCES = {path.name: path.read_text() for path in Path(__file__).with_name("source").glob("*.cu*")}
_INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def _in_order(name: str) -> list[str]:
    """Return a file's name, after those of all the files that it needs."""
    needed = [each for included in _INCLUDE.findall(_SOURCES[name]) for each in _in_order(included)]
    return [*dict.fromkeys(needed), name]


@cache
def text_of(name: str) -> str:
    """Return a file as one text that includes nothing."""
    return "".join(f'#line 1 "{each}"\n{_INCLUDE.sub("", _SOURCES[each])}' for each in _in_order(name))


class Program(NamedTuple):
    """One kernel: a struct in a source file, with its template's arguments."""

    file: str
    kernel: str
    nbytes: int  # The launcher's fields take this much, and the compiler checks that the struct does too.

    @property
    def size_check(self) -> str:
        return f'static_assert(sizeof({self.kernel}) == {self.nbytes}, "the launcher has other fields");\n'

    def entry(self, name: str = ENTRY) -> str:
        """Return the function that starts it. Its bound of one block keeps ptxas from spilling to fit more."""
        return (
            f'{self.size_check}extern "C" __global__ __launch_bounds__({BLOCK}, 1)\n'
            f"void {name}(const __grid_constant__ {self.kernel} kernel) {{ kernel.run(); }}\n"
        )

    @property
    def text(self) -> str:
        return text_of(self.file) + self.entry()

    def digest(self, *settings: object) -> str:
        """Return a name for the code that a compiler with these settings makes of it."""
        return hashlib.sha256(repr((self.text, settings)).encode()).hexdigest()[:32]
