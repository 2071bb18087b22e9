"""Times builds: one with nothing changed, a cold one, and the memory of a long one.

    python -m benchmarks.build [unchanged] [cold] [memory] [-j N] [--count N]

`unchanged` fills its cache synthetically: rmsnorm's spec with many hidden sizes, where every
variant has its own slightly altered copy of one real cubin and plan.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from builder._build.cache import Cache
from builder._spec.jobs import Job
from builder._spec.selection import Selection, select
from builder._workers.machine import default_workers
from builder._workers.outcome import Product
from builder._workers.pool import run_locally
from builder._workers.process import worker_environment
from runtime._console import format_table

ROOT = Path(__file__).parents[1]
MODES = ("unchanged", "cold", "memory")
REPEATS = 5
GRIDS: dict[str, tuple[str, dict[str, Any]]] = {
    "quack gemm": (
        "examples/quack/gemm.yaml",
        {
            "dtype": ["bf16", "f16"],
            "tile_m": [64, 128],
            "tile_n": range(64, 257, 32),
            "cluster_m": [1, 2],
            "cluster_n": [1, 2],
        },
    ),
    "rmsnorm": (
        "tests/kernels/small/rmsnorm.yaml",
        {
            "dtype": ["bf16", "f16"],
            "hidden": range(1024, 8193, 128),
            "fused": [False, True],
            "early_weight": [False, True],
            "threads": [128, 256],
        },
    ),
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    resident_mib: list[float]  # of all its processes together, over time
    stderr: str


def copy_spec(kernel: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    source = ROOT / GRIDS[kernel][0]
    folder.mkdir()
    spec = next(yaml.safe_load_all(source.read_text()))
    beside, _, spec["entry"] = spec["entry"].rpartition("/")
    for file in (source.parent / beside).glob("*.py"):
        shutil.copy(file, folder)
    return folder / source.name, spec


def sampled_spec(kernel: str, count: int, folder: Path) -> Path:
    """The kernel's own spec, with its axes replaced by a seeded sample of a wider grid."""
    path, spec = copy_spec(kernel, folder)
    own = spec.pop("matrix") | spec.pop("tune")
    grid = {axis: values[:1] for axis, values in own.items()} | GRIDS[kernel][1]
    cases = [list(case) for case in itertools.product(*grid.values())]
    spec.pop("defaults", None)
    spec["targets"] = "sm_90a"
    spec["tune"] = {"case": random.Random(0).sample(cases, min(count, len(cases)))}
    spec["let"] = {axis: f"case[{i}]" for i, axis in enumerate(grid)} | spec.get("let", {})
    path.write_text(yaml.safe_dump(spec, sort_keys=False))
    return path


def jobs_of(spec: Path) -> list[Job]:
    return select([spec], Selection())[0].jobs


def resident_mib(pid: int) -> float:
    total = 0.0
    with contextlib.suppress(OSError):  # It may end while it is being read.
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        total += pages * resource.getpagesize() / 2**20
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(resident_mib(int(child)) for child in children.read_text().split())
    return total


def run_build(spec: Path, *flags: str, python: tuple[str, ...] = (), watch: bool = False) -> Run:
    places = ["--out", f"{spec.parent}-bundle", "--cache", f"{spec.parent}-cache"]
    command = [sys.executable, *python, "-m", "builder", "build", str(spec), *places, *flags]
    before, samples = resource.getrusage(resource.RUSAGE_CHILDREN), []
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=log)
        while watch and process.poll() is None:
            samples.append(resident_mib(process.pid))
            time.sleep(0.1)
        status, seconds = process.wait(), time.perf_counter() - start
        log.seek(0)
        stderr = log.read()
    if status:
        raise SystemExit(stderr)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Run(seconds, sum(after[:2]) - sum(before[:2]), samples, stderr)


def fill_cache(spec: Path) -> None:
    jobs, cache = jobs_of(spec), Cache(Path(f"{spec.parent}-cache"))
    ((_, real),) = run_locally(jobs[-1:], 1, 600, cache.memo)
    if not isinstance(real, Product):
        raise SystemExit(real.message)
    plan = json.loads(real.plan)
    for number, job in enumerate(jobs):
        plan["coverage"]["samples"] = number
        cubin, text = real.cubin + number.to_bytes(8), json.dumps(plan, separators=(",", ":"))
        cache.add(job, real._replace(cubin=cubin, plan=text.encode()))


