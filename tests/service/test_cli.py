import os
import pty
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from opserve._cli import main
from opserve_kernels._backends import ORT_CPU
from tests.support.server import OPSERVE, Server, run_cli


def invoke(*words):
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def test_ops():
    assert "segment_mean" in invoke("ops").output
    assert "batch_dims" in invoke("ops", "gather").output
    assert "did you mean 'gather'" in invoke("ops", "gathr").output


def test_call(server, tmp_path):
    np.save(tmp_path / "a.npy", np.int8([[1, 2], [3, 4]]))
    x, url = f"x={tmp_path}/a.npy", f"--url={server.url}"
    assert invoke("call", "sum", x, "dims=1", "backend=ort-cpu", url).output == "INT64 [2]\n[3, 7]\n"
    assert invoke("call", "gather", x, "indices=[1]", "-o", tmp_path / "out", url).exit_code == 0
    assert np.load(tmp_path / "out").tolist() == [[3, 4]]
    for words, message in (
        (["x=missing.npy"], "cannot read missing.npy"),
        ([x, "dims=5"], "outside"),
        (["x"], "NAME=VALUE"),
    ):
        failed = invoke("call", "sum", *words, url)
        assert (failed.exit_code > 0, message in failed.output) == (True, True)


def test_check_reports_each_outcome(monkeypatch):
    done = invoke("check", "--backend", "ort-cpu", "segment_sum")
    assert (done.exit_code, done.output.splitlines()[-1]) == (0, "ort-cpu: 12 pass, 2 unsupported, 0 wrong")
    monkeypatch.setitem(ORT_CPU.kernels, "is_empty", lambda out, x: out.fill(True))
    done = invoke("check", "--backend", "ort-cpu", "is_empty")
    assert (done.exit_code, "wrong on FP32" in done.output) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--models", "/nowhere"], "does not exist"),
        (["--threads", "0"], "--threads"),
    ],
)
def test_serve_refuses_bad_flags(flags, message):
    done = run_cli("serve", "--port", "0", *flags)
    assert (done.returncode > 0, message in done.stderr, "Traceback" in done.stderr) == (True, True, False)


def test_serve_names_a_port_in_use(server):
    assert "cannot listen on 127.0.0.1" in run_cli("serve", "--port", server.port).stderr


def test_serve_ignores_the_variable_that_kubernetes_sets():
    with Server(env={"OPSERVE_PORT": "tcp://127.0.0.1:8000", "OPSERVE_BACKEND": "ORT-CPU"}) as server:
        assert server.op("sum", x=1).json["parameters"]["backend"] == "ort-cpu"


def test_put_and_resident_arguments(server, tmp_path, name):
    np.save(tmp_path / "a.npy", np.asfortranarray([[1, 2], [3, 4]]))
    url = f"--url={server.url}"
    assert f"@{name} is INT64 [2, 2], at version" in invoke("put", name, tmp_path / "a.npy", url).output
    assert "if_version is 0" in invoke("put", name, tmp_path / "a.npy", "--if-version=0", url).output
    assert invoke("call", "scatter_nd_add_", f"x=@{name}", "index=[[0]]", "updates=[[5,5]]", url).exit_code == 0
    assert f"@{name}.sum is INT64 [2]" in invoke("call", "sum", f"x=@{name}", "dims=1", f"out=@{name}.sum", url).output
    assert server.fetch(f"{name}.sum").tolist() == [13, 7]


def test_put_shows_its_progress_on_a_terminal(server, tmp_path, name):
    np.save(tmp_path / "a.npy", np.zeros(2 << 20))
    ours, theirs = pty.openpty()
    subprocess.run([*OPSERVE, "put", name, tmp_path / "a.npy", f"--url={server.url}"], stdout=theirs, check=True)
    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert ("50%" in shown, "100%" in shown) == (True, True)
