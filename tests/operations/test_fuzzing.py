import pytest

from tests.operations.fuzzing import MAKERS, fuzz


@pytest.mark.thorough
def test_a_share_of_the_fuzzing():
    statuses, faults = fuzz(5000)
    assert faults == []
    for make in MAKERS:  # Both outcomes, or the inputs are too tame or too wild to test much.
        assert min(statuses[make.__name__, 200], statuses[make.__name__, 400]) > 20
