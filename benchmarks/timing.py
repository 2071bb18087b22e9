"""How the benchmarks time host calls: cases take turns, and each reports its median batch."""

import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Batch = Callable[[], object]
WARM_UP_ROUNDS = 3


def batch_of(function: Callable[..., object], calls: Sequence[tuple[Any, Any, Any]]) -> Batch:
    """Calls with three or two arguments (the third None), with as little round them as can be."""

    def three() -> None:
        for a, b, c in calls:
            function(a, b, c)

    def two() -> None:
        for a, b, _ in calls:
            function(a, b)

    return two if calls[0][2] is None else three


def microseconds_per_call(
    cases: Mapping[str, Batch], calls: int, rounds: int, drain: Callable[[], object]
) -> dict[str, float]:
    """`drain` empties the GPU's queue between batches, so that no launch waits for room."""
    samples: dict[str, list[float]] = {name: [] for name in cases}
    order, shuffle = list(cases), random.Random(0).shuffle
    gc.disable()
    try:
        for _ in range(WARM_UP_ROUNDS + rounds):
            shuffle(order)
            for name in order:
                drain()
                start = time.perf_counter_ns()
                cases[name]()
                samples[name].append((time.perf_counter_ns() - start) / calls / 1000)
        drain()
    finally:
        gc.enable()
    return {name: statistics.median(times[WARM_UP_ROUNDS:]) for name, times in samples.items()}


def verdict(value: float, target: float) -> str:
    return f"{value:.3f} (target {target}: {'met' if value <= target else 'MISSED'})"
