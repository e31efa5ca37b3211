"""The grouping of rows by length."""

from itertools import combinations, pairwise

import numpy as np

from opserve._models.run_cost import RunCost

MINILM_BYTES = 90_000_000


def cost_of(ends, lengths, counts, overhead):
    return sum(counts[start:end].sum() * lengths[end - 1] + overhead for start, end in pairwise([0, *ends]))


def test_no_other_grouping_costs_less():
    rng = np.random.default_rng(0)
    for _ in range(200):
        lengths, counts = np.unique(rng.integers(1, 60, rng.integers(1, 9)), return_counts=True)
        overhead = int(rng.integers(40))
        inner = range(1, len(lengths))
        every = [[*cuts, len(lengths)] for count in range(len(lengths)) for cuts in combinations(inner, count)]
        chosen = RunCost(overhead, 1000).cheapest_groups(lengths, counts)
        assert cost_of(chosen, lengths, counts, overhead) == min(
            cost_of(each, lengths, counts, overhead) for each in every
        )


def test_a_gpu_takes_in_one_run_what_a_cpu_takes_in_many():
    lengths = np.arange(8, 72, 2)
    counts = np.ones(32, int)
    assert len(RunCost.of(MINILM_BYTES, on_gpu=True).cheapest_groups(lengths, counts)) == 1
    assert len(RunCost.of(MINILM_BYTES, on_gpu=False).cheapest_groups(lengths, counts)) >= 8
