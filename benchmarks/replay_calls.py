"""The host time of each replayed function, and of the JIT's own for the same compile and call.

cubinet run BUNDLE -- python -m benchmarks.replay_calls REPORT

It runs tests/gpu/library_program.py, and times each function at its first call.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from cutlass import cute

ROUNDS, CALLS = 21, 50
_compile = cute.compile
_times: list[tuple[str, float, float]] = []


def _batch(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call(*args, **kwargs)
    return (time.perf_counter() - start) / CALLS


def _compile_and_compare(*args: Any, **kwargs: Any) -> Any:
    ours = _compile(*args, **kwargs)
    if not repr(ours).startswith("<Replayed") or "--keep-cubin" in kwargs.get("options", ""):
        return ours
    pending = [ours._real(Exception("a benchmark"))]

    def call(*args: Any, **kwargs: Any) -> Any:
        if pending and not torch.cuda.is_current_stream_capturing():
            pair = ours, pending.pop()
            rounds = [[_batch(each, args, kwargs) for each in pair] for _ in range(ROUNDS)]
            replay, jit = map(statistics.median, zip(*rounds, strict=True))
            _times.append((repr(ours).split()[1], replay, jit))
        return ours(*args, **kwargs)

    return call


def main() -> None:
    cute.compile = _compile_and_compare
    from tests.gpu import library_program

    library_program.main()
    print(f"{'µs for each call':56} {'replay':>7} {'JIT':>7} ratio")
    for name, replay, jit in _times:
        print(f"{name:56} {replay * 1e6:7.2f} {jit * 1e6:7.2f} {replay / jit:5.2f}")
    ratios = [replay / jit for _, replay, jit in _times]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
