"""Finds the bundles that wheels installed, and joins the wheels of one bundle.

A wheel holds one folder, `NAME.cubinet` or `NAME-TARGETS.cubinet`. The dot keeps it from being
imported, and no two wheels share a folder, so each can be installed and removed alone.
"""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import BundleError, did_you_mean, listed
from . import schema
from .store import (
    MANIFEST,
    ComposedStore,
    Manifest,
    Store,
    content_hash,
    encode_manifest,
    file_name,
    open_store,
)
from .tuning_table import TABLE_FORMAT, Table, narrow_table, read_table, shipped_winners

SUFFIX = ".cubinet"
# The table before it was split by target. It gives the order in which to join the shares.
WHOLE_TABLE = "whole-tuning.json"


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


def _join_tables(stores: Sequence[Store]) -> bytes | None:
    winners = {schema.to_json(w): w for store in stores for w in shipped_winners(store)}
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
        f"{listed(bundles)}.{did_you_mean(name, bundles)} `cubinet pack BUNDLE --format "
        "wheel --name NAME` makes a wheel for `pip install`."
    )


def open_package(name: str) -> Store:
    """Opens an installed bundle by its name, or one wheel of it by the distribution's name."""
    stores = [open_store(folder) for folder in _folders_of(name)]
    if len(stores) == 1:
        return stores[0]
    table = _join_tables(stores)
    tuning = content_hash(table) if table else None
    newest = max(store.manifest.format for store in stores)
    manifest = Manifest(newest, _join_kernels(name, stores), tuning, _join_provenance(stores))
    own = {file_name("tuning", tuning): table} if tuning and table else {}
    return ComposedStore([store.roots[0] for store in stores], encode_manifest(manifest), own)
