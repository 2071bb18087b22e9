"""The builder's commands, one to a module."""

import importlib
import signal
from collections.abc import Sequence
from types import ModuleType

from runtime import __version__
from runtime._console import CommandGroup, run_command

from .._errors import missing_extra

_SUMMARIES = {
    "build": "Compile specs into a bundle, with no GPU.",
    "capture": "Run a program, and write a spec for each of its CuTe DSL compiles.",
    "check": "Validate specs and list their variants, compiling nothing.",
    "init": "Write a starter spec and kernel that build as they are.",
    "kernels": "Build Cubinet's own kernels, and pack them as the wheel cubinet_kernels.",
    "pack": "Pack a bundle, or a part of it, as a wheel, an OCI image or a tar archive.",
    "diff": "Show what changed between two bundles.",
    "merge": "Join the shards of `build --shard` into one bundle.",
    "prune": "Delete the files of earlier builds from a bundle's folder.",
    "tuning": "Ship a tuning table inside a bundle, and drop the variants that never win.",
    "schema": "Print a JSON Schema of specs, for editors.",
}


def _load(name: str) -> ModuleType:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it clears up, as on Ctrl-C
    try:
        return importlib.import_module(f".{name}", __name__)
    except ModuleNotFoundError as error:
        raise missing_extra("build", f"`{name}` needs the module {error.name}") from None


COMMANDS = CommandGroup(_SUMMARIES, _load)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("python -m builder", __version__, [COMMANDS], arguments)
