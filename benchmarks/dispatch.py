"""What a large, synthetic bundle costs: opening it, and choosing among its variants.

python benchmarks/dispatch.py [--bundles build/gpu]
"""

import argparse
import random
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import runtime
from benchmarks.synthetic import HIDDEN, write_synthetic
from benchmarks.timing import Batch, batch_of, microseconds_per_call, verdict

VARIANTS = 1000
CALLS = 250
SHAPES = {
    "10 variants": (1, 10),
    "1 kernel of 25,000": (1, 25_000),
    "250 kernels of 100": (250, 100),
}


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def measure_opening(source: Path, scratch: Path, rounds: int) -> None:
    x, weight, out = _random(7, HIDDEN), _random(HIDDEN), _random(7, HIDDEN)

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
    x, weight, out = _random(VARIANTS, HIDDEN), _random(HIDDEN), _random(VARIANTS, HIDDEN)
    sizes = random.Random(0).sample(range(1, VARIANTS + 1), VARIANTS)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--rounds", type=int, default=101)
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        for measure in (measure_opening, measure_choosing):
            measure(args.bundles / "shipped", Path(scratch), args.rounds)


if __name__ == "__main__":
    main()
