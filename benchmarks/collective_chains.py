"""A collective's calls on simulated ranks, and their limit: the same launches, but empty."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

import runtime
from benchmarks.collective_cases import Case
from benchmarks.gpu_timing import Work
from runtime import collectives
from runtime.collectives._operation import Rehearsal, Step

CALLS = 20
Launcher = Callable[..., object]  # takes `stream=`


class Chain(NamedTuple):
    """`CALLS` calls of all the ranks."""

    real: Work
    limit: Work
    check: Callable[[], None]  # raises if a rank gave up waiting


def _steps(operation: Any, arguments: dict[str, Any], in_turns: bool) -> Sequence[Step]:
    operation(**arguments, stream=(rehearsal := Rehearsal()))
    return operation._in_phases(rehearsal.steps) if in_turns else rehearsal.steps


def _real(step: Step) -> list[Launcher]:
    return [partial(step.kernel, **step.arguments, options={"order_streams": False})]


def _emptied(empty: runtime.Kernel, step: Step) -> list[Launcher]:
    return [
        partial(empty, x.grid, x.block, x.cluster, x.shared_bytes, options={"pdl": x.pdl})
        for x in step.kernel.explain(**step.arguments).launches
    ]


def _in_turns(launchers: Sequence[Launcher]) -> None:
    stream = torch.cuda.current_stream()
    for launch in CALLS * list(launchers):
        launch(stream=stream)


def _side_by_side(launchers: Sequence[tuple[Launcher, Any]]) -> None:
    origin, streams = torch.cuda.current_stream(), {stream for _, stream in launchers}
    for stream in streams:
        stream.wait_stream(origin)
    for launch, stream in CALLS * list(launchers):
        launch(stream=stream)
    for stream in streams:
        origin.wait_stream(stream)


def chain(
    group: collectives.SimulatedGroup,
    bundle: runtime.Bundle,
    empty: runtime.Kernel,
    case: Case,
    tokens: int,
) -> Chain:
    """Ranks take turns step by step, or in a concurrent group each has a stream of its own."""
    operation = group.create(case.kind, bundle, capacity=tokens, timeout=1.0, **case.options)
    calls = [
        _steps(rank, case.of_rank(index), not group.concurrent)
        for index, rank in enumerate(operation.ranks)
    ]
    steps = list(itertools.chain(*zip(*calls, strict=True)))
    streams = [torch.cuda.Stream() for _ in calls]

    def work(launchers_of: Callable[[Step], list[Launcher]]) -> Work:
        placed = [
            (launch, stream)
            for step, stream in zip(steps, itertools.cycle(streams))
            for launch in launchers_of(step)
        ]
        if group.concurrent:
            return partial(_side_by_side, placed)
        return partial(_in_turns, [launch for launch, _ in placed])

    return Chain(work(_real), work(partial(_emptied, empty)), operation.check)
