"""Lists every call that the program can make for a model, with no GPU and no weights."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

import torch

import runtime

from .batch import MOST_ROWS
from .config import Config, InputError, read_config
from .model import PAGE, Model, Rows
from .weights import assemble

HOPPER = runtime.Device("sm_90", sm_count=132)


class Described:
    """A kernel that takes tensors with no memory, and only asks whether a variant fits."""

    def __init__(self, kernel: runtime.Kernel) -> None:
        self.kernel = kernel

    def select(self, **axes: Any) -> "Described":
        return Described(self.kernel.select(**axes))

    def __call__(self, *args: Any, **keywords: Any) -> None:
        addresses: dict[int, int] = {}

        def describe(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            address = addresses.setdefault(id(value), (len(addresses) + 1) << 40)
            return runtime.Tensor(address, value.dtype, value.shape, value.stride())

        placed, named = [*map(describe, args)], {key: describe(x) for key, x in keywords.items()}
        if not self.kernel.supports(*placed, **named, device=HOPPER):
            self.kernel.explain(*placed, **named, device=HOPPER)  # It raises, with the reason.


def record(bundle: runtime.Bundle, config: Config) -> str:
    config = dataclasses.replace(config, layers=1)  # The others make the same calls.
    weights = assemble(config, lambda _, shape: torch.empty(shape, device="meta"))
    model = Model({name: Described(bundle[name]) for name in bundle}, config, weights, 1, PAGE)
    with bundle.record() as recorder:
        for m in range(1, MOST_ROWS + 1):
            rows = Rows(*(model.empty(*shape, dtype=torch.int32) for shape in ([m], [m], [m, 1])))
            model.step(rows, model.empty(m, dtype=torch.float32), model.empty(m, dtype=torch.int64))
    return recorder.dumps()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.decode.record", description=__doc__)
    parser.add_argument("bundle", help="a bundle's folder")
    parser.add_argument("model", type=Path, help="a Hugging Face folder, or a config.json")
    args = parser.parse_args()
    try:
        path = args.model / "config.json" if args.model.is_dir() else args.model
        print(record(runtime.load(args.bundle), read_config(path)), end="")
    except (InputError, runtime.Error) as error:
        sys.exit(f"error: {error}")
