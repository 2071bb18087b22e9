"""Puts a bundle into a folder, so that readers always find the old one or the whole new one."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from runtime import BundleError
from runtime._errors import UsageError
from runtime._formats.store import MANIFEST, MAX_CUBIN_BYTES, content_hash, read_file

from .._files import sync_folder, write_atomically, write_together
from .contents import Contents
from .ownership import is_damaged_manifest, is_manifest
from .rehearsal import rehearse

HISTORY = "previous"  # manifests that were replaced, and that a server may still have open


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one writer at a time into a bundle's folder. The lock ends with its process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # Some network file systems lock no folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def check_destination(folder: Path) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"--out {folder}: expected a folder, found a file.")
    if not os.path.lexists(manifest := folder / MANIFEST):
        return
    if manifest.is_file():
        content = manifest.read_bytes()
        if is_manifest(content) or is_damaged_manifest(content, folder):
            return
    raise UsageError(
        f"--out {folder}: its {MANIFEST} is not a bundle's, and is left as it is. Choose another "
        "folder, or delete that file if you do not need it."
    )


def _is_whole(path: Path) -> bool:
    try:
        return content_hash(read_file(path, MAX_CUBIN_BYTES)) == path.stem
    except (OSError, BundleError):
        return False


def _retire(manifest: Path) -> None:
    """A hard link keeps the very file that servers on other machines hold their lock on."""
    history = manifest.parent / HISTORY
    history.mkdir(exist_ok=True)
    numbers = [int(path.stem) for path in history.glob("*.json") if path.stem.isdecimal()]
    copy = history / f"{max(numbers, default=0) + 1}.json"
    try:
        os.link(manifest.resolve(), copy)
    except OSError:
        write_atomically(copy, manifest.read_bytes())


def publish(folder: Path, compose: Callable[[], Contents]) -> Contents:
    """`compose` runs under the folder's lock, so it may build on the bundle that is there."""
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        contents = compose()
        files = contents.files()
        encoded = files.pop(MANIFEST)()  # It may be refused, so nothing is written before it.
        missing = {name for name in files if not _is_whole(folder / name)}
        check_destination(folder)  # The lock may have taken long.
        manifest = folder / MANIFEST
        old = manifest.read_bytes() if manifest.exists() else b""
        if old == encoded and not missing:
            return contents
        rehearse(folder, encoded, files, missing)
        # Indexes go first. If the build is killed, they show `prune` which cubins are ours.
        in_order = sorted(missing, key=lambda name: not name.startswith("index/"))
        write_together({folder / name: files[name] for name in in_order})
        for parent in {(folder / name).parent for name in missing}:
            sync_folder(parent)
        if old == encoded:
            return contents
        if is_manifest(old):
            _retire(manifest)
        write_atomically(manifest, encoded)
        sync_folder(folder)
    return contents
