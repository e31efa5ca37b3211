"""Runs the recipes in docs/tensors.md, as they stand there."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve_client import Client
from tools.generate import ROOT


@pytest.fixture(scope="module")
def recipes():
    names = {"np": np}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tensors.md").read_text(), re.DOTALL):
        if "def " in block:
            exec(block.partition("\nwith Client")[0], names)
    return names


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
