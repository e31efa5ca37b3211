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
    """Return each contender's median time for one call, from its fastest round.

    In each round, a contender is called repeatedly for `turn_seconds`. `pauses` gives the seconds to wait after that,
    so that its spinning threads do not slow the next contender.
    """
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            samples: list[float] = []
            turn_ends = time.perf_counter() + turn_seconds
            while True:
                started = time.perf_counter()
                if started >= turn_ends and len(samples) >= 2:
                    break
                run()
                samples.append(time.perf_counter() - started)
            medians[name].append(statistics.median_low(samples))
            time.sleep(pauses.get(name, 0))
    return {name: min(times) for name, times in medians.items()}
