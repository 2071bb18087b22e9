"""What a benchmark of kernels finds for one case, and how many such are summed up."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

OURS = "Cubinet"


@dataclass(frozen=True)
class Result:
    kernel: str
    dtype: str
    sizes: tuple[int, ...]
    microseconds: dict[str, float]

    def speed_over(self, peer: str, ours: str = OURS) -> float:
        return self.microseconds[peer] / self.microseconds[ours]


def spread(results: Sequence[Result], peer: str, ours: str = OURS) -> str:
    speeds = [result.speed_over(peer, ours) for result in results]
    return f"{geometric_mean(speeds):.3f} ({min(speeds):.3f})"


def judge(what: str, results: Sequence[Result], peer: str, target: float) -> None:
    missed = [result for result in results if result.speed_over(peer) < target]
    verdict = f"MISSED in {len(missed)}" if missed else "met in all"
    print(f"{what}, at least {target} of {peer}: {verdict} of {len(results)}")
    for result in missed:
        print(f"  {result.kernel} {result.dtype} {result.sizes}: {result.speed_over(peer):.3f}")
