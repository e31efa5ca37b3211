"""The CPUs that loops are compiled for: this one, and the standard levels that an image ships code for."""

from functools import cache
from typing import NamedTuple

from numba.core.registry import cpu_target


class Cpu(NamedTuple):
    """A compilation target, as LLVM describes it."""

    triple: str
    name: str
    features: str

    def has(self, features: str) -> bool:
        return set(features.split(",")) <= set(self.features.split(","))


# These are the features of the x86-64 psABI's levels.
_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_V3 = f"{_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
_V4 = f"{_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"


@cache
def this_cpu() -> Cpu:
    """Return the CPU that Numba compiles for, which NUMBA_CPU_NAME and NUMBA_CPU_FEATURES may override."""
    return Cpu(*cpu_target.target_context.codegen().magic_tuple())


def portable_cpus() -> list[Cpu]:
    """Return the standard levels of this machine's architecture, best first."""
    triple = this_cpu().triple
    if not triple.startswith("x86_64"):
        return []
    return [Cpu(triple, "x86-64-v4", _V4), Cpu(triple, "x86-64-v3", _V3)]


def portable_cpus_for(cpu: Cpu) -> list[Cpu]:
    return [level for level in portable_cpus() if cpu.has(level.features)]
