"""Follows the contributors' steps for adding an op, on a copy of the project."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.support.server import OPSERVE, Server
from tools.generate import ROOT

PACKAGES = ("kernels", "clients/python", "service")


def apply_edit(file, lines):
    before = "".join(line[1:] for line in lines if line.startswith(" "))
    after = "".join(line[1:] for line in lines)
    if before:
        assert file.read_text().count("\n" + before) == 1
        file.write_text(file.read_text().replace("\n" + before, "\n" + after))
    else:
        assert not file.exists()
        file.write_text(after)


@pytest.mark.thorough
def test_the_walk_through_gives_a_working_op(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shutil.copytree(ROOT, tmp_path, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
    env = {"PYTHONPATH": os.pathsep.join(str(tmp_path / each) for each in PACKAGES)}
    edits = re.findall(r"^```diff\n# (\S+)\n(.*?)^```", (ROOT / "CONTRIBUTING.md").read_text(), re.S | re.M)
    for path, lines in edits:
        apply_edit(tmp_path / "kernels/opserve_kernels" / path, lines.splitlines(keepends=True))

    assert "native: 15 pass, 0 unsupported, 0 wrong" in run(*OPSERVE, "check", "count_nonzero")
    assert "13 pass, 2 unsupported, 0 wrong" in run(*OPSERVE, "check", "count_nonzero", "--backend", "ort-cpu")
    emulated = sys.executable, "-m", "tools.emulated_cuda"
    assert "13 pass, 2 unsupported, 0 wrong" in run(*emulated, "check", "count_nonzero", "--backend", "cuda")
    run(sys.executable, "-m", "tools.generate")
    for check in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        run(sys.executable, "-m", *check, "kernels")
    assert "count_nonzero" in (tmp_path / "docs/ops.md").read_text()
    with Server(env=env) as server:
        assert server.op("count_nonzero", x=np.eye(2, 3), axis=0).out.tolist() == [1, 1, 0]
        code = f"from opserve_client import Client; print(Client('{server.url}').count_nonzero([[0, 2, 3]]))"
        assert run(sys.executable, "-c", code) == "[2]\n"
