"""The `run` command."""

import argparse
import os
import signal

from .._console import add_command, command_of
from .._errors import UsageError
from .._jit.startup import Mode, environment_for


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", help="a bundle that was built from captured specs")
    parser.add_argument("--strict", action="store_true", help="make every miss an error")
    parser.add_argument("--misses", metavar="DIR", help="capture each miss into this folder")
    parser.add_argument("--verify", action="store_true", help="also trace each hit, and compare")
    add_command(parser)


def run(args: argparse.Namespace) -> int:
    if args.strict and args.misses:
        raise UsageError("--misses records what compiles, and --strict lets nothing. Give one.")
    command = command_of(args)
    misses = args.misses and os.path.abspath(args.misses)
    mode = Mode(misses, os.path.abspath(args.bundle), args.strict, args.verify)
    environment = {**os.environ, **environment_for(mode)}
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the program would inherit it
        signal.signal(ignored, signal.SIG_DFL)
    os.execvpe(command[0], command, environment)
