"""Measurements of the example's decode step, and of the peer's."""

import collections
import gc
import itertools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from examples.decode.batch import Batch
from examples.decode.config import Config
from examples.decode.weights import Weights

STEPS, ROUNDS = 32, 5


class Replay(NamedTuple):
    graph: torch.cuda.CUDAGraph
    rewind: Callable[[], object]  # to the context at which a round starts


def our_replay(bundle: Any, config: Config, weights: Weights, rows: int, context: int) -> Replay:
    prompts = torch.randint(config.vocabulary, (rows, context)).tolist()
    batch = Batch(bundle, config, weights, prompts, STEPS)
    batch.model.cache.normal_()  # Zeros would draw less power, and so run faster.
    return Replay(batch.capture()[0], lambda: batch.rows.lengths.fill_(context))


def peer_replay(peer: Any, context: int) -> Replay:
    return Replay(peer.capture(), lambda: peer.position.fill_(context - 1))


def microseconds(work: Callable[[], object], times: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(times):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / times


def step_microseconds(replay: Replay) -> float:
    replay.rewind()
    replay.graph.replay()
    times = []
    for _ in range(ROUNDS):
        replay.rewind()
        times.append(microseconds(replay.graph.replay, STEPS))
    return statistics.median(times)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def copy_bandwidth() -> float:
    """Of the best round, in bytes for each microsecond, counting those read and those written."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    times = [microseconds(lambda: target.copy_(source), 4) for _ in range(4 * ROUNDS)]
    return 2 * source.nbytes / min(times)


def bytes_read(weights: Weights) -> int:
    """The embedding is left out, since a step reads only one row of it."""
    fields = [field for layer in weights.layers for field in vars(layer).values()]
    return sum(x.nbytes for x in (*fields, weights.norm, weights.head) if torch.is_tensor(x))


class Span(NamedTuple):
    name: str
    start: float
    end: float


def profile_of(replay: Replay) -> list[Span]:
    """All that the GPU did in one step, in the order in which it ended."""
    replay.rewind()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        replay.graph.replay()
        torch.cuda.synchronize()
    on_gpu = [x for x in profiler.events() if x.device_type == torch.autograd.DeviceType.CUDA]
    spans = [Span(x.name, x.time_range.start, x.time_range.end) for x in on_gpu]
    return sorted(spans, key=lambda span: span.end)


def strangers(spans: list[Span], bundle: Any) -> set[str]:
    ours = tuple(f"{name}_" for name in bundle)
    return {x.name for x in spans if not (x.name.startswith(ours) and "_cutlass_" in x.name)}


def chain_costs(spans: list[Span], layers: int) -> list[tuple[str, float, float]]:
    """For each link of a layer: how long after the one before it ends, and how early it starts."""
    links, found = (len(spans) - 4) // layers, collections.defaultdict(list)
    first = next(at for at, span in enumerate(spans) if span.name.startswith(("gemm", "gemv")))
    for index, (before, span) in enumerate(itertools.pairwise(spans), 1 - first):
        place = index % links if 0 <= index < links * layers else index
        key = place, span.name.partition("_dtype")[0]
        found[key].append((span.end - before.end, before.end - span.start))
    return [
        (name, *map(statistics.median, zip(*pairs, strict=True)))
        for (_, name), pairs in sorted(found.items())
    ]


def our_logits(
    bundle: Any, config: Config, weights: Weights, text: torch.Tensor, steps: int
) -> torch.Tensor:
    """For each of the last `steps` tokens of the one row of `text`, from the replayed graph."""
    batch = Batch(bundle, config, weights, text[:, : text.shape[1] - steps + 1].tolist(), steps)
    batch.model.cache.fill_(torch.nan)
    batch.read_prompts()
    (graph, logits), found = batch.capture(), []
    for token in text[0, -steps:]:
        batch.rows.tokens.copy_(token)
        graph.replay()
        found.append(logits.clone())
    return torch.cat(found)


def relative_error(logits: torch.Tensor, reference: torch.Tensor) -> float:
    return ((logits.double() - reference.double()).norm() / reference.double().norm()).item()
