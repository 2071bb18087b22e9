"""The `kernels` command."""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from runtime._console import add_json, positive

from .._errors import BuildError
from . import build, options, pack

NAME = "cubinet_kernels"
_BUILDER = Path(__file__).parent.parent


def specs_folder() -> Path:
    """setup.py copies specs/ into the package. An editable install runs from the checkout."""
    if (_BUILDER / "_specs").is_dir():
        return _BUILDER / "_specs"
    if (_BUILDER.parent / "setup.py").is_file() and (_BUILDER.parent / "specs").is_dir():
        return _BUILDER.parent / "specs"
    raise BuildError(f"Cubinet's specs are missing from {_BUILDER / '_specs'}. Reinstall cubinet.")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", default="dist", metavar="DIR", help="the wheel's folder (dist)")
    options.add_full(parser)
    options.add_subset(parser)
    parser.add_argument(
        "-j", "--jobs", type=positive, metavar="N", help="workers (one for each core)"
    )
    add_json(parser)


def _parse(command: ModuleType, words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("cubinet kernels")
    command.configure(parser)
    return parser.parse_args(words)


def run(args: argparse.Namespace) -> int:
    targets = [f"--target={target}" for target in args.target]
    with tempfile.TemporaryDirectory(prefix="cubinet-") as bundle:
        building = _parse(build, [str(specs_folder()), f"--out={bundle}", *targets])
        building.only, building.jobs, building.full = args.only, args.jobs, args.full
        building.program = args.program
        packing = _parse(
            pack, [bundle, "--format=wheel", f"--name={NAME}", f"--out={args.out}", *targets]
        )
        packing.json = args.json
        with contextlib.redirect_stdout(io.StringIO()) as table:
            build.run(building)
        # The bundle's own line names a folder that is about to go.
        lines = table.getvalue().splitlines(keepends=True)
        sys.stderr.writelines(line for line in lines if bundle not in line)
        return pack.run(packing)
