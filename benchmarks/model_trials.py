"""The search for the peer's fastest settings at each size, and our step beside it.

Every attention is tried in every mode, compiled by layer. The fastest is then compiled whole, as
transformers has it and with joined projections.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

import runtime
from benchmarks import model_steps
from benchmarks.model_peer import Peer, Settings, join_projections, model_without_weights
from benchmarks.workers import Workers
from examples.decode.config import read_config
from examples.decode.weights import assemble, random_source

SEARCH_STEPS, SEARCH_ROUNDS = 4, 3


class Size(NamedTuple):
    model: Path
    rows: int
    context: int

    def __str__(self) -> str:
        return f"{self.model.stem}, batch {self.rows}, context {self.context}"


class Trial(NamedTuple):
    size: Size
    settings: Settings


class Outcome(NamedTuple):
    """Microseconds for a step."""

    size: Size
    ours: float
    stock: float
    joined: float


@contextlib.contextmanager
def _filled(tensors: Sequence[torch.Tensor], shared: bool) -> Iterator[None]:
    """With random values. While they are compiled, those of one shape share their memory, so that
    many peers fit on the GPU. DLPack hides that from the compiler."""

    def random(shape: torch.Size) -> torch.Tensor:
        return tensors[0].new_empty(shape).normal_(0, 0.02 if len(shape) == 2 else 1)

    make, before = functools.cache(random) if shared else random, [x.data for x in tensors]
    try:
        for tensor in tensors:
            tensor.data = torch.from_dlpack(make(tensor.shape))
        yield
    finally:
        for tensor, data in zip(tensors, before, strict=True):
            tensor.data = data


def _compile(device: str, trial: Trial) -> Callable[[], float]:
    torch.set_grad_enabled(False)
    (path, rows, context), settings = trial
    config, placeholder = read_config(path), functools.partial(_placeholder, device)
    model = model_without_weights(path, config, device)
    if settings.joined:
        join_projections(model)
    for module in model.modules():
        if hasattr(module, "weight"):
            weight = placeholder(config.dtype, module.weight.shape)
            module.weight = torch.nn.Parameter(weight, requires_grad=False)
    room = context + model_steps.STEPS
    peer = Peer(model, config, rows, room, settings, functools.partial(placeholder, config.dtype))
    tensors = [*model.parameters(), *(x for one in peer.caches for x in (one.keys, one.values))]
    try:
        with _filled(tensors, shared=True):
            peer.step()
    except RuntimeError as error:
        print(f"  {trial.size}: {settings} does not compile: {str(error)[:300]}", flush=True)
        return lambda: math.inf

    def measure() -> float:
        brief = (SEARCH_STEPS, SEARCH_ROUNDS) if settings.scope == "layer" else ()
        with _filled(tensors, shared=False):
            return model_steps.step_microseconds(model_steps.peer_replay(peer, context), *brief)

    return measure


def _placeholder(device: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(*shape).detach()


def our_step(bundle: Path, size: Size) -> float:
    config = read_config(size.model)
    ours = runtime.load(bundle), config, assemble(config, random_source("cuda"))
    return model_steps.step_microseconds(model_steps.our_replay(*ours, size.rows, size.context))


def _in_order_of_work(trials: Sequence[Trial]) -> list[Trial]:
    """Trials of one model and batch tune the same GEMMs. So one of them starts first, and the
    others last, when they can find its results in the cache."""
    tuned = [trial for trial in trials if trial.settings.mode != "default"]
    leaders = {(trial.size.model, trial.size.rows): trial for trial in reversed(tuned)}.values()
    return sorted(trials, key=lambda trial: (trial not in leaders, trial in tuned))


def compare(
    workers: Workers, bundle: Path, sizes: Sequence[Size], candidates: Sequence[Settings]
) -> Iterator[Outcome]:
    compile_one = functools.partial(_compile, "cuda")
    trials = [Trial(size, settings) for size in sizes for settings in candidates]
    by_layer, finalists = workers.prepare(compile_one, _in_order_of_work(trials)), {}
    for size in sizes:
        times = {settings: by_layer[Trial(size, settings)]() for settings in candidates}
        print(f"  {size}, by layer: " + "; ".join(f"{s} {t:.0f}" for s, t in times.items()))
        best = min(times, key=times.__getitem__)
        finals = [Trial(size, best._replace(scope="model", joined=x)) for x in (False, True)]
        finalists[size] = times[best], finals
    whole = workers.prepare(compile_one, [x for _, finals in finalists.values() for x in finals])
    for size, (time_by_layer, finals) in finalists.items():
        ours = our_step(bundle, size)
        model_steps.release_memory()
        stock, joined = (whole[trial]() for trial in finals)
        yield Outcome(size, ours, min(stock, time_by_layer), joined)
