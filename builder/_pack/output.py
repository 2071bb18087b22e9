"""Puts a pack in its place whole, and only over an earlier pack."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from runtime._errors import UsageError
from runtime._formats.store import Store

from .._files import PARTIAL_SUFFIX, sync_folder

_STAGE = re.compile(rf"\.cubinet-[0-9a-f]{{16}}\{PARTIAL_SUFFIX}")


class Format(Protocol):
    """Making one checks the options, and that `path` holds nothing of the user's."""

    path: Path
    details: dict[str, Any]  # for the report

    def write(self, store: Store, staged: Path) -> None: ...


def check_replaceable(path: Path, what: str, is_ours: Callable[[Path], bool]) -> None:
    if not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path))):
        return
    raise UsageError(
        f"--out {path}: it exists, is not {what} that `pack` wrote, and is left as it is. "
        "Choose another path."
    )


def check_parents(path: Path) -> None:
    parent = next(parent for parent in path.resolve().parents if parent.exists())
    if not parent.is_dir():
        raise UsageError(f"--out {path}: expected {parent} to be a folder, found a file.")


def files_under(path: Path) -> list[Path]:
    return sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sweep(folder: Path) -> None:
    """Removes the stages of packs that were killed. A living pack holds a lock on its own."""
    with contextlib.suppress(OSError):
        for name in filter(_STAGE.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError), _opened(folder / name) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder / name)


@contextlib.contextmanager
def _stage_in(folder: Path) -> Iterator[Path]:
    while True:  # Another pack may sweep it away before it is locked.
        (stage := folder / f".cubinet-{secrets.token_hex(8)}{PARTIAL_SUFFIX}").mkdir()
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, stage, ignore_errors=True)
            with contextlib.suppress(OSError):  # Some network file systems lock no folder.
                fcntl.flock(stack.enter_context(_opened(stage)), fcntl.LOCK_EX)
            if stage.is_dir():
                yield stage
                return


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Path]:
    """A free path on the same file system, so that a rename can finish the work."""
    real = path.resolve()
    folders = [folder for folder in (real, *real.parents) if folder.is_dir()]
    for folder in folders:  # Any of them may once have been the nearest.
        _sweep(folder)
    try:
        with _stage_in(folders[0]) as stage:
            yield stage / "pack"
    except OSError as error:
        error.filename = str(path)
        raise


def install(staged: Path, path: Path, last: str) -> None:
    """In a folder that exists, the file `last` switches from the old files to the new."""
    path = path.resolve()
    new = files_under(staged)
    for file in new:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
    if not path.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.replace(path)
        sync_folder(path.parent)
        return
    old = {file for file in files_under(path) if not is_partial(file.relative_to(path))}
    for file in sorted(new, key=lambda file: file.name == last):
        place = path / file.relative_to(staged)
        place.parent.mkdir(parents=True, exist_ok=True)
        file.replace(place)
        old.discard(place)
    sync_folder(path)
    for file in old:
        file.unlink()


def is_partial(relative: Path) -> bool:
    return relative.parts[0].startswith(".") and relative.parts[0].endswith(PARTIAL_SUFFIX)
