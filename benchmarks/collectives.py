"""The collectives beside the same chain of empty launches, with W ranks simulated on one GPU.

    python benchmarks/collectives.py [--bundles build/gpu] [--ranks 8] [--tokens 1,16]
                                     [--only NAME] [--before BUNDLE] [--torch]

These times hold no link between GPUs, so they say nothing of a real machine's latency.
"""

import argparse
import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"

import torch  # noqa: E402

import runtime  # noqa: E402
from benchmarks.collective_cases import CASES, Case, norm  # noqa: E402
from benchmarks.collective_chains import CALLS, Chain, chain  # noqa: E402
from benchmarks.gpu_timing import Work, microseconds  # noqa: E402
from benchmarks.timing import verdict  # noqa: E402
from runtime import collectives  # noqa: E402

MODES = {"in turns": False, "concurrent": True}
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


def in_torch(case: Case, world: int) -> dict[str, Work]:
    torch.compiler.reset()
    phases = [(torch.compile(f, dynamic=False, fullgraph=True), *rest) for f, *rest in case.phases]

    def rank_by_rank() -> None:
        for function, stacked, shared in CALLS * phases:
            for rank in range(world):
                function(*(tensor[rank] for tensor in stacked), *shared)

    def all_at_once() -> None:
        for function, stacked, shared in CALLS * phases:
            function(*stacked, *shared)

    return {"torch in turns": rank_by_rank, "torch batched": all_at_once}


def require_right(case: Case, calls: Chain) -> None:
    for function, stacked, shared in case.phases:
        function(*stacked, *shared)
    for out in case.arguments["out"]:
        out.fill_(torch.nan)
    calls.real()
    found, expected = torch.stack(case.arguments["out"]).float(), case.result.float()
    if not (found - expected).norm() <= 0.01 * expected.norm():
        raise SystemExit(f"{case.kind.__name__} disagrees with torch")


def compare(
    bundles: dict[str, runtime.Bundle],
    empty: runtime.Kernel,
    case: Case,
    m: int,
    concurrent: bool,
    peers: dict[str, Work],
) -> str:
    """Each bundle has a limit of its own, since their grids may differ."""
    with collectives.SimulatedGroup(len(case.result), concurrent=concurrent) as group:
        chains = {}
        for name, bundle in bundles.items():
            with contextlib.suppress(*[runtime.CallError] * concurrent):  # They may not fit.
                chains[name] = chain(group, bundle, empty, case, m)
        works = dict(peers)
        for name, calls in chains.items():
            require_right(case, calls)
            works |= {name: calls.real, f"{name} limit": calls.limit}
        times = microseconds(works, CALLS)
        for calls in chains.values():
            calls.check()
    shown = [
        f"{name} {times[name]:.1f} / {limit:.1f} = {times[name] / limit:.2f}"
        for name in chains
        for limit in [times[f"{name} limit"]]
    ]
    shown += [f"{name} {times[name]:.1f}" for name in peers]
    return ", ".join(shown) or "the ranks do not fit on the GPU together"


def cost_of_the_deadline(bundles: Path, empty: runtime.Kernel, m: int, concurrent: bool) -> float:
    case = norm(8, m)
    with collectives.SimulatedGroup(8, concurrent=concurrent) as group:
        works = {
            name: chain(group, runtime.load(bundles / name), empty, case, m).real
            for name in ("shipped", "mutants/no_deadline")
        }
        with_it, without = microseconds(works, CALLS, rounds=51).values()
    return with_it / without


def milliseconds_to_get_ready(folder: Path, kind: str) -> float:
    command = [sys.executable, "-c", GET_READY, str(folder.resolve()), kind]
    return float(subprocess.check_output(command, cwd=ROOT, timeout=120))


def report_costs(bundles: Path, empty: runtime.Kernel) -> None:
    print("\nWith the deadline over without, 8 ranks simulated on one GPU")
    for m, mode in ((1, "in turns"), (16, "in turns"), (1, "concurrent"), (4, "concurrent")):
        cost = cost_of_the_deadline(bundles, empty, m, MODES[mode])
        print(f"M = {m}, {mode}: {verdict(cost, 1.03)}")
    for kind in ("AllReduceNorm", "LatentTail"):
        ready = verdict(milliseconds_to_get_ready(bundles / "shipped", kind), 100)
        print(f"Milliseconds until two simulated ranks of {kind} are ready: {ready}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--ranks", default="8")
    parser.add_argument("--tokens", default="1,16")
    parser.add_argument("--only", action="append", choices=CASES, help="may be repeated")
    parser.add_argument("--before", type=Path, help="another bundle, to time in the same run")
    parser.add_argument("--torch", action="store_true", help="also time torch.compile")
    args = parser.parse_args()
    empty = runtime.load(args.bundles / "empty")["empty"]
    bundles = {"ours": runtime.load(args.bundles / "shipped")}
    bundles |= {"before": runtime.load(args.before)} if args.before else {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    # Turns come first, since a concurrent group changes its kernels' split of L1 for good.
    for mode, world in itertools.product(MODES, map(int, args.ranks.split(","))):
        print(f"\n{world} ranks simulated on one GPU, {mode}: microseconds for a call / limit")
        for name, m in itertools.product(args.only or CASES, map(int, args.tokens.split(","))):
            case = CASES[name](world, m)
            peers = in_torch(case, world) if args.torch and not MODES[mode] else {}
            figures = compare(bundles, empty, case, m, MODES[mode], peers)
            print(f"{name:20}M = {m:<4}{figures}", flush=True)
    if not args.only:
        report_costs(args.bundles, empty)


if __name__ == "__main__":
    main()
