"""Deletes the files of bundles that have been replaced, sparing those that a server still uses."""

import fcntl
import re
from pathlib import Path
from typing import NamedTuple

from runtime import BundleError
from runtime._formats.family import bundle_files
from runtime._formats.store import MANIFEST, SUFFIXES, Store, open_store

from .._files import PARTIAL_SUFFIX
from .publish import HISTORY, is_manifest, locked

_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\.(json|cubin)|\.[0-9a-f]{{16}}{PARTIAL_SUFFIX}")


class Pruned(NamedTuple):
    files: int
    bytes: int
    kept_manifests: int


def _is_open(manifest: Path) -> bool:
    with manifest.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            pass
    return False


def prune(folder: Path, keep: int, dry_run: bool = False) -> Pruned:
    """Keeps the bundle, the last `keep` before it, and any that a process has open."""
    folder = open_store(folder).roots[0]
    with locked(folder):
        store = open_store(folder)
        needed = set(bundle_files(store))
        history = [path for path in (folder / HISTORY).glob("*.json") if path.stem.isdecimal()]
        history.sort(key=lambda path: -int(path.stem))
        doomed, kept = [], 0
        # A build that failed while publishing leaves the current manifest here too.
        distinct = {store.manifest_bytes}
        for manifest in history:
            if not is_manifest(content := manifest.read_bytes()):
                continue
            recent = content not in distinct and len(distinct) <= keep
            distinct.add(content)
            try:
                if recent or (not manifest.samefile(folder / MANIFEST) and _is_open(manifest)):
                    needed.update(bundle_files(Store([folder], content)))
                    kept += 1
                    continue
            except BundleError:
                pass  # It was already unusable.
            doomed.append(manifest)
        for parent in (folder, *(folder / name for name in (*SUFFIXES, HISTORY))):
            for path in sorted(parent.iterdir()) if parent.is_dir() else ():
                ours = _OWN_FILE.fullmatch(path.name) and (parent != folder or path.name[0] == ".")
                if ours and f"{parent.name}/{path.name}" not in needed:
                    doomed.append(path)
        pruned = Pruned(len(doomed), sum(path.lstat().st_size for path in doomed), kept)
        if not dry_run:
            for path in doomed:
                path.unlink()
            for name in (*SUFFIXES, HISTORY):
                if (folder / name).is_dir() and not any((folder / name).iterdir()):
                    (folder / name).rmdir()
    return pruned
