"""The commands that need only the runtime, one to a module."""

import importlib
from collections.abc import Sequence

from .. import __version__
from .._console import CommandGroup, run_command

_SUMMARIES = {
    "inspect": "Show what a bundle holds, or list the installed bundles.",
    "verify": "Check the hash and the form of every file in a bundle.",
    "doctor": "Check the launcher, the driver, each GPU and a bundle, and say what to mend.",
    "covers": "Say whether a bundle takes every call in a file, with no GPU.",
    "run": "Run a program, and answer its CuTe DSL compiles from a bundle.",
    "tune": "Time the variants that differ only in speed, and write a table of the winners.",
}
COMMANDS = CommandGroup(_SUMMARIES, lambda name: importlib.import_module(f".{name}", __name__))


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command("python -m runtime", __version__, [COMMANDS], arguments)
