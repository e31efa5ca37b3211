"""Compiles kernels with g++ into shared libraries, which are kept on disk."""

import ctypes
import hashlib
import subprocess
import uuid
from functools import cache
from pathlib import Path

from opserve_kernels._cuda.programs import Program, text_of

_FOLDER = Path(__file__).parent
_CACHE = _FOLDER / "__pycache__/libraries"
_HEADERS = [path.read_text() for path in sorted(_FOLDER.glob("*.h"))]
_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-w", "-fcf-protection=none", "-fno-exceptions", f"-I{_FOLDER}")
_KERNEL_FLAGS = (
    "-Og",
    "-nostdlib",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fvisibility-inlines-hidden",
    # A GPU faults on a misaligned address, and may do anything where C++ leaves the result undefined.
    "-fsanitize=alignment,bounds,shift-exponent,integer-divide-by-zero",
    "-fsanitize-undefined-trap-on-error",
)


def _library(text: str, *flags: str) -> str:
    """Compile `text` unless it is already cached, and return the library's path."""
    cache_key = repr((text, _HEADERS, flags)).encode()
    digest = hashlib.sha256(cache_key).hexdigest()
    path = _CACHE / f"{digest[:32]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        staged = path.with_suffix(f".{uuid.uuid4().hex}")
        command = ["g++", *_FLAGS, *flags, "-x", "c++", "-", "-o", str(staged)]
        done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"g++ failed:\n{done.stderr}")
        staged.replace(path)
    return str(path)


@cache
def scheduler() -> ctypes.CDLL:
    """Return the library that runs a kernel's threads. The kernels' own libraries find their builtins in it."""
    source = (_FOLDER / "threads.cpp").read_text()
    library = ctypes.CDLL(_library(source, "-O2"), ctypes.RTLD_GLOBAL)
    library.launch.restype = ctypes.c_bool
    library.launch.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint
    return library


def thread_body(program: Program, architecture: int) -> object:
    """Return the function that one thread of a kernel runs."""
    scheduler()  # It must be loaded first, since the kernel's library uses its symbols.
    text = (
        f'#include "builtins.h"\n{text_of(program.file)}{program.size_check}'
        f'extern "C" void run_thread(const {program.kernel}* kernel) {{ kernel->run(); }}\n'
    )
    path = _library(text, *_KERNEL_FLAGS, f"-D__CUDA_ARCH__={10 * architecture}")
    return ctypes.CDLL(path).run_thread
