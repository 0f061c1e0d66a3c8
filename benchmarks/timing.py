"""Times rivals in turns, so that a busy machine slows them all alike."""

import statistics
import timeit
from collections.abc import Callable, Mapping
from typing import Any

import jax
from tqdm import tqdm


def race(rivals: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median milliseconds of each. Each turn starts with a call that is not timed."""
    times = {name: [] for name in rivals}
    for _ in tqdm(range(rounds), "Timing", leave=False):
        for name, work in rivals.items():
            jax.block_until_ready(work())
            times[name].append(
                timeit.timeit(lambda run=work: jax.block_until_ready(run()), number=1)
            )
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def print_ratios(title: str, times: Mapping[str, float]) -> None:
    """Prints each time, and its ratio to the first."""
    print(title)
    for name, time in times.items():
        print(f"  {name:28} {time:9.2f} ms {time / next(iter(times.values())):6.2f}x")
