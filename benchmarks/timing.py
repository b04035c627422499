"""The one way that both environments time a piece of work."""

import statistics
import time
from collections.abc import Callable

REPEATS = 3


def median_seconds(work: Callable[[], object]) -> float:
    """Of processor time."""
    spent = []
    for _ in range(REPEATS):
        started = time.process_time()
        work()
        spent.append(time.process_time() - started)
    return statistics.median(spent)
