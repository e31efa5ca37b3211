"""The SDK with the oldest libraries that it declares."""

import subprocess
import sys
import tomllib
import venv

import pytest

from tools.generate import ROOT

pytestmark = pytest.mark.download

PROGRAM = """
import ml_dtypes, numpy as np, pickle, sys
from opserve_client import Client

client = Client(sys.argv[1])
x = np.float32([1, 2])
table = pickle.loads(pickle.dumps(client.put(sys.argv[2], x.astype(ml_dtypes.bfloat16))))
client.scatter_nd_add_(x, [[0]], [10])
print(np.__version__, client.subtract(x, [0.5, 0.25]).tolist(), (table * [0.5, 2.0]).numpy().tolist())
print(client.add(np.uint64([0, 0]), [2**63 + 5, 7]).tolist(), client.infer("text", {"a": ["a"]})["twice"].tolist())
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="NumPy 1.26 has no wheels for this Python")
@pytest.mark.thorough
def test_the_sdk_works_at_its_lower_bounds(tmp_path, server, name):
    probe = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0", "--timeout=20", "hatchling"]
    if subprocess.run(probe, cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("no package index can be reached")
    sdk, python = ROOT / "clients/python", tmp_path / "venv/bin/python"
    declared = tomllib.loads((sdk / "pyproject.toml").read_text())["project"]["dependencies"]
    venv.create(tmp_path / "venv", with_pip=False)
    oldest = [requirement.replace(">=", "==") for requirement in declared]
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", sdk, *oldest)
    assert run(python, "-I", "-W", "error::DeprecationWarning", "-c", PROGRAM, server.url, name).splitlines() == [
        "1.26.0 [10.5, 1.75] [0.5, 4.0]",
        f"[{2**63 + 5}, 7] [b'aa']",
    ]
