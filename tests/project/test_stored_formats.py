"""What users stored with a release keeps opening."""

import hashlib
import shutil

import numpy as np

from tests.support import models
from tests.support.server import Server
from tools.generate import ROOT

# A fixture is never rewritten. A new format gets a new one, and a line here.
FIXTURES = {
    "tests/tensors/format_1": "3219e29c02228ea8",
    "tests/tensors/format_2": "8ea2642d8e7fc009",
    "tests/tables/format_3": "80ade4e57b0c4268",
    "tests/tables/format_4": "56a286ba6679cf05",
    "tests/cluster/format_1": "22f82ee7e88a2ac7",
    "tests/pipelines/format_1": "73b1239227e69ac0",
}


def test_no_fixture_of_a_stored_format_has_changed():
    def digest(folder):
        files = sorted(path for path in (ROOT / folder).rglob("*") if path.is_file())
        return hashlib.sha256(b"".join(path.name.encode() + path.read_bytes() for path in files)).hexdigest()[:16]

    assert {folder: digest(folder) for folder in FIXTURES} == FIXTURES


def test_saved_pipelines_of_format_1_run(tmp_path):
    """The data folder's fixture is opened in tests/tensors/test_durability.py."""
    shutil.copytree(ROOT / "tests/pipelines/format_1", tmp_path, dirs_exist_ok=True)
    models.scale(tmp_path / "double.onnx", 2)
    with Server("--models", tmp_path, "--strict-readiness") as server:
        server.put("table", np.float32([[1, 0], [0, 2], [3, 3]]))
        assert server.get("/v2/health/ready").status == 200
        outputs = server.infer("nearest", query=np.float32([-1, 1])).outputs
        assert {name: each.tolist() for name, each in outputs.items()} == {"values": [4.5, 0.5], "indices": [1, 2]}
        assert server.infer("typed", query=np.float32([-1, 1])).outputs["best"].tolist() == [[0, 2], [3, 3]]
        assert server.fetch("found").tolist() == [[0, 2], [3, 3]]
