"""A whole model from one bundle, beside transformers under torch.compile in a CUDA graph.

    python benchmarks/model.py [--parts logits profile start steps] [--models FILE ...]

The weights are random. The search for the peer's best settings takes most of the time: give it
fewer for a quick look.
"""

import argparse
import itertools
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import runtime  # noqa: E402
from benchmarks import model_peer, model_start, model_steps, model_trials  # noqa: E402
from benchmarks.workers import JOBS  # noqa: E402
from examples.decode.config import InputError, read_config  # noqa: E402
from examples.decode.weights import assemble, random_source  # noqa: E402

LOGIT_STEPS = 64
LEAST_SPEED_UP, MOST_OVER_THE_FLOOR = 1.15, 1.4
PARTS = ["logits", "profile", "start", "steps"]


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


class Study:
    def __init__(self, path: Path, args: argparse.Namespace) -> None:
        self.path, self.args, self.config = path, args, read_config(path)
        self.bundle, self.weights = (
            runtime.load(args.bundle),
            assemble(self.config, random_source("cuda")),
        )
        self.ours = self.bundle, self.config, self.weights

    def logits(self) -> None:
        print(f"Error of the logits of {LOGIT_STEPS} steps, relative to transformers in f32")
        model = model_peer.transformers_model(self.path, self.config, self.weights)
        for context in self.args.contexts:
            text = torch.randint(self.config.vocabulary, (1, context - 1 + LOGIT_STEPS)).cuda()
            exact = model_peer.f32_logits(model, text, LOGIT_STEPS)
            ours, theirs = (
                model_steps.relative_error(logits, exact)
                for logits in (
                    model_steps.our_logits(*self.ours, text, LOGIT_STEPS),
                    model_peer.decoded_logits(model, text, LOGIT_STEPS),
                )
            )
            met = verdict(ours <= theirs)
            print(f"  context {context}: ours {ours:.4f}, its own {theirs:.4f}: {met}")

    def profile(self) -> None:
        rows, context = min(self.args.batches), min(self.args.contexts)
        replay = model_steps.our_replay(*self.ours, rows, context)
        step, bandwidth = model_steps.step_microseconds(replay), model_steps.copy_bandwidth()
        floor = model_steps.bytes_read(self.weights) / bandwidth
        print(
            f"Batch {rows}, context {context}: a step takes {step:.0f} us, and reading the weights "
            f"at {bandwidth / 1e6:.2f} TB/s {floor:.0f} us. That is {step / floor:.3f} times: "
            f"{verdict(step <= MOST_OVER_THE_FLOOR * floor)}"
        )
        spans = model_steps.profile_of(replay)
        strangers = model_steps.strangers(spans, self.bundle)
        print(f"Of a step's {len(spans)} kernels, these are not ours: {sorted(strangers)}")
        print("Against the end of the kernel before it, in us, each")
        for name, cost, lead in model_steps.chain_costs(spans, self.config.layers):
            print(f"  {name:18}ends {cost:7.2f} later, and starts {lead:7.2f} earlier")


def report_start(path: Path, args: argparse.Namespace) -> None:
    print("Seconds from starting a process to its first token")
    print(f"  ours: {model_start.our_start(args.bundle.resolve(), path.resolve()):.1f}")
    if not args.no_peer:
        starts = model_start.peer_starts(path.resolve(), args.attention[0])
        for caches, (eager, compiled) in zip(("cold", "warm"), starts, strict=True):
            print(
                f"  the peer, {caches}: {eager:.1f}, and {compiled:.1f} to its first compiled step"
            )


def report_steps(args: argparse.Namespace) -> None:
    print("\nMicroseconds for a step")
    choices = itertools.product(args.models, args.contexts, args.batches)
    sizes = [model_trials.Size(model, rows, context) for model, context, rows in choices]
    times = {}
    for size in sizes:
        times[size] = model_trials.our_step(args.bundle, size)
        print(f"  {size}; ours: {times[size]:.0f}")
        model_steps.release_memory()
    if args.no_peer:
        return
    outcomes = model_trials.tune_peer(args.jobs, sizes, args.attention, args.modes)
    for size, stock, joined, failures in outcomes:
        ours = times[size]
        met = verdict(stock / ours >= LEAST_SPEED_UP)
        print(
            f"  {size}: ours {ours:.0f}; the peer {stock:.0f}, {stock / ours:.3f} times: "
            f"{f'not judged, since {failures} of its trials failed' if failures else met}; "
            f"with joined projections {joined:.0f}, {joined / ours:.3f} times"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", type=Path, default=ROOT / "build/gpu/default")
    models = sorted((ROOT / "examples/decode").glob("*.json"))
    parser.add_argument("--models", nargs="+", type=Path, default=models, help="config files")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--no-peer", action="store_true", help="compile nothing: time only ours")
    parser.add_argument("-j", "--jobs", type=int, default=JOBS, help="peers to compile at once")
    for name, choices, default in (
        ("parts", PARTS, 4),
        ("attention", ["cudnn", "flex", "packed", "sdpa"], 3),
        ("modes", ["default", "max-autotune"], 2),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices[:default])
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for path in args.models:
        print(f"\n{path.stem}")
        for part in (Study.logits, Study.profile):
            if part.__name__ in args.parts:
                part(Study(path, args))
                model_steps.release_memory()
        if "start" in args.parts:
            report_start(path, args)
    if "steps" in args.parts:
        report_steps(args)


if __name__ == "__main__":
    try:
        main()
    except (InputError, runtime.Error) as error:
        sys.exit(f"error: {error}")
