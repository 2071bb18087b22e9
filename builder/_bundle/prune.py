"""Deletes the files of bundles that have been replaced, sparing those that a server still uses."""

from pathlib import Path
from typing import NamedTuple

from runtime import BundleError
from runtime._formats.family import bundle_files
from runtime._formats.store import (
    MANIFEST,
    SUFFIXES,
    Store,
    has_unknown_reader,
    is_in_use,
    open_store,
)

from .._errors import BuildError
from .._files import PARTIAL_FILE
from .ownership import is_manifest, own_files
from .publish import HISTORY, locked


class Pruned(NamedTuple):
    files: int
    bytes: int
    kept_manifests: int


def history_of(folder: Path) -> list[Path]:
    """The manifests that were replaced, the latest first."""
    numbered = [path for path in (folder / HISTORY).glob("*.json") if path.stem.isdecimal()]
    ours = [path for path in numbered if path.is_file() and is_manifest(path.read_bytes())]
    return sorted(ours, key=lambda path: -int(path.stem))


def _spared(store: Store, history: list[Path], keep: int) -> dict[Path, set[str]]:
    """The earlier manifests that stay, each with the files that it leads to."""
    spared = {}
    distinct = {store.manifest_bytes}
    for manifest in history:
        content = manifest.read_bytes()
        recent = content not in distinct and len(distinct) <= keep
        distinct.add(content)
        # A build that failed while publishing leaves the current manifest here too.
        in_use = not manifest.samefile(store.roots[0] / MANIFEST) and is_in_use(store, manifest)
        try:
            if recent or in_use:
                spared[manifest] = set(bundle_files(Store(store.roots, content)))
        except BundleError as error:
            if in_use:
                raise BuildError(
                    f"A process has the bundle of {manifest} open, and its files cannot all be "
                    f"found, so nothing was deleted. Prune once that process has ended. {error}"
                ) from None
    return spared


def _partial_files(folder: Path) -> list[Path]:
    parents = [folder, *(folder / name for name in (*SUFFIXES, HISTORY))]
    hidden = (path for parent in parents if not parent.is_symlink() for path in parent.glob(".*"))
    return [path for path in hidden if PARTIAL_FILE.fullmatch(path.name) and path.is_file()]


def prune(folder: Path, keep: int, dry_run: bool = False) -> Pruned:
    """Keeps the bundle, the last `keep` before it, and any that a process has open."""
    folder = open_store(folder).roots[0]
    with locked(folder):
        store, history = open_store(folder), history_of(folder)
        if has_unknown_reader(store, [manifest.read_bytes() for manifest in history]):
            raise BuildError(
                f"A process has a bundle of {folder} open whose manifest is gone, as happens when "
                "a new bundle is copied over the folder. Nothing shows which files it needs, so "
                "nothing was deleted. Prune once that process has ended."
            )
        spared = _spared(store, history, keep)
        needed = set(bundle_files(store)).union(*spared.values())
        doomed = [manifest for manifest in history if manifest not in spared]
        doomed += own_files(store, needed) + _partial_files(folder)
        pruned = Pruned(len(doomed), sum(path.lstat().st_size for path in doomed), len(spared))
        if not dry_run:
            for path in doomed:
                path.unlink()
            for parent in {path.parent for path in doomed}:
                if not parent.is_symlink() and not any(parent.iterdir()):
                    parent.rmdir()
    return pruned
