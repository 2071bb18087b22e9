"""Finds the bundles that wheels installed, and joins the wheels of one bundle.

A wheel holds one folder, `NAME.cubinet` or `NAME-TARGETS.cubinet`. The dot keeps it from being
imported, and no two wheels share a folder, so each can be installed and removed alone.
"""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _schema as schema
from ._bundle import Bundle
from ._errors import BundleError, did_you_mean, listed
from ._store import MANIFEST, Manifest, Store, content_hash, encode_manifest, file_name, open_store
from ._tuning import TABLE_FORMAT, Table, Winner, read_table

SUFFIX = ".cubinet"
# The table before it was split by target. It gives the order in which to join the shares.
WHOLE_TABLE = "whole-tuning.json"


class ComposedStore(Store):
    """A bundle made from the files of others, and a few of its own that are held in memory."""

    def __init__(self, roots: Sequence[Path], manifest: bytes, own: Mapping[str, bytes]) -> None:
        super().__init__(roots, manifest)
        self._own = own

    def read(self, folder: str, digest: str) -> bytes:
        return self._own.get(file_name(folder, digest)) or super().read(folder, digest)


def normal_name(name: str) -> str:
    """Spellings that pip takes for one name become one."""
    return re.sub(r"[-_.]+", "_", name).lower()


def installed() -> dict[str, list[Path]]:
    """Each installed bundle's folders. As with modules, the first on `sys.path` hides its like."""
    folders: dict[str, Path] = {}
    for entry in sys.path:
        try:
            names = os.listdir(entry or ".")
        except (OSError, TypeError, ValueError):
            continue
        for name in names:
            if name.endswith(SUFFIX) and name != SUFFIX:
                folder = Path(entry, name).absolute()
                # pip can leave an empty folder behind. One that we may not read is an error later.
                if os.path.lexists(folder / MANIFEST) or _is_closed(folder):
                    folders.setdefault(name.removesuffix(SUFFIX), folder)
    bundles: dict[str, list[Path]] = {}
    for stem, folder in sorted(folders.items()):
        bundles.setdefault(stem.partition("-")[0], []).append(folder)
    return bundles


def _is_closed(folder: Path) -> bool:
    return os.path.isdir(folder) and not os.access(folder, os.X_OK)


def narrow_table(content: bytes, keep: Callable[[Winner], bool]) -> bytes | None:
    """The same bytes if every entry stays, so that the digest does; None if none stays."""
    table = read_table(schema.parse_json(content))
    entries = tuple(filter(keep, table.entries))
    if len(entries) == len(table.entries):
        return content
    return schema.to_json(table._replace(entries=entries)) if entries else None


def _join_tables(stores: Sequence[Store]) -> bytes | None:
    winners = {
        schema.to_json(winner): winner
        for store in stores
        if store.manifest.tuning
        for winner in store.parse("tuning", store.manifest.tuning, read_table).entries
    }
    if not winners:
        return None
    for store in stores:
        try:
            whole = (store.roots[0] / WHOLE_TABLE).read_bytes()
            if content := narrow_table(whole, lambda winner: schema.to_json(winner) in winners):
                entries = read_table(schema.parse_json(content)).entries
                if set(map(schema.to_json, entries)) == winners.keys():
                    return content
        except (OSError, BundleError, schema.Malformed):
            continue  # Only the order is lost; the entries come from checked files.
    return schema.to_json(Table(TABLE_FORMAT, tuple(winners.values())))


def _join_kernels(name: str, stores: Sequence[Store]) -> dict[str, dict[str, Any]]:
    kernels: dict[str, dict[str, Any]] = {}
    origins: dict[tuple[str, str], Path] = {}
    for store in stores:
        for kernel, targets in store.manifest.kernels.items():
            if not isinstance(targets, dict):
                raise BundleError(f"{store.roots[0] / MANIFEST} is damaged. Reinstall its wheel.")
            for target, index in targets.items():
                first = origins.setdefault((kernel, target), store.roots[0])
                if kernels.setdefault(kernel, {}).setdefault(target, index) != index:
                    raise BundleError(
                        f"Two wheels of {name} hold different builds of {kernel} for {target}: "
                        f"{first} and {store.roots[0]}. Run `pip uninstall "
                        f"{normal_name(first.stem)}` or `pip uninstall "
                        f"{normal_name(store.roots[0].stem)}`."
                    )
    return kernels


def _join_provenance(stores: Sequence[Store]) -> dict[str, Any]:
    """In the builder's order, so that all of a bundle's wheels have the bundle's digest."""

    def union(key: str) -> list[Any]:
        lists = [store.manifest.provenance.get(key) for store in stores]
        items = {schema.to_json(x): x for found in lists if isinstance(found, list) for x in found}
        return [items[text] for text in sorted(items)]

    sources = sorted(union("sources"), key=lambda line: str(line).split(" ", 1)[::-1])
    return {**stores[0].manifest.provenance, "toolchains": union("toolchains"), "sources": sources}


def _folders_of(name: str) -> list[Path]:
    if not isinstance(name, str):
        raise BundleError(f"Expected a package's name, got {name!r}. `runtime.load` opens folders.")
    bundles, wanted = installed(), normal_name(name)
    one_wheel = [f for group in bundles.values() for f in group if normal_name(f.stem) == wanted]
    if folders := bundles.get(wanted, one_wheel):
        return folders
    raise BundleError(
        f"No bundle named {name!r} is installed for {sys.executable}; installed: "
        f"{listed(bundles)}.{did_you_mean(name, bundles)} `python -m builder pack BUNDLE --format "
        "wheel --name NAME` makes a wheel for `pip install`."
    )


def open_package(name: str) -> Store:
    """Opens an installed bundle by its name, or one wheel of it by the distribution's name."""
    stores = [open_store(folder) for folder in _folders_of(name)]
    if len(stores) == 1:
        return stores[0]
    table = _join_tables(stores)
    tuning = content_hash(table) if table else None
    manifest = Manifest(_join_kernels(name, stores), tuning, _join_provenance(stores))
    own = {file_name("tuning", tuning): table} if tuning and table else {}
    return ComposedStore([store.roots[0] for store in stores], encode_manifest(manifest), own)


def load_package(
    name: str,
    *,
    digest: str | None = None,
    tuning: str | os.PathLike[str] | None = None,
    pdl: bool | None = None,
    evaluator: str | None = None,
) -> Bundle:
    """Like `load`, for a bundle that pip installed. Its wheels for several targets load as one."""
    return Bundle(open_package(name), digest, tuning, pdl, evaluator)
