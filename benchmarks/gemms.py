"""The default build's GEMMs beside cuBLAS and torch, in one run and with a cold L2.

    python benchmarks/gemms.py [--bundle FOLDER] [--json FILE]

It takes about a minute. `scripts/build-gpu-bundles` makes the bundle, where the DSL is.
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
from benchmarks import gemm_cases as cases
from benchmarks.gemm_cases import PEER
from benchmarks.layer_shapes import FITTED, HELD_OUT
from benchmarks.results import Result, judge, spread

MEAN_TARGET, LEAST_TARGET = 1.05, 0.9


def report_each(results: Sequence[Result]) -> None:
    for result in results:
        times = ", ".join(f"{name} {time:.2f}" for name, time in result.microseconds.items())
        speed = result.speed_over(PEER)
        print(f"  {result.kernel:28}{result.sizes!s:28}{speed:6.3f}  µs: {times}")


def report_layers(results: Sequence[Result]) -> None:
    for m in cases.ROWS:
        print(f"  M = {m:<6}{spread([result for result in results if result.sizes[0] == m], PEER)}")
    met = geometric_mean(result.speed_over(PEER) for result in results) >= MEAN_TARGET
    verdict = "met" if met else "MISSED"
    print(f"  All       {spread(results, PEER)}: a mean of {MEAN_TARGET} is {verdict}")
    judge("  Each", results, PEER, LEAST_TARGET)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", type=Path, default=Path("build/gpu/default"))
    parser.add_argument("--json", type=Path, help="write every time here")
    args = parser.parse_args()
    ours, gpu = runtime.load(args.bundle), torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}. Speed over the peer: geometric mean (and the least)")
    torch.manual_seed(0)
    sections = {
        "Layers that the cost model was fitted to": (cases.layers(ours, FITTED), report_layers),
        "Layers that were held out": (cases.layers(ours, HELD_OUT), report_layers),
        "Host time for a call": (cases.on_the_host(ours), report_each),
        "Decoding": (cases.decoding(ours), report_each),
        "Few rows": (cases.few_rows(ours), report_each),
        "Logits": (cases.logits(ours), report_each),
        "SwiGLU": (cases.gated(ours), report_each),
        "Groups": (cases.grouped(ours), report_each),
    }
    found: dict[str, list[Result]] = {}
    for title, (results, report) in sections.items():
        found[title] = list(results)
        print(f"\n{title}")
        report(found[title])
        if args.json:
            args.json.write_text(json.dumps({"gpu": gpu, **found}, default=dataclasses.asdict))


if __name__ == "__main__":
    main()
