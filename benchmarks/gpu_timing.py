"""How the benchmarks time kernels: graphs take turns, each replayed with a cold L2."""

import functools
import statistics
from collections.abc import Callable, Mapping
from random import Random
from typing import Any

import torch

Work = Callable[[], object]
WARM_UP_ROUNDS, ROUNDS = 2, 9


def random(*shape: int, dtype: Any = torch.bfloat16) -> Any:
    """Zeros would draw less power, and so run faster."""
    return torch.randn(*shape, device="cuda", dtype=dtype)


@functools.cache
def _stream() -> Any:
    return torch.cuda.Stream()


@functools.cache
def _filler() -> Any:
    return torch.ones(torch.cuda.get_device_properties().L2_cache_size, device="cuda")


def _graph_of(work: Work) -> Any:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_stream()):
        work()
        graph.capture_begin()
        work()
        graph.capture_end()
    torch.cuda.synchronize()
    return graph


def microseconds(
    cases: Mapping[str, Work], calls: int = 1, rounds: int = ROUNDS
) -> dict[str, float]:
    """The median time of each case, divided by the `calls` that it makes."""
    if torch.cuda.mem_get_info()[0] < 32 << 30:  # Each earlier graph has left a pool behind.
        torch.cuda.empty_cache()
    graphs = {name: _graph_of(work) for name, work in cases.items()}
    events: dict[str, list[Any]] = {name: [] for name in cases}
    order, shuffle = list(cases), Random(0).shuffle
    for _ in range(WARM_UP_ROUNDS + rounds):
        shuffle(order)
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # Reading four times the L2 leaves no dirty line for the case to write back, and keeps
            # the GPU busy while the host queues the case.
            _filler().sum()
            start.record()
            graphs[name].replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    return {
        name: statistics.median(a.elapsed_time(b) for a, b in pairs[WARM_UP_ROUNDS:]) * 1e3 / calls
        for name, pairs in events.items()
    }
