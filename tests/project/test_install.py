"""What users install, run from outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv

import numpy as np
import pytest
from ml_dtypes import bfloat16
from packaging.requirements import Requirement

from tests.support import models
from tests.support.server import Server, model_step, npy, step
from tools.generate import ROOT

pytestmark = [pytest.mark.download, pytest.mark.thorough]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """The working tree's files, committed to a new repository."""
    folder = tmp_path_factory.mktemp("checkout")
    probe = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0", "--timeout=20", "hatchling"]
    if subprocess.run(probe, cwd=tmp_path_factory.mktemp("probe"), capture_output=True).returncode:
        pytest.skip("no package index can be reached")
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"), dirs_exist_ok=True)
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *command, cwd=folder)
    return folder


def install(folder, *arguments):
    venv.create(folder, with_pip=False)
    run(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", *arguments)
    return next(folder.glob("lib/*/site-packages"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_server_installs(checkout, tmp_path, source):
    requirement = f"git+file://{checkout}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, checkout)
        [requirement] = tmp_path.glob("*.whl")
    packages = install(tmp_path / "venv", "--no-deps", requirement)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))  # The next test installs them.
    with Server(command=[tmp_path / "venv/bin/opserve"], cwd=tmp_path) as server:
        for backend in ("native", "ort-cpu"):
            assert server.post(f"/v2/ops/sum?backend={backend}", npy(np.arange(4))).out == 6
        assert {server.get(path).status for path in ("/", "/status/page.js")} == {200}


def test_the_server_works_on_the_oldest_dependencies_that_it_allows(checkout, tmp_path):
    declared = map(Requirement, tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["dependencies"])
    oldest = [
        f"{each.name}=={bound.version}" for each in declared for bound in each.specifier if bound.operator == ">="
    ]
    install(tmp_path / "venv", "--no-compile", checkout, *oldest)
    models.fill_folder(folder := tmp_path / "models")
    np.save(folder / "table.npy", np.eye(3, dtype=np.float32))
    halves = np.array([1.5, -2], bfloat16)
    with Server("--models", folder, "--data", "data", command=[tmp_path / "venv/bin/opserve"], cwd=tmp_path) as server:
        for backend in ("native", "ort-cpu"):
            assert server.post(f"/v2/ops/sum?backend={backend}", npy(np.ones(5_000_000, np.int32))).out == 5_000_000
            assert server.op("add", x=halves, y=1, backend=backend).out.tolist() == [2.5, -1]
        assert server.infer("brain", x=halves, i=np.array([1])).outputs["y"].tolist() == [-2]
        assert server.infer("scalar", x=np.array(3, np.float32)).outputs["y"] == -3
        steps = [step("rows", "gather", x="@table", indices=1), model_step("m", "double", x="$rows")]
        assert server.pipeline(steps, {"out": "$m"}).out.tolist() == [0, 2, 0]
        assert server.pipeline([{"name": 1}], {}).is_invalid("name")
        assert (server.put("t", halves).status, server.fetch("t").tolist()) == (200, [1.5, -2])
        assert {server.get(path).status for path in ("/v2/health/ready", "/metrics", "/openapi.json", "/docs")} == {200}
    assert "batch_dims" in run(tmp_path / "venv/bin/opserve", "ops", "gather")


def test_the_sdk_installs_alone(checkout, tmp_path, server):
    packages = install(tmp_path / "venv", "-c", checkout / "constraints.txt", checkout / "clients/python")
    installed = {path.name.partition("-")[0] for path in packages.glob("*.dist-info")}
    assert installed == {"opserve_client", "numpy", "ml_dtypes"}
    assert not list(packages.glob("opserve")) + list(packages.glob("opserve_kernels"))
    code = f"from opserve_client import Client; print(Client('{server.url}').sum([1, 2]))"
    assert run(tmp_path / "venv/bin/python", "-c", code, cwd=tmp_path, env={"PATH": os.environ["PATH"]}) == "3\n"
