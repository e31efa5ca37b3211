"""Times contenders in turn, so that a noisy machine disturbs them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

_ROUNDS = 3


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], pause: float = 0.0, turn_seconds: float = 0.05
) -> dict[str, float]:
    """Each contender's median time for one call. `pause` lets another's spinning threads settle first."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, run in contenders.items():
            time.sleep(pause)
            run()
            turn_ends = time.perf_counter() + turn_seconds
            while (started := time.perf_counter()) < turn_ends:
                run()
                samples[name].append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in samples.items()}
