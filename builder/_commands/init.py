"""The `init` command."""

import argparse
import os
import shlex
from pathlib import Path

from runtime._errors import UsageError

from .._files import write_atomically

_STARTER = Path(__file__).parent.parent / "_starter"
_FILES = ("scale.yaml", "kernel.py")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="made if it does not exist")


def run(args: argparse.Namespace) -> int:
    folder: Path = args.folder
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder}: expected a folder, found a file.")
    for name in _FILES:
        if os.path.lexists(folder / name):
            raise UsageError(
                f"{folder / name} exists, and is left as it is. Choose another folder."
            )
    for name in _FILES:
        write_atomically(folder / name, (_STARTER / name).read_bytes())
        print(f"wrote {folder / name}")
    print(f"Next: {args.program} build {shlex.quote(str(folder))}")
    return 0
