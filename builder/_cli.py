"""The command line. Exit status: 0 fine, 1 the work failed, 2 wrong usage or a bad spec."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

import runtime

from ._build.toolchain import INSTALL_HINT
from ._errors import BuildError

COMMANDS = (
    "build",
    "check",
    "init",
    "kernels",
    "pack",
    "diff",
    "merge",
    "prune",
    "tuning",
    "schema",
)
_BUILD_EXTRA = ("yaml", "elftools", "llvmlite", "packaging", "tqdm")
_INTERRUPTED = 130


def _parser(arguments: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m builder", description="Compiles CuTe DSL kernels ahead of time, with no GPU."
    )
    parser.add_argument("--version", action="version", version=f"cubinet {runtime.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    # Importing only the command in hand keeps an unchanged build quick.
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        module = importlib.import_module(f"._commands.{name}", __package__)
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def _fail(message: object, status: int = 1) -> int:
    print(f"error: {message}", file=sys.stderr)
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        args = _parser(arguments).parse_args(arguments)
        status = int(args.run(args))
        sys.stdout.flush()
        return status
    except BuildError as error:
        return _fail(error, error.exit_status)
    except runtime.Error as error:
        return _fail(error)
    except ModuleNotFoundError as error:
        if error.name not in _BUILD_EXTRA:
            raise
        return _fail(f"The builder needs the module {error.name}. {INSTALL_HINT}")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}. No bundle was changed.")
    except KeyboardInterrupt:
        compiling = bool({"build", "kernels"}.intersection(arguments[:1]))
        note = " Finished variants are in the cache." if compiling else ""
        return _fail(f"Interrupted.{note}", _INTERRUPTED)
