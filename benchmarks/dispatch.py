"""What a large, synthetic bundle costs: opening it, and choosing among its variants.

python benchmarks/dispatch.py [--bundles build/gpu] [--tables]
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
import timeit
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import runtime
from benchmarks.gpu_timing import random
from benchmarks.synthetic import HIDDEN, TUNED_GPU, write_synthetic, write_table
from benchmarks.timing import Batch, batch_of, microseconds_per_call, verdict
from builder._commands import main as builder

VARIANTS = 1000
CALLS = 250
TABLES = (1000, 10_000, 100_000)
RECORDED_CALLS = 100
SHAPES = {
    "10 variants": (1, 10),
    "1 kernel of 25,000": (1, 25_000),
    "250 kernels of 100": (250, 100),
}


def measure_opening(source: Path, scratch: Path, rounds: int) -> None:
    x, weight, out = random(7, HIDDEN), random(HIDDEN), random(7, HIDDEN)

    def opener(name: str) -> Batch:
        folder = write_synthetic(source, scratch / name, *SHAPES[name])
        return lambda: runtime.load(folder)["k0"](x, weight, out)

    cases = {name: opener(name) for name in SHAPES}
    times = microseconds_per_call(cases, 1, rounds, torch.cuda.synchronize)
    print("\nOpening a bundle and calling one kernel, whose module is already loaded (µs)")
    smallest, *larger = times
    print(f"  {smallest:20} {times[smallest]:8.0f}")
    for name in larger:
        print(f"  {name:20} {times[name]:8.0f}  ratio {verdict(times[name] / times[smallest], 2)}")


def measure_choosing(source: Path, scratch: Path, rounds: int) -> None:
    x, weight, out = random(VARIANTS, HIDDEN), random(HIDDEN), random(VARIANTS, HIDDEN)
    sizes = Random(0).sample(range(1, VARIANTS + 1), VARIANTS)
    calls = [(x[:rows], weight, out[:rows]) for rows in sizes]

    def taking_turns(variants: int) -> Batch:
        """Four batches go through every size, and so through every variant."""
        folder = scratch / f"choice of {variants}"
        kernel = runtime.load(write_synthetic(source, folder, 1, variants, VARIANTS // variants))[
            "k0"
        ]
        batches = [batch_of(kernel, calls[i : i + CALLS]) for i in range(0, VARIANTS, CALLS)]
        for batch in batches * 2:
            batch()

        def next_batch() -> None:
            batches.append(batches.pop(0))
            batches[0]()

        return next_batch

    cases = {"one": taking_turns(1), "many": taking_turns(VARIANTS)}
    times = microseconds_per_call(cases, CALLS, 8 * rounds, torch.cuda.synchronize)
    print("\nA call whose size differs from the last one's, in random order (µs)")
    print(f"  1 variant      {times['one']:.3f}\n  {VARIANTS:,} variants {times['many']:.3f}")
    print(f"  difference     {verdict(times['many'] - times['one'], 0.15)}")


def _run_builder(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if status := builder(list(map(str, arguments))):
            sys.exit(status)


def _table_seconds(source: Path, folder: Path, entries: int, calls: Path) -> list[float]:
    table, tuned = write_table(source, folder / "table.json", entries), folder / "tuned"
    _run_builder("tuning", source, table, "--out", tuned)
    sizes = iter(range(777, 1000))

    def decide(kernel: runtime.Kernel) -> None:
        shapes = ((rows := next(sizes), HIDDEN), (HIDDEN,), (rows, HIDDEN))
        tensors = (runtime.Tensor(n << 40, "bf16", shape) for n, shape in enumerate(shapes, 1))
        kernel.explain(*tensors, device=runtime.Device("sm_90", name=TUNED_GPU))

    decide(loaded := runtime.load(tuned)["rmsnorm"])
    pack = ("pack", tuned, "--calls", calls, "--format=tar", "--out", folder / "subset.tar")
    cases = (
        lambda: decide(runtime.load(tuned)["rmsnorm"]),
        lambda: decide(runtime.load(source, tuning=table)["rmsnorm"]),
        lambda: decide(loaded),
        lambda: _run_builder(*pack, "--target=sm_90a"),
    )
    return [
        min(timeit.repeat(case, "gc.enable()", time.process_time, repeat=3, number=1))
        for case in cases
    ]


def measure_tables(source: Path, scratch: Path) -> None:
    """`explain` decides as a call does, and needs no GPU."""
    with (calls := scratch / "calls.jsonl").open("w") as file:
        for rows in Random(0).sample(range(1, TABLES[0]), RECORDED_CALLS):
            shapes = {"x": [rows, HIDDEN], "weight": [HIDDEN], "out": [rows, HIDDEN]}
            args = {name: {"dtype": "bf16", "shape": shape} for name, shape in shapes.items()}
            print(json.dumps({"kernel": "rmsnorm", "args": args}), file=file)
    print("\nWith a tuning table (CPU ms). The first two columns are `load` and a first call.")
    columns = ("entries", "shipped", "tuning=", "a new size", "pack --calls")
    print("".join(f"{title:>14}" for title in columns))
    for entries in TABLES:
        (folder := scratch / f"table of {entries}").mkdir()
        times = _table_seconds(source, folder, entries, calls)
        print(f"{entries:14,}" + "".join(f"{seconds * 1000:14.1f}" for seconds in times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--tables", action="store_true", help="only the part that needs no GPU")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not args.tables:
            print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
            for measure in (measure_opening, measure_choosing):
                measure(args.bundles / "shipped", Path(scratch), args.rounds)
        measure_tables(args.bundles / "shipped", Path(scratch))


if __name__ == "__main__":
    main()
