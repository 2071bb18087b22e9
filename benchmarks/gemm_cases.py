"""What benchmarks/gemms.py measures: each GEMM and its peer, on the same tensors."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

import runtime
from benchmarks.gpu_timing import microseconds, random
from benchmarks.results import OURS, Result
from benchmarks.timing import batch_of, microseconds_per_call

PEER = "peer"
ROWS = (1, 7, 16, 23, 32, 33, 48, 64, 96, 128, 177, 192, 256, 321, 384, 512, 777, 1000)
ROWS += (2048, 3001, 4096, 8192)
WEIGHT_BYTES, MOST_CALLS = 256 << 20, 16
ROUNDS = 21  # Large GEMMs reach the power cap, which moves the clock from round to round.
DECODING = [(m, n, k) for m in (1, 16) for n, k in ((896, 3584), (4096, 4096), (128, 65536))]
FEW_ROWS = [(m, n, k) for n, k in ((2048, 2048), (6144, 4096), (4096, 12288)) for m in (1, 4)]
GATED = [(m, 2 * n, k) for n, k in ((8192, 2048), (14336, 4096)) for m in (1, 64, 256, 1000, 4096)]
LOGITS = [(m, n, k) for n, k in ((128256, 2048), (151936, 4096)) for m in (1, 64, 256)]
GROUPED = [  # groups, M, N, K
    *((8, 16384, 4096, 4096), (8, 4096, 14336, 4096), (32, 4096, 4096, 7168)),
    *((64, 32768, 2048, 2048), (128, 32768, 1536, 2048), (128, 32768, 2048, 768)),
    *((128, 512, 1536, 2048), (128, 32, 1536, 2048)),
]

Call = Callable[[Any, Any, Any], object]  # (a, b, out)


def rotating_weights(n: int, k: int) -> list[Any]:
    """One for each call of a graph, so that none finds its own in L2."""
    return [random(n, k) for _ in range(min(-(-WEIGHT_BYTES // (2 * n * k)), MOST_CALLS))]


def compared(
    name: str, calls: Mapping[str, Call], a: Any, weights: list[Any], out: Any, rounds: int = ROUNDS
) -> Result:
    """A call writes its result to `out`, or returns it. If one is wrong, nothing is reported."""

    def result_of(call: Call) -> Any:
        returned = call(a, weights[0], out.fill_(float("nan")))
        return (out if returned is None else returned).to(torch.float32, copy=True)

    sizes, expected = (len(a), *weights[0].shape), result_of(calls[PEER])
    for label, call in calls.items():
        if not (result_of(call) - expected).norm() <= 0.01 * expected.norm():
            raise SystemExit(f"{label} disagrees with its peer in {name} at {sizes}")

    def each(call: Call) -> None:
        for b in weights:
            call(a, b, out)

    cases = {label: partial(each, call) for label, call in calls.items()}
    return Result(name, "bf16", sizes, microseconds(cases, len(weights), rounds))


def cublas(a: Any, b: Any, out: Any) -> None:
    torch.mm(a, b.T, out=out)


def layers(ours: runtime.Bundle, shapes: Mapping[str, tuple[int, int]]) -> Iterator[Result]:
    for name, (n, k) in shapes.items():
        weights, calls = rotating_weights(n, k), {OURS: ours["gemm"], PEER: cublas}
        for m in ROWS:
            yield compared(name, calls, random(m, k), weights, random(m, n))


def on_the_host(ours: runtime.Bundle) -> Iterator[Result]:
    """The calls are small and few, so that the host never waits for the GPU."""
    a, b, out = random(1024, 64), random(64, 64), random(1024, 64)
    calls: dict[str, Call] = {OURS: ours["gemm"], PEER: cublas}
    for name, rows in {"one size": [200] * 400, "400 sizes in turn": range(200, 600)}.items():
        operands = [(a[:m], b, out[:m]) for m in rows]
        batches = {label: batch_of(call, operands) for label, call in calls.items()}
        with torch.inference_mode():
            times = microseconds_per_call(batches, len(operands), 41, torch.cuda.synchronize)
        yield Result(name, "bf16", (max(rows), *b.shape), times)


def decoding(ours: runtime.Bundle) -> Iterator[Result]:
    gemm, workspace = ours["gemm"], torch.zeros(1 << 20, device="cuda")
    calls: dict[str, Call] = {
        OURS: gemm,
        PEER: cublas,
        "without PDL": partial(gemm, options={"pdl": False}),
        "early_weight": gemm.select(early_weight=True),
        "gemm_split_k": partial(ours["gemm_split_k"], workspace=workspace),
    }
    for m, n, k in DECODING:
        yield compared("gemm", calls, random(m, k), rotating_weights(n, k), random(m, n))


def few_rows(ours: runtime.Bundle) -> Iterator[Result]:
    calls: dict[str, Call] = {
        OURS: ours["gemv"],
        PEER: cublas,
        "early_weight": ours["gemv"].select(early_weight=True),
        "gemm": ours["gemm"],
    }
    for m, n, k in FEW_ROWS:
        yield compared("gemv", calls, random(m, k), rotating_weights(n, k), random(m, n))


@torch.compile(dynamic=True)
def _swiglu(both: Any) -> Any:
    gate, up = both.chunk(2, dim=-1)
    return functional.silu(gate) * up


def gated(ours: runtime.Bundle) -> Iterator[Result]:
    calls: dict[str, Call] = {OURS: ours["gemm_swiglu"], PEER: lambda a, b, _: _swiglu(a @ b.T)}
    for m, both, k in GATED:
        operands = random(m, k), rotating_weights(both, k), random(m, both // 2)
        yield compared("gemm_swiglu", calls, *operands)


def logits(ours: runtime.Bundle) -> Iterator[Result]:
    calls: dict[str, Call] = {
        OURS: ours["gemm"],
        PEER: lambda a, b, _: torch.mm(a, b.T, out_dtype=torch.float32),
    }
    for m, n, k in LOGITS:
        operands = random(m, k), rotating_weights(n, k), random(m, n).float()
        yield compared("gemm in f32", calls, *operands)


def _grouped_in_torch(a: Any, b: Any, out: Any, offsets: Any) -> Any:
    return torch._grouped_mm(a, b.mT, offsets)


def _gathered(kernel: runtime.Kernel, shuffled: Any, _: Any, b: Any, out: Any, **more: Any) -> None:
    kernel(shuffled, b, out, **more)


def grouped(ours: runtime.Bundle) -> Iterator[Result]:
    for groups, m, n, k in GROUPED:
        lengths = torch.randint(groups, (m,), device="cuda").bincount(minlength=groups)
        a, offsets, order = random(m, k), lengths.cumsum(0).int(), torch.randperm(m, device="cuda")
        kernel, indices = ours["grouped_gemm"], order.argsort().int()
        calls: dict[str, Call] = {
            OURS: partial(kernel, offsets=offsets),
            PEER: partial(_grouped_in_torch, offsets=offsets),
            "gathered": partial(_gathered, kernel, a[order], offsets=offsets, indices=indices),
        }
        weights = [random(groups, n, k)]
        yield compared("grouped_gemm", calls, a, weights, random(m, n), rounds=201)
