"""Builds the image from the real Dockerfile, and runs it. It needs root, buildah and debootstrap, but no registry."""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.server import Server
from tools.generate import ROOT

KEY = {"Authorization": "Bearer image-key"}


def output(*words):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


class Container:
    def __init__(self, folder, *arguments):
        self._buildah = ("buildah", "--storage-driver=vfs", f"--root={folder}/storage", f"--runroot={folder}/run")
        build = ("--isolation=chroot", "--format=docker", "--pull-never", f"--build-arg=BASE={self._base()}")
        output(*self._buildah, "build", *build, *arguments, "--file=docker/Dockerfile", "--tag=opserve", ".")
        self.config = json.loads(output(*self._buildah, "inspect", "--type=image", "opserve"))["Docker"]["config"]
        self.root = Path(output(*self._buildah, "mount", output(*self._buildah, "from", "--pull-never", "opserve")))

    def _base(self):
        name = output(*self._buildah, "from", "scratch")
        root = Path(output(*self._buildah, "mount", name))
        output("debootstrap", "--variant=minbase", "--include=python3-venv,ca-certificates", "bookworm", root)
        # pip must trust what this machine trusts, which may include a company's proxy.
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/ssl/certs/ca-certificates.crt")
        output(*self._buildah, "config", "--env=PATH=/usr/sbin:/usr/bin", name)
        output(*self._buildah, "commit", "--rm", name, "base")
        return "base"

    def command(self, *words, volumes=(), **variables):
        """Runs as the image's user, on a read-only root, which `buildah run` cannot give."""
        binds = [(self.root, "", "ro"), ("/dev", "/dev", "rw"), ("/proc", "/proc", "rw"), *volumes]
        mounts = [
            shlex.join(["mount", "--rbind", "-o", mode, str(host), f"{self.root}{at}"]) for host, at, mode in binds
        ]
        environment = [*self.config["Env"], *(f"{name}={value}" for name, value in variables.items())]
        inside = ["chroot", f"--userspec={self.config['User']}", str(self.root), "env", "-i", *environment, *words]
        return ["unshare", "--mount", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh", *inside]


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    yield (folder := tmp_path_factory.mktemp("image"))
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="module")
def with_ray(storage):
    """A build takes minutes, so there is only this one. It differs from the default in Ray and its dependencies."""
    return Container(storage, "--build-arg=EXTRAS=ray")


@pytest.fixture
def container(with_ray):
    """The image without Ray."""
    [installed] = with_ray.root.glob("opt/opserve/lib/python*/site-packages/ray")
    aside = installed.rename(installed.with_name(".ray"))
    yield with_ray
    aside.rename(installed)


def test_by_default_it_installs_no_extra():
    target = re.search(r'pip install .* ("/src.*")', (ROOT / "docker/Dockerfile").read_text())[1]
    assert output("sh", "-c", f"EXTRAS=; echo {target}") == "/src"


def test_it_is_not_root_and_cannot_write(container):
    assert output(*container.command("id", "-u")) == "10001"
    done = subprocess.run(container.command("touch", "/tmp/file"), capture_output=True, text=True)
    assert "Read-only file system" in done.stderr


def test_it_refuses_to_start_open(container):
    done = subprocess.run(container.command(*container.config["Entrypoint"], "serve"), capture_output=True, text=True)
    assert done.returncode != 0
    assert "--api-key" in done.stderr


def test_it_can_be_built_with_the_ray_extra(with_ray):
    assert "version" in output(*with_ray.command("ray", "--version"))
    done = subprocess.run(with_ray.command("opserve", "cluster", "stop", "--ray=none"), capture_output=True, text=True)
    assert "HOST:PORT" in done.stderr


def test_its_first_requests_compile_nothing(container, tmp_path):
    """The cache folder is read-only here, so a loop that was missing would have to be compiled by a child process."""
    command = container.command(
        *container.config["Entrypoint"], OPSERVE_HOST="127.0.0.1", OPSERVE_HTTP_PORT=0, OPSERVE_API_KEY="image-key"
    )
    x = np.random.default_rng(0).integers(9, size=(3000, 384)).astype(np.float32)
    with Server(command=command, headers=KEY) as server:
        for rows in (x, x[:5]):
            for dims in ([], [0], [1]):
                assert np.array_equal(server.op("sum", x=rows, dims=dims).out, rows.sum(tuple(dims) or None))
            assert np.array_equal(server.op("gather", x=x, indices=np.arange(len(rows))).out, rows)
            assert np.array_equal(server.op("top_k", x=rows, k=3).outputs["values"], -np.sort(-rows)[:, :3])
            closest = server.op("nearest", x=x, queries=rows, k=1, metric="l2").outputs["indices"]
            assert np.array_equal(closest[:, 0], np.arange(len(rows)))
        assert not server.children()
        assert server.op("sum", x=np.int16([1, 2])).out == 3
        assert server.children()


@pytest.mark.parametrize("workers", [1, 2])
def test_it_serves_keeps_its_data_and_stops(container, tmp_path, workers):
    models.scale(tmp_path / "models" / "double.onnx", 2)
    (tmp_path / "data").mkdir()
    os.chown(tmp_path / "data", 10001, 0)
    assert container.config["Cmd"] == ["serve"]  # which `Server` adds
    command = container.command(
        *container.config["Entrypoint"],
        volumes=[(tmp_path / "models", "/models", "ro"), (tmp_path / "data", "/data", "rw")],
        OPSERVE_HOST="127.0.0.1",
        OPSERVE_HTTP_PORT=0,
        OPSERVE_API_KEY="image-key",
        OPSERVE_DATA="/data",
        OPSERVE_WORKERS=workers,
    )
    x = np.float32([1, 2, 4])
    for is_first_run in (True, False):
        with Server(command=command, headers=KEY) as server:
            if is_first_run:
                assert server.put("table", x).status == 200
            assert server.op("sum", x="@table").out == 7
            assert server.infer("double", x=x).outputs["y"].tolist() == [2, 4, 8]
            health = container.command(*container.config["Healthcheck"]["Test"][1:], OPSERVE_HTTP_PORT=server.port)
            output(*health)
            server.process.terminate()
            assert server.process.wait(60) == 0
        assert subprocess.run(health, capture_output=True).returncode == 1
