"""Finds and reads the specs that a command names."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from runtime._errors import UsageError

from .._errors import SpecError
from .model import Spec
from .parser import parse_spec
from .yaml_nodes import MAX_FILE_BYTES, read_documents

_SUFFIXES = (".yaml", ".yml")
_ERRORS_TO_SHOW = 20


def _files_in(folder: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen or "pyvenv.cfg" in files:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(files):
            if name.lower().endswith(_SUFFIXES) and not name.startswith("."):
                yield Path(parent, name)


def find_spec_files(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir() and not path.is_file():
            raise UsageError(
                f"{path}: expected a spec file or a folder of them, but there is none."
            )
        found = list(_files_in(path)) if path.is_dir() else [path]
        if not found:
            raise UsageError(
                f"{path}: expected .yaml or .yml specs in this folder, found none. "
                "`cubinet init DIR` writes a first one."
            )
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _read_file(path: Path) -> list[Spec]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(f"{path}:1: cannot read it: {error.strerror}.") from None
    digest = hashlib.sha256(content).hexdigest()
    return [parse_spec(document, digest) for document in read_documents(path, content)]


def load_specs(paths: Sequence[Path]) -> list[Spec]:
    """Every spec, or one error that has the first problem of each bad file."""
    specs: dict[str, Spec] = {}
    problems = []
    for path in find_spec_files(paths):
        try:
            for spec in _read_file(path):
                if (first := specs.setdefault(spec.name, spec)) is not spec:
                    raise spec.location.error(
                        f"duplicate kernel name '{spec.name}'; it is also at "
                        f"{first.location.path}:{first.location.line}. Rename one."
                    )
        except SpecError as error:
            problems.append(str(error))
    if problems:
        raise SpecError("\n".join(problems[:_ERRORS_TO_SHOW]))
    return sorted(specs.values(), key=lambda spec: spec.name)
