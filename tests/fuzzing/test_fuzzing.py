import pytest

from tests.fuzzing.run import MAKERS, fuzz


@pytest.mark.thorough
def test_a_share_of_the_fuzzing():
    outcomes, faults = fuzz(7500)
    assert faults == []
    for make, _ in MAKERS:  # Both outcomes, or the inputs are too tame or too wild to test much.
        assert min(outcomes[make.__name__, "taken"], outcomes[make.__name__, "refused"]) > 20
