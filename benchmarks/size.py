"""Measures a serving environment beside one that has the DSL. It needs no GPU, but downloads both.

    python benchmarks/size.py dist/cubinet-*.whl dist/cubinet_kernels-*.whl

Each is a new virtual environment with no pip, filled by `pip install`. A size is the sum of the
files' lengths, byte code included. Neither counts the interpreter, the driver or torch.
"""

import argparse
import importlib.metadata
import platform
import subprocess
import sys
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

LIMIT = 0.1


def size_of(folder: Path) -> int:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in files)


def measure(title: str, requirements: Sequence[str]) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        venv.create(folder, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", str(folder / "bin/python")]
        if subprocess.run([*pip, "install", "--quiet", *requirements]).returncode:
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
    parser.add_argument("wheels", nargs="+", help="the runtime's wheel and the bundle's")
    parser.add_argument("--dsl", default="nvidia-cutlass-dsl>=4.9,<4.10", help="what to compare")
    args = parser.parse_args()
    print(f"Python {platform.python_version()} on {platform.machine()}")
    ratio = measure("Cubinet and a bundle", args.wheels) / measure("The DSL", [args.dsl])
    print(f"ratio: {ratio:.3f} (the limit is {LIMIT})")
    return int(ratio >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
