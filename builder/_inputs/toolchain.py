"""Identifies the compiler and the builder by their bytes, without importing the DSL."""

import hashlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import runtime
from runtime._formats.index import Tool
from runtime._jit.versions import check_version

from .._errors import BuildError, missing_extra
from .hashes import FileHashes

_BUILDER = Path(__file__).parent.parent
_RUNTIME = Path(runtime.__file__).parent
# Kernels, and the library that they import. Each variant lists those that it used as its sources.
_KERNEL_FOLDERS = ("device", "_specs")


class Toolchain(NamedTuple):
    compiler: Tool
    cuda: int
    builder: Tool

    def __str__(self) -> str:
        return (
            f"CuTe DSL {self.compiler.version} cu{self.cuda} ({self.compiler.sha256[:12]}), "
            f"builder {self.builder.version} ({self.builder.sha256[:12]})"
        )


def dsl_folder() -> Path:
    spec = importlib.util.find_spec("cutlass")
    if spec is None or spec.origin is None:
        raise missing_extra("build", "The CuTe DSL (nvidia-cutlass-dsl) is not installed")
    return Path(spec.origin).parent


def toolchain_paths() -> list[str]:
    """The files and folders that `identify` covers."""
    builder = [f"{_BUILDER}/{name}" for name in os.listdir(_BUILDER) if name not in _KERNEL_FOLDERS]
    return [str(dsl_folder()), str(_RUNTIME), *builder]


def _digest(root: Path, files: Iterable[str], hashes: FileHashes) -> str:
    prefix = len(str(root)) + 1
    lines = (f"{file[prefix:]} {hashes.of(file)}\n" for file in sorted(files))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def _files_under(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        found += [f"{parent}/{name}" for name in names if name.endswith(suffixes)]
    return found


def installed_compilers() -> list[int]:
    """By their major CUDA versions, oldest first."""
    files = dsl_folder().glob("_mlir/_mlir_libs/_cutlass_ir.cu*.so")
    found = {int(m[1]) for file in files if (m := re.search(r"\.cu(\d+)\.", file.name))}
    return sorted(found) or [12]  # With none, a worker shows the DSL's own explanation.


def chosen_compiler() -> int:
    """By default the newest, since cu12 comes with every install and cu13 only when asked for."""
    installed = {f"cu{cuda}": cuda for cuda in installed_compilers()}
    name = os.environ.get("CUBINET_COMPILER") or list(installed)[-1]
    if name not in installed:
        version = importlib.metadata.version("nvidia-cutlass-dsl")
        install = f", or run: pip install 'nvidia-cutlass-dsl[cu13]=={version}'"
        raise BuildError(
            f"CUBINET_COMPILER: expected an installed compiler ({' or '.join(installed)}), "
            f"got '{name}'. Change or unset it{install if name == 'cu13' else '.'}"
        )
    return installed[name]


def identify(hashes: FileHashes, cuda: int | None = None) -> Toolchain:
    folder = dsl_folder()
    version = importlib.metadata.version("nvidia-cutlass-dsl")
    check_version(version)
    cuda = cuda or chosen_compiler()
    files = _files_under(folder, (".py", ".so", ".bc"))
    in_use = [file for file in files if not re.search(rf"[._]cu(?!{cuda}\.)\d+\.", file)]
    kernels = tuple(f"{_BUILDER}/{name}/" for name in _KERNEL_FOLDERS)
    builder = [file for file in _files_under(_BUILDER, (".py",)) if not file.startswith(kernels)]
    builder.append(f"{_BUILDER}/device/__init__.py")  # Every worker imports this much of it.
    own = _digest(_BUILDER, builder, hashes)
    own += _digest(_RUNTIME, _files_under(_RUNTIME, (".py",)), hashes)
    return Toolchain(
        Tool(version, _digest(folder, in_use, hashes)),
        cuda,
        Tool(runtime.__version__, hashlib.sha256(own.encode()).hexdigest()),
    )
