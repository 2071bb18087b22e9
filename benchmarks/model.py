"""A whole model from one bundle, beside transformers under torch.compile in a CUDA graph.

    python benchmarks/model.py [--parts logits profile steps start] [--models FILE ...]

The weights are random. At each size the peer is compiled with every one of the settings, and the
fastest counts. Those compiles take most of the time: choose fewer for a quick look.
"""

import argparse
import gc
import itertools
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402

import runtime  # noqa: E402
from benchmarks import model_peer, model_start, model_steps  # noqa: E402
from benchmarks.model_peer import Peer, Settings  # noqa: E402
from examples.decode.config import InputError, read_config  # noqa: E402
from examples.decode.weights import assemble, random_source  # noqa: E402

LOGIT_STEPS = 64
LEAST_SPEED_UP, MOST_OVER_THE_FLOOR = 1.15, 1.4
PARTS = ["logits", "profile", "steps", "start"]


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
        choices = itertools.product(args.attention, args.modes, args.scopes)
        self.settings = [] if args.no_peer else [Settings(*choice) for choice in choices]

    def theirs(self) -> Any:
        return model_peer.transformers_model(self.path, self.config, self.weights)

    def logits(self) -> None:
        print(f"Error of the logits of {LOGIT_STEPS} steps, relative to transformers in f32")
        model = self.theirs()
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

    def time_the_peer(self, rows: int, context: int, settings: Settings) -> float:
        peer = Peer(self.theirs(), self.config, rows, context + model_steps.STEPS, settings)
        return model_steps.step_microseconds(model_steps.peer_replay(peer, context))

    def steps(self) -> None:
        print("Microseconds for a step")
        for context, rows in itertools.product(self.args.contexts, self.args.batches):
            ours = model_steps.step_microseconds(model_steps.our_replay(*self.ours, rows, context))
            times = []
            for settings in self.settings:
                release_memory()
                times.append(self.time_the_peer(rows, context, settings))
                print(f"    the peer with {', '.join(settings)}: {times[-1]:.0f}")
            release_memory()
            line = f"  batch {rows}, context {context}: ours {ours:.0f}"
            if times:
                speed_up = min(times) / ours
                line += f", the peer {min(times):.0f}, {speed_up:.3f} times: "
                line += verdict(speed_up >= LEAST_SPEED_UP)
            print(line)

    def start(self) -> None:
        path = self.path.resolve()
        print("Seconds from starting a process to its first token")
        print(f"  ours: {model_start.our_start(self.args.bundle.resolve(), path):.1f}")
        for settings in self.settings[:1]:
            cold, warm = model_start.peer_starts(path, settings)
            print(f"  the peer with {', '.join(settings)}: {cold:.1f} cold, {warm:.1f} warm")


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bundle", type=Path, default=ROOT / "build/gpu/default")
    models = sorted((ROOT / "examples/decode").glob("*.json"))
    parser.add_argument("--models", nargs="+", type=Path, default=models, help="config files")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 64])
    parser.add_argument("--contexts", nargs="+", type=int, default=[128, 4096])
    parser.add_argument("--no-peer", action="store_true", help="compile nothing: time only ours")
    for name, choices, default in (
        ("parts", PARTS, 4),
        ("attention", ["cudnn", "flex", "packed", "sdpa"], 3),
        ("modes", ["default", "max-autotune"], 2),
        ("scopes", ["model", "layer"], 1),
    ):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices[:default])
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    for path in args.models:
        print(f"\n{path.stem} on {torch.cuda.get_device_name()}, with torch {torch.__version__}")
        study = Study(path, args)
        for part in args.parts:
            getattr(study, part)()
            release_memory()
        del study


if __name__ == "__main__":
    try:
        main()
    except (InputError, runtime.Error) as error:
        sys.exit(f"error: {error}")
