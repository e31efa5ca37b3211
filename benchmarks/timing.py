"""Times contenders in turn, so that a noisy machine disturbs them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    turn_seconds: float = 0.02,
    pauses: Mapping[str, float] = {},
    rounds: int = 3,
) -> dict[str, float]:
    """Each contender's median time for one call, in its best turn. `pauses` lets one's spinning threads settle."""
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            samples: list[float] = []
            turn_ends = time.perf_counter() + turn_seconds
            while (started := time.perf_counter()) < turn_ends or len(samples) < 2:
                run()
                samples.append(time.perf_counter() - started)
            medians[name].append(statistics.median_low(samples))
            time.sleep(pauses.get(name, 0))
    return {name: min(times) for name, times in medians.items()}
