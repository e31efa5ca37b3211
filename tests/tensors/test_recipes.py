"""Runs the recipes in docs/tensors.md, as they stand there."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

from opserve_client import Client
from tests.support.server import Server
from tools.generate import ROOT


@pytest.fixture(scope="module")
def recipes():
    names = {"np": np}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tensors.md").read_text(), re.DOTALL):
        if "def " in block:
            exec(block.partition("\nwith Client")[0], names)
    return names


@pytest.mark.thorough
def test_a_backup_restores_every_datatype(recipes, tmp_path):
    kinds = (bfloat16, np.float16, bool, np.uint64, np.complex64)
    tensors = {f"t.{n}": np.arange(6).reshape(2, 3).astype(kind) for n, kind in enumerate(kinds)}
    tensors |= {"scalar": np.array(1.5, bfloat16), "empty": np.zeros((0, 2))}
    np.save(tmp_path / "mapped.npy", np.zeros(1))
    with Server("--models", tmp_path) as old, Server("--models", tmp_path) as new:
        for name, tensor in tensors.items():
            old.put(name, tensor)
        recipes["back_up"](Client(old.url), tmp_path / ".backup")
        recipes["restore"](Client(new.url), tmp_path / ".backup")
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(new.fetch(name), tensor, strict=True)


def test_a_table_grows_under_writers_and_loses_no_write(recipes, server, name):
    def write(_):
        assert server.op("scatter_nd_add_", x=f"@{name}", index=np.array([0, 0]), updates=1).status == 200

    server.put(name, np.zeros((1, 8), np.int32))
    with Client(server.url) as client, ThreadPoolExecutor(4) as writers:
        writes = writers.map(write, range(400))
        for _ in range(20):
            recipes["grow"](client, name, 1000)
        list(writes)
    table = server.fetch(name)
    assert (table.shape, table[0, 0], table.sum()) == ((20_001, 8), 400, 400)
