"""The command line. Exit status: 0 fine, 1 the work failed, 2 wrong usage."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from .._errors import Error
from . import covers, doctor, inspect, tune, verify
from .options import UsageError, say

_INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m runtime", description="Examines and tunes bundles, with no compiler."
    )
    parser.add_argument("--version", action="version", version=f"cubinet {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for module in (inspect, verify, doctor, covers, tune):
        name, about = module.__name__.rpartition(".")[2], module.__doc__
        command = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="report as JSON")
    return parser


def _fail(message: object, status: int = 1) -> int:
    say(f"error: {message}")
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            status = int(args.run(args))
        sys.stdout.flush()
        return status
    except Error as error:
        return _fail(error, 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        return _fail(error)
    except MemoryError:
        return _fail("The host ran out of memory.")
    except KeyboardInterrupt:
        return _fail("Interrupted.", _INTERRUPTED)