def unchanged(counts: list[int], scratch: Path) -> None:
    rows = []
    for count in counts:
        path, spec = copy_spec("rmsnorm", scratch / f"unchanged-{count}")
        spec["targets"] = "sm_90a"
        spec["matrix"]["hidden"] = [2048 + 8 * step for step in range(-(-count // 8))]
        spec["matrix"]["early_weight"] = [False]
        path.write_text(yaml.safe_dump(spec, sort_keys=False))
        fill_cache(path)
        first = run_build(path, python=("-X", "importtime"))
        runs = [run_build(path) for _ in range(REPEATS)]
        if not all(", 0 to compile" in run.stderr for run in [first, *runs]):
            raise SystemExit("The builder was edited while it was being measured.")
        variants, seconds = len(jobs_of(path)), statistics.median(run.seconds for run in runs)
        cpu = statistics.median(run.cpu_seconds for run in runs)
        figures = [f"{seconds:.2f}", f"{cpu:.2f}", f"{1000 * seconds / variants:.2f}"]
        rows.append([variants, *figures, "yes" if " cutlass" in first.stderr else "no"])
    print(f"\nA build with nothing changed (synthetic cache, median of {REPEATS})")
    print(format_table(["variants", "seconds", "CPU s", "ms a variant", "imports the DSL"], rows))


def bare_loop(spec: Path) -> None:
    """Prints the seconds in `cute.compile` alone, without imports, constructors or arguments."""
    from cutlass import cute

    from builder._compile.arguments import StandIns
    from builder._compile.device_queries import DeviceAnswers
    from builder._compile.objects import find_object, realise

    jobs, seconds = jobs_of(spec), 0.0
    DeviceAnswers(jobs[0].target, jobs[0].device).install()
    for job in jobs:
        recipe, folder = job.recipe, job.folder
        entry = find_object(recipe.entry, folder)(**realise(recipe.init, folder))
        bound = StandIns(recipe.signature, folder).bind(entry, job.kernel, recipe.bindings)
        options = " ".join(["--gpu-arch", str(job.target), *job.options])
        start = time.perf_counter()
        cute.compile(entry, *bound.args, **bound.kwargs, options=options)
        seconds += time.perf_counter() - start
    print(seconds)


def cold(count: int, workers: int, scratch: Path) -> None:
    rows = []
    for kernel in GRIDS:
        spec = sampled_spec(kernel, count, scratch / f"cold-{kernel.split()[-1]}")
        jobs, start = jobs_of(spec), time.perf_counter()
        loop = subprocess.run(
            [sys.executable, "-W", "ignore", "-m", "benchmarks.build", "--bare", str(spec)],
            cwd=ROOT,
            env=worker_environment(jobs[0], str(scratch)),
            capture_output=True,
            text=True,
        )
        if loop.returncode:
            raise SystemExit(loop.stderr)
        bare = [float(loop.stdout.split()[-1]), time.perf_counter() - start]
        run = run_build(spec, "-j", str(workers), watch=True)
        times = [f"{seconds:.1f}" for seconds in (*bare, run.seconds)]
        ratios = [f"{run.seconds / (seconds / workers):.2f}" for seconds in bare]
        rows.append([kernel, len(jobs), *times, *ratios, f"{max(run.resident_mib):.0f}"])
    print(f"\nA cold build on N = {workers} cores, lift and check included")
    print("loop: time inside cute.compile; script: that loop's whole process, with its imports")
    header = "kernel,variants,loop s,script s,build s,build/(loop/N),build/(script/N),peak MiB"
    print(format_table(header.split(","), rows))


def memory(count: int, workers: int, scratch: Path) -> None:
    spec = sampled_spec("rmsnorm", count, scratch / "memory")
    run = run_build(spec, "-j", str(workers), watch=True)
    step = -(-len(run.resident_mib) // 5)
    peaks = [max(run.resident_mib[i : i + step]) for i in range(0, len(run.resident_mib), step)]
    print(f"\n{len(jobs_of(spec))} rmsnorm variants on {workers} workers in {run.seconds:.0f} s")
    print("peak MiB of all processes, in each fifth of it:", *(f"{peak:.0f}" for peak in peaks))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", help=f"any of {', '.join(MODES)} (all)")
    parser.add_argument("-j", type=int, default=min(default_workers(), 4), help="workers")
    parser.add_argument("--count", type=int, help="variants, for a short trial")
    parser.add_argument("--bare", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.bare:
        return bare_loop(args.bare)
    if unknown := set(args.modes) - set(MODES):
        parser.error(f"expected {', '.join(MODES)}, got {', '.join(unknown)}")
    modes = args.modes or MODES
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "unchanged" in modes:
            unchanged([args.count] if args.count else [1000, 10_000], scratch)
        if "cold" in modes:
            cold(args.count or 100, args.j, scratch)
        if "memory" in modes:
            memory(args.count or 500, args.j, scratch)
    return None


if __name__ == "__main__":
    main()
