"""The search for the peer's fastest settings at each size, and our step beside it.

Compiled by layer, it tries each attention, then each mode with the fastest, and then PDL.
The winner is compiled whole, as transformers has it and with joined projections.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import runtime
from benchmarks import model_steps
from benchmarks.model_peer import Peer, Settings, join_projections, model_without_weights
from benchmarks.workers import Workers
from examples.decode.config import read_config
from examples.decode.weights import assemble, random_source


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
    stock: float
    joined: float
    failures: int  # of the peer's trials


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

    def failure(error: RuntimeError) -> float:
        print(f"  {trial.size}: {settings} fails: {str(error)[:300]}", flush=True)
        return math.inf

    def measure() -> float:
        try:
            with _filled(tensors, shared=False):
                return model_steps.step_microseconds(model_steps.peer_replay(peer, context))
        except RuntimeError as error:
            return failure(error)

    try:
        with _filled(tensors, shared=True):
            peer.step()
    except RuntimeError as error:
        failure(error)
        return lambda: math.inf
    return measure


def _placeholder(device: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    return torch.empty((), dtype=dtype, device=device).expand(*shape).detach()


def our_step(bundle: Path, size: Size) -> float:
    config = read_config(size.model)
    ours = runtime.load(bundle), config, assemble(config, random_source("cuda"))
    return model_steps.step_microseconds(model_steps.our_replay(*ours, size.rows, size.context))


def tune_peer(
    jobs: int, sizes: Sequence[Size], attentions: Sequence[str], modes: Sequence[str]
) -> Iterator[Outcome]:
    times: dict[Size, dict[Settings, float]] = {size: {} for size in sizes}

    def fastest(size: Size, **changes: Any) -> Trial:
        return Trial(size, min(times[size], key=times[size].__getitem__)._replace(**changes))

    def run(trials: Sequence[Trial]) -> None:
        slowest_first = sorted(trials, key=lambda trial: -read_config(trial.size.model).layers)
        compiled = workers.prepare(functools.partial(_compile, "cuda"), slowest_first)
        for size, settings in trials:
            times[size][settings] = time = compiled[Trial(size, settings)]()
            scope = settings.scope + ", joined" * settings.joined
            print(f"  {size}; {settings}, by {scope}: {time:.0f}")

    with Workers(jobs) as workers:
        run([Trial(size, Settings(kind, modes[0])) for size in sizes for kind in attentions])
        run([fastest(size, mode=mode) for size in sizes for mode in modes[1:]])
        run([fastest(size, pdl=True) for size in sizes])
        run([fastest(size, scope="model", joined=x) for size in sizes for x in (False, True)])
    for size, found in times.items():
        stock, joined = (min(t for s, t in found.items() if s.joined == x) for x in (False, True))
        yield Outcome(size, stock, joined, [*found.values()].count(math.inf))
