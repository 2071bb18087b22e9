"""Finds the bundles that wheels installed, and joins the wheels of one bundle.

A wheel holds one folder, `NAME.cubinet` or `NAME-TARGETS.cubinet`. The dot keeps it from being
imported, and no two wheels share a folder, so each can be installed and removed alone.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import BundleError, did_you_mean, listed
from . import schema
from .store import (
    MANIFEST,
    ComposedStore,
    Manifest,
    Store,
    encode_manifest,
    open_store,
    read_file,
)

if TYPE_CHECKING:
    from .tuning_table import Table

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


def _whole_tables(stores: Sequence[Store]) -> Iterator[tuple[bytes, "Table"]]:
    from .tuning_table import read_table

    for store in stores:
        try:
            content = read_file(store.roots[0] / WHOLE_TABLE)
            yield content, read_table(schema.parse_json(content))
        except (OSError, BundleError, schema.Malformed):
            continue  # Only the order is lost; the entries come from checked files.


def _join_tables(stores: Sequence[Store]) -> tuple[str | None, dict[str, bytes]]:
    if not any(store.manifest.tuning for store in stores):
        return None, {}
    from .shipped_table import join_tables

    return join_tables(stores, _whole_tables(stores))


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
    joined = {
        **stores[0].manifest.provenance,
        "toolchains": union("toolchains"),
        "sources": sources,
    }
    return joined | ({"libraries": libraries} if (libraries := union("libraries")) else {})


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
    tuning, own = _join_tables(stores)
    newest = max(store.manifest.format for store in stores)
    manifest = Manifest(newest, _join_kernels(name, stores), tuning, _join_provenance(stores))
    return ComposedStore([store.roots[0] for store in stores], encode_manifest(manifest), own)
