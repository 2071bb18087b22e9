"""The row kernels beside quack and eager torch, in one run and with a cold L2.

    python benchmarks/kernels.py [--default] [--rows 1,8,64] [--json FILE] [--plot FILE.svg]

It takes about six minutes. `scripts/build-gpu-bundles` makes our bundle and quack's, on a machine
that has the DSL.
"""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import runtime
from benchmarks import kernel_cases as cases
from benchmarks.kernel_cases import GENERAL, NO_PDL
from benchmarks.results import OURS, Result, judge, spread


def report_rows(title: str, results: Sequence[Result], pairs: Sequence[tuple[str, str]]) -> None:
    print(f"\n{title}: speed as the geometric mean (and the least)")
    print(f"{'':22}" + "".join(f"{f'{ours} / {peer}':>26}" for peer, ours in pairs))
    for kernel in (*cases.ROW_KERNELS, "all"):
        chosen = [result for result in results if kernel in (result.kernel, "all")]
        print(f"{kernel:22}" + "".join(f"{spread(chosen, *pair):>26}" for pair in pairs))


def report(found: dict[str, list[Result]]) -> None:
    large, decode = found["large"], found["decode"]
    common = [("quack", OURS), ("quack", GENERAL)]
    report_rows("256 MiB of rows", large, [*common, ("copy", OURS), ("torch", OURS)])
    report_rows("Decoding", decode, [*common, ("quack", NO_PDL), ("torch", OURS)])
    print()
    judge("Large rows", large, "quack", 0.97)
    ahead = geometric_mean(result.speed_over("quack") for result in large) > 1
    print(f"Large rows, ahead of quack on the geometric mean: {'met' if ahead else 'MISSED'}")
    judge("Decoding", decode, "quack", 1)
    judge("Decoding", decode, "torch", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundles", type=Path, default=Path("build/gpu"))
    parser.add_argument("--default", action="store_true", help="the default build, not --full")
    parser.add_argument(
        "--rows",
        type=lambda text: list(map(int, text.split(","))),
        default=cases.DECODE_ROWS,
        help="the values of M for decoding (1 to 64)",
    )
    parser.add_argument("--json", type=Path, help="write every time here")
    parser.add_argument("--plot", type=Path, help="draw the results here; needs matplotlib")
    args = parser.parse_args()
    ours = runtime.load(args.bundles / ("default" if args.default else "shipped"))
    quack = runtime.load(args.bundles / "quack_rows")
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}")
    torch.manual_seed(0)
    found = {
        "large": list(cases.large_rows(ours, quack)),
        "decode": list(cases.decode_rows(ours, quack, args.rows)),
    }
    report(found)
    if args.json:
        args.json.write_text(json.dumps({"gpu": gpu, **found}, default=dataclasses.asdict))
    if args.plot:
        from benchmarks.kernel_plots import draw

        draw(found, gpu, args.plot)


if __name__ == "__main__":
    main()
