"""The estimates from which a server decides where a verb runs."""

from types import SimpleNamespace

import numpy as np
import pytest

from opserve._tables.costs import gathering_cost

TABLE = SimpleNamespace(row_count=100, row_bytes=16, schema={})


@pytest.mark.parametrize("as_sent", [list, np.array])
def test_only_a_bag_whose_loops_depend_on_its_values_may_need_the_compiler(as_sent):
    matrix = as_sent([[0, 1], [2, 3]])
    vector = as_sent([0, 1, 2, 3])
    assert gathering_cost(TABLE, {"keys": matrix, "offsets": [0, 1]}).may_wait
    assert gathering_cost(TABLE, {"keys": matrix, "missing": "skip"}).may_wait
    assert not gathering_cost(TABLE, {"keys": matrix}).may_wait
    assert not gathering_cost(TABLE, {"keys": vector, "offsets": [0, 1]}).may_wait
