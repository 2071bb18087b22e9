"""Measures a serving environment beside those that have the DSL. It downloads, and needs no GPU.

    python benchmarks/size.py dist/cubinet-*.whl dist/cubinet_kernels-*.whl

Each is a new virtual environment with no pip, filled by `pip install`. A size is the sum of the
files' lengths, byte code included. None counts the interpreter, the driver or torch.
"""

import argparse
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

DSL = "nvidia-cutlass-dsl>=4.9,<4.10"
LIMIT = 0.1


def size_of(folder: Path) -> int:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files)


def measure(title: str, requirements: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin/python")]
        alone = os.environ | {"PYTHONPATH": ""}  # pip would skip what it finds there.
        if subprocess.run([*pip, "install", "--quiet", *requirements], env=alone).returncode:
            sys.exit(f"error: pip could not install {' '.join(requirements)}")
        total = size_of(folder)
        print(f"{title}: {total / 1e6:.1f} MB")
        packages = [str(path) for path in folder.glob("lib/*/site-packages")]
        for found in sorted(importlib.metadata.distributions(path=packages), key=lambda d: d.name):
            size = sum(Path(file.locate()).stat().st_size for file in found.files or ())
            print(f"{size / 1e6:10.1f} MB  {found.name} {found.version}")
        return total


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cubinet", help="Cubinet's own wheel")
    parser.add_argument("bundles", nargs="+", help="the bundle's wheels")
    args = parser.parse_args()
    print(f"Python {platform.python_version()} on {platform.machine()}")
    serving = measure("Serving", [args.cubinet, *args.bundles])
    dsl = measure("The DSL alone", [DSL])
    building = measure("Building", [f"{args.cubinet}[build]"])
    print(f"Serving is {serving / dsl:.3f} of the DSL alone, {serving / building:.3f} of building.")
    return int(serving / dsl >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
