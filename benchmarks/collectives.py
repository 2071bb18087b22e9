"""The fused collectives beside torch.compile, with W ranks simulated on one GPU, in graphs.

    python benchmarks/collectives.py [--bundles build/gpu] [--ranks 8] [--tokens 1,16]

These times hold no link between GPUs, so they say nothing of a real machine's latency.
"""

import argparse
import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch  # noqa: E402

import runtime  # noqa: E402
from benchmarks.collective_cases import CASES, Case, norm  # noqa: E402
from benchmarks.gpu_timing import Work, microseconds  # noqa: E402
from benchmarks.timing import verdict  # noqa: E402
from runtime import collectives  # noqa: E402

CALLS = 20
GET_READY = """
import sys, time, torch
torch.zeros(1, device="cuda")
import cuda.bindings.driver
import runtime
from runtime import collectives
start = time.perf_counter()
bundle, group = runtime.load(sys.argv[1]), collectives.SimulatedGroup(2)
options = {"hidden": 7168} if sys.argv[2] != "LatentTail" else {}
group.create(getattr(collectives, sys.argv[2]), bundle, capacity=128, **options)
print(1000 * (time.perf_counter() - start))
"""


def repeated(work: Work) -> Work:
    def many() -> None:
        for _ in range(CALLS):
            work()

    return many


def in_torch(case: Case, world: int) -> dict[str, Work]:
    torch.compiler.reset()
    phases = [(torch.compile(f, dynamic=False, fullgraph=True), *rest) for f, *rest in case.phases]

    def rank_by_rank() -> None:
        for function, stacked, shared in phases:
            for rank in range(world):
                function(*(tensor[rank] for tensor in stacked), *shared)

    def all_at_once() -> None:
        for function, stacked, shared in phases:
            function(*stacked, *shared)

    return {"torch": rank_by_rank, "torch, batched": all_at_once}


def ours(group: collectives.SimulatedGroup, bundle: runtime.Bundle, case: Case) -> Any:
    capacity = len(case.arguments["out"][0])
    operation = group.create(case.kind, bundle, capacity=capacity, timeout=1.0, **case.options)
    return lambda: operation(**case.arguments)


def side_by_side(group: collectives.SimulatedGroup, bundle: runtime.Bundle, case: Case) -> Work:
    """Each rank makes all its calls on a stream of its own."""
    capacity = len(case.arguments["out"][0])
    operation = group.create(case.kind, bundle, capacity=capacity, timeout=1.0, **case.options)
    streams = [torch.cuda.Stream() for _ in operation.ranks]

    def work() -> None:
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for _ in range(CALLS):
            for index, (rank, stream) in enumerate(zip(operation.ranks, streams, strict=True)):
                given = case.arguments.items()
                rank(**{k: v[index] if isinstance(v, list) else v for k, v in given}, stream=stream)
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)

    return work


def compare(folder: Path, make: Callable[[int, int], Case], world: int, m: int) -> dict[str, float]:
    case, bundle = make(world, m), runtime.load(folder)
    with (
        collectives.SimulatedGroup(world) as group,
        collectives.SimulatedGroup(world, concurrent=True) as concurrent,
    ):
        calls = {"PDL on": ours(group, bundle, case)}
        calls["PDL off"] = ours(group, runtime.load(folder, pdl=False), case)
        works = {name: repeated(work) for name, work in (calls | in_torch(case, world)).items()}
        with contextlib.suppress(runtime.CallError):  # They may not all be resident.
            works["concurrent"] = side_by_side(concurrent, bundle, case)
        times = microseconds(works, CALLS)
        found, expected = torch.stack(case.arguments["out"]).float(), case.result.float()
        if not (found - expected).norm() <= 0.01 * expected.norm():
            raise SystemExit(f"{case.kind.__name__} disagrees with torch at W = {world}, M = {m}")
    return times


def cost_of_the_deadline(bundles: Path, m: int, concurrent: bool) -> float:
    case = norm(8, m)
    with collectives.SimulatedGroup(8, concurrent=concurrent) as group:
        works = {
            name: side_by_side(group, bundle, case)
            if concurrent
            else repeated(ours(group, bundle, case))
            for name in ("shipped", "mutants/no_deadline")
            for bundle in [runtime.load(bundles / name)]
        }
        with_it, without = microseconds(works, CALLS, rounds=51).values()
    return with_it / without


def milliseconds_to_get_ready(folder: Path, kind: str) -> float:
    command = [sys.executable, "-c", GET_READY, str(folder.resolve()), kind]
    return float(subprocess.check_output(command, cwd=ROOT, timeout=120))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--ranks", default="8")
    parser.add_argument("--tokens", default="1,16")
    args = parser.parse_args()
    folder, sizes = args.bundles / "shipped", [int(m) for m in args.tokens.split(",")]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for world in map(int, args.ranks.split(",")):
        print(f"\n{world} ranks simulated on one GPU: microseconds for one call of them all")
        for name, make in CASES.items():
            for m in sizes:
                times = compare(folder, make, world, m)
                shown = ", ".join(f"{key} {time:.1f}" for key, time in times.items())
                share = verdict(times["PDL on"] / times["torch"], 0.5)
                best = min(times["PDL on"], times.get("concurrent", math.inf))
                print(f"{name:20}M = {m:<3}{shown}\n  in turns, over torch in turns: {share}")
                print(f"  best, over batched torch: {verdict(best / times['torch, batched'], 0.5)}")
    print("\nWith the deadline over without, 8 ranks simulated on one GPU")
    for m, concurrent in ((1, False), (16, False), (1, True), (4, True)):
        cost = verdict(cost_of_the_deadline(args.bundles, m, concurrent), 1.03)
        print(f"M = {m}, {'concurrent' if concurrent else 'in turns'}: {cost}")
    for kind in ("AllReduceNorm", "LatentTail"):
        ready = verdict(milliseconds_to_get_ready(folder, kind), 100)
        print(f"Milliseconds until two simulated ranks of {kind} are ready: {ready}")


if __name__ == "__main__":
    main()
