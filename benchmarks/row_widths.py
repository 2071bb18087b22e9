"""The default build's row kernels beside `torch.compile`, at narrow, odd and wide widths.

    python -m benchmarks.row_widths [--widths 60,1001] [--dtypes bf16] [-j 12] [--json FILE]

Each case has 256 MiB of rows. Several processes compile the peers at once, and then take turns
to time them.
"""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import runtime
from benchmarks import kernel_cases as cases
from benchmarks.compiled_rows import Compiled
from benchmarks.results import OURS, Result, judge, spread
from benchmarks.workers import JOBS, Workers

PEER = "torch.compile"
# Routers, heads, hidden sizes and vocabularies; and widths just past a power of two, which leave
# the most lanes idle.
WIDTHS = (8, 9, 12, 24, 33, 60, 64, 132, 257, 269, 520, 521, 1001, 1028, 1049, 2880, 4099, 8200)
WIDTHS += (50_257, 262_143)

Case = tuple[str, str, int]  # the kernel, the dtype and the width


def _compile(bundle: Path, case: Case) -> Callable[[], Result]:
    name = case[0].split()[0]
    calls: dict[str, cases.Call] = {
        OURS: runtime.load(bundle)[name],
        PEER: Compiled(name, cases.large_arguments(*case)),
    }
    return partial(cases.beside_a_copy, calls, *case)


def report(results: Sequence[Result]) -> None:
    found = {(result.kernel, result.dtype, result.sizes[1]): result for result in results}
    kernels = [kernel for kernel in cases.ROW_KERNELS if any(key[0] == kernel for key in found)]
    print(f"\nSpeed over {PEER} (and over a copy of as many bytes)")
    print(f"{'':12}" + "".join(f"{kernel:>22}" for kernel in kernels))
    for dtype, width in sorted({key[1:] for key in found}):
        row = [found.get((kernel, dtype, width)) for kernel in kernels]
        cells = [f"{r.speed_over(PEER):.2f} ({r.speed_over('copy'):.2f})" if r else "" for r in row]
        print(f"{dtype:5}{width:7}" + "".join(f"{cell:>22}" for cell in cells))
    print(f"\nThe geometric mean (and the least): {spread(results, PEER)}")
    judge("Any width", results, PEER, 0.95)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", type=Path, default=Path("build/gpu/default"))
    parser.add_argument("--widths", default=",".join(map(str, WIDTHS)))
    parser.add_argument("--dtypes", default="bf16,f32")
    parser.add_argument("-j", "--jobs", type=int, default=JOBS)
    parser.add_argument("--json", type=Path, help="write every time here")
    args = parser.parse_args()
    widths = map(int, args.widths.split(","))
    chosen = list(itertools.product(cases.ROW_KERNELS, args.dtypes.split(","), widths))
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}")
    with Workers(args.jobs) as workers:
        compiled = workers.prepare(partial(_compile, args.bundle), chosen)
        results = [measure() for measure in compiled.values()]
    report(results)
    if args.json:
        args.json.write_text(json.dumps({"gpu": gpu, "large": results}, default=dataclasses.asdict))


if __name__ == "__main__":
    main()
