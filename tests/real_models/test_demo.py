"""The search service of `make demo`, whose reranker needs PyTorch to be imported."""

import re

from tests.project.test_examples import output_of


def test_semantic_search():
    before, after = output_of("semantic_search").split("After deleting")
    assert int(re.search(r"the table docs has (\d+) rows", before)[1]) > 2000
    assert "shutil.rmtree: Recursively delete a directory tree" in before
    assert "shutil." not in after.partition("\n")[2]
    for key in ("statistics.median", "queue.PriorityQueue"):
        assert key in after
    assert "took 1 request" in after
