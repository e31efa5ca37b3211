"""NVRTC compiles every kernel for real GPUs, and keeps all their values in registers. That needs no GPU."""

import re
from contextlib import suppress
from itertools import groupby

import numpy as np
import pytest

from opserve_kernels import OpError
from opserve_kernels._backends import CUDA
from opserve_kernels._catalogue import OPS
from opserve_kernels._check.runner import cases
from opserve_kernels._cuda import programs
from opserve_kernels._cuda.cupy_driver import compile_text
from opserve_kernels._cuda.device import CudaDevice
from opserve_kernels._datatypes import FP32
from tests.cuda import shapes
from tests.cuda.test_kernels import EACH_REAL, SIZES, from_the_card
from tools.emulated_cuda.driver import EmulatedDriver

_compiled = set()


class ListingDriver(EmulatedDriver):
    """It runs only the reductions, whose results may decide a shape, and just lists the other programs."""

    def load(self, program):
        if program.file == "reduce.cu":
            return super().load(program)
        self.programs.append(program)
        return lambda blocks, fields: None


def programs_for(dtype, monkeypatch):
    """Return the programs that the tests of the kernels run on a datatype."""
    monkeypatch.setattr(CUDA, "opened", card := CudaDevice(driver := ListingDriver()))
    calls = list(shapes.calls(dtype, np.random.default_rng(0)))
    for op in OPS.values():
        if op.name in CUDA.kernels and dtype in op.datatypes:
            calls += [(op.name, case.arguments) for seed in (0, 1) for case in cases(op, dtype, SIZES, seed)]
    for op, arguments in calls:
        with suppress(OpError):
            from_the_card(op, **arguments)
    for width in (1, 16):
        rows = np.zeros((1, width), dtype)
        card.put_rows(card.upload(rows), np.array([0]), rows)
    return driver.programs


def spilling(chosen, architecture):
    """Compile programs, and return those that use local memory. One file's kernels are compiled as one text."""
    found = []
    for file, group in groupby(sorted(chosen), lambda program: program.file):
        kernels = list(group)
        text = programs.text_of(file) + "".join(each.entry(f"kernel_{at}") for at, each in enumerate(kernels))
        code, log = compile_text(text, architecture, "--ptxas-options=--verbose", "--no-cache")
        assert code.startswith(b"\x7fELF")
        assert "warning" not in log
        reports = dict(re.findall(r"properties for kernel_(\d+)\n.*?(\d+ bytes stack frame.*)", log))
        assert len(reports) == len(kernels)
        found += [(kernels[int(at)].kernel, report) for at, report in reports.items() if re.search("[1-9]", report)]
    return found


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", EACH_REAL)
def test_kernels_compile_without_spills(dtype, monkeypatch):
    new = set(programs_for(dtype, monkeypatch)) - _compiled
    assert {architecture: spilling(new, architecture) for architecture in (80, 90)} == {80: [], 90: []}
    _compiled.update(new)


@pytest.mark.thorough
def test_every_kernel_is_among_them_and_compiles_for_the_oldest_and_newest_gpus(monkeypatch):
    one_of_each = {each.kernel.partition("<")[0]: each for each in programs_for(FP32, monkeypatch)}
    structs = (struct for text in programs._SOURCES.values() for struct in re.split(r"\n(?=\S.*struct |struct )", text))
    assert set(one_of_each) == {re.search(r"struct (\w+)", each)[1] for each in structs if "void run()" in each}
    for architecture in (75, 120):
        assert spilling(one_of_each.values(), architecture) == []
