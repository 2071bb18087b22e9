"""The tile that the cost model chooses for `gemm`, beside every other that the kernel can run.

    python benchmarks/gemm_tiles.py M,N,K... [--bundles FOLDER] [--json FILE]

A size takes a few seconds. The times in specs/gemm/flexible/cost.py are fitted to these.
"""

import argparse
import dataclasses
import itertools
import json
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import runtime
from benchmarks import gemm_cases as cases
from benchmarks.gpu_timing import random
from benchmarks.results import OURS, Result

FIELDS = ("groups", "slabs", "swapped", "high", "wide", "parts", "folds", "holds")
SHARERS = [(1, 1), (2, 1), (1, 2), (4, 1), (2, 2), (1, 4)]


def tiles(m: int, n: int) -> Iterator[dict[str, int]]:
    """Those that give a quarter of the SMs a block, and that split K only within one wave."""
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    choices = (1, 2), range(1, 17), (1, 0), SHARERS, (1, 2, 3, 4, 8), (1, 2), (0, 1)
    for groups, slabs, swapped, (high, wide), parts, folds, holds in itertools.product(*choices):
        rows, columns = (16 * slabs, 64 * groups * folds)[:: 1 if swapped else -1]
        blocks = -(-m // (rows * high)) * -(-n // (columns * wide)) * high * wide * parts
        enough, too_many = parts == 8 or 4 * blocks >= sm_count, parts > 1 and blocks > 2 * sm_count
        if rows * high < m + 128 and enough and not too_many:
            values = groups, slabs, swapped, high, wide, parts, folds, holds
            yield dict(zip(FIELDS, values, strict=True))


def measure(gemm: runtime.Kernel, forced: runtime.Kernel, m: int, n: int, k: int) -> Result:
    a, weights, out = random(m, k), cases.rotating_weights(n, k), random(m, n)
    calls: dict[str, cases.Call] = {OURS: gemm, cases.PEER: cases.cublas}
    for tile in tiles(m, n):
        given: dict[str, Any] = tile
        if forced.supports(a, weights[0], out, **given):
            calls[" ".join(f"{name}={value}" for name, value in tile.items())] = partial(
                forced, **given
            )
    return cases.compared("gemm", calls, a, weights, out, rounds=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="+", type=lambda text: tuple(map(int, text.split(","))))
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--json", type=Path, help="write every time here")
    args = parser.parse_args()
    gemm = runtime.load(args.bundles / "default")["gemm"]
    forced = runtime.load(args.bundles / "forced_gemm")["forced_gemm"].select(result="rounded")
    results = []
    for sizes in args.sizes:
        results.append(result := measure(gemm, forced, *sizes))
        times = result.microseconds
        print(f"{sizes}: cuBLAS {times[cases.PEER]:.2f} µs, the cost model {times[OURS]:.2f}")
        for tile in sorted(times.keys() - {OURS, cases.PEER}, key=times.__getitem__)[:3]:
            print(f"  {times[tile]:8.2f}  {tile}")
    if args.json:
        args.json.write_text(json.dumps(results, default=dataclasses.asdict))


if __name__ == "__main__":
    main()
