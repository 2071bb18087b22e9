"""The `capture` command."""

import argparse
import os
import signal
import subprocess
from pathlib import Path

from runtime._console import add_command, command_of, counted, say
from runtime._errors import UsageError
from runtime._formats.targets import known_target
from runtime._jit.startup import Mode, environment_for

from .._capture.folder import write_specs

_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the specs")
    parser.add_argument("--target", help="trace for this target, and not for the GPU that is here")
    add_command(parser)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def _run_program(command: list[str], environment: dict[str, str]) -> int:
    def forward(number: int, _: object) -> None:
        # A terminal has already sent its signals to the program too.
        if number in _FORWARDED or not _is_in_foreground():
            program.send_signal(number)

    with subprocess.Popen(command, env=environment, close_fds=False) as program:
        for number in (*_FORWARDED, *_FROM_THE_TERMINAL):
            signal.signal(number, forward)
        return program.wait()


def run(args: argparse.Namespace) -> int:
    command, environment = command_of(args), dict(os.environ)
    if args.target:
        try:
            environment["CUTE_DSL_ARCH"] = str(known_target(args.target))
        except ValueError as error:
            raise UsageError(f"--target: {error}") from None
    status = _run_program(command, environment | environment_for(Mode(str(args.out.absolute()))))
    names, refusals = write_specs(args.out)
    for line in refusals:
        say(f"not captured: {line}")
    say(f"captured {counted(len(names), 'compile')} in {args.out}")
    if status < 0:  # It ends as the program did.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status
