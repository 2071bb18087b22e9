"""The command line's main loop, and what its commands share.

Exit status: 0 fine, 1 the work failed, 2 wrong usage or a bad spec.
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TextIO

from ._errors import Error, UsageError

_INTERRUPTED = 130
# All control codes but the tab and the newline, and the marks that reorder or break a line.
_CONTROL_CODES = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"


def visible(text: str) -> str:
    """Spells out what a terminal would obey, as Python does."""
    return re.sub(_CONTROL_CODES, lambda code: ascii(code[0])[1:-1], text)


class _Escaping:
    """Stands for a command's output, so that no message has to remember to escape its input."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(visible(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class CommandGroup(NamedTuple):
    summaries: Mapping[str, str]  # by command
    load: Callable[[str], ModuleType]  # A command's module has `configure(parser)` and `run(args)`.


def _parser(
    program: str, version: str, groups: Sequence[CommandGroup], chosen: Sequence[str]
) -> argparse.ArgumentParser:
    about = "Compiles CuTe DSL kernels ahead of time, and launches them with no compiler."
    parser = argparse.ArgumentParser(program, description=about)
    vars(parser)["color"] = False  # Python 3.14's colours would be spelt out too.
    parser.add_argument("--version", action="version", version=f"cubinet {version}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for group in groups:
        for name, text in group.summaries.items():
            command = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
            if name in chosen:  # The others' imports may be slow, or not installed.
                module = group.load(name)
                command.set_defaults(run=module.run, program=program)
                module.configure(command)
    return parser


def _fail(message: object, status: int = 1) -> int:
    say(f"error: {message}")
    return status


def run_command(
    program: str, version: str, groups: Sequence[CommandGroup], arguments: Sequence[str] | None
) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may be beyond the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    out: Any = _Escaping(sys.stdout)
    errors: Any = _Escaping(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        return _run(program, version, groups, arguments)


def _run(
    program: str, version: str, groups: Sequence[CommandGroup], arguments: Sequence[str]
) -> int:
    try:
        chosen = [word for word in arguments if not word.startswith("-")][:1]
        args = _parser(program, version, groups, chosen).parse_args(arguments)
        if "words" in args and "--" in arguments:  # argparse drops the program's own `--`.
            args.words = arguments[arguments.index("--") + 1 :] or args.words
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: warn(message)
            status = int(args.run(args))
        sys.stdout.flush()
        return status
    except Error as error:
        return _fail(error, 2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(f"{where}{error.strerror or error}. No bundle was changed.")
    except MemoryError:
        return _fail("The host ran out of memory.")
    except KeyboardInterrupt as error:
        return _fail(" ".join(["Interrupted.", *getattr(error, "__notes__", ())]), _INTERRUPTED)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def warn(message: object) -> None:
    say(f"warning: {message}")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=1))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in cells
    )


def positive(text: str) -> int:
    if not (text.isdecimal() and len(text) < 12 and 0 < int(text) < 1 << 31):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, got '{text}'")
    return int(text)


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="extend",
        default=[],
        type=lambda text: text.split(","),
        metavar="NAME",
        help="only these kernels; may be repeated, and may hold * and ?",
    )


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="+", metavar="COMMAND", help="the program, after --")


def command_of(args: argparse.Namespace) -> list[str]:
    import shutil

    if shutil.which(args.words[0]) is None:
        raise UsageError(f"{args.words[0]}: expected a program to run, found none on PATH.")
    return list(args.words)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")
