"""Tells a builder's files from the user's by their contents, since a name proves nothing."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runtime import BundleError
from runtime._formats import schema
from runtime._formats.index import Index, Page, read_index, read_page
from runtime._formats.plan import read_plan
from runtime._formats.store import SUFFIXES, Manifest, Store, file_name
from runtime._formats.tuning_table import read_table

_READERS: dict[str, tuple[schema.Reader[Any], ...]] = {
    "index": (read_index, read_page),
    "plans": (read_plan,),
    "tuning": (read_table,),
}
_MANIFEST_START = b'{\n "checksum": "'
_MANIFEST_HEAD = re.compile(rb'[0-9a-f]{0,64}\Z|[0-9a-f]{64}"')


def is_manifest(content: bytes) -> bool:
    """Of any format, and even if an editor or git has respelt it."""
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        return False
    has_keys = isinstance(data, dict) and data.keys() >= {"checksum", *Manifest._fields}
    return has_keys and schema.is_hexadecimal(data["checksum"], 64)


def is_damaged_manifest(content: bytes, folder: Path) -> bool:
    """It starts as ours do, and a bundle's index lies beside it."""
    start, rest = content[: len(_MANIFEST_START)], content[len(_MANIFEST_START) :]
    starts_alike = _MANIFEST_START.startswith(start) and _MANIFEST_HEAD.match(rest)
    return bool(starts_alike) and any(any(_hash_named(folder, name)) for name in _READERS)


def _hash_named(root: Path, folder: str) -> Iterator[str]:
    """The hashes of its plain files. A link is the user's, and may lead to what others use."""
    if not (root / folder).is_symlink():
        for path in (root / folder).glob("*" + SUFFIXES[folder]):
            if schema.is_hexadecimal(path.stem, 64) and path.is_file() and not path.is_symlink():
                yield path.stem


def _parsed(store: Store, folder: str, digest: str) -> object | None:
    for reader in _READERS.get(folder, ()):
        try:
            parsed: object = store.parse(folder, digest, reader)
        except BundleError:
            continue
        return parsed
    return None


def own_files(store: Store, spared: set[str]) -> list[Path]:
    """The rest of what builds left in a bundle's folder, with each index after what it names.

    Any tool can name a cubin or a notice by its hash, so one is ours only if our index names it.
    """
    root = store.roots[0]
    found = [
        (folder, digest)
        for folder in ("cubins", "notices", "plans", "tuning", "index")
        for digest in sorted(_hash_named(root, folder))
        if file_name(folder, digest) not in spared
    ]
    ours = set()
    for place in found:
        if (parsed := _parsed(store, *place)) is not None:
            ours.add(place)
        if isinstance(parsed, Index):
            ours.update(("notices", notice) for notice in parsed.provenance.notices)
        if isinstance(page := parsed.root if isinstance(parsed, Index) else parsed, Page):
            ours.update(place for entry in page.entries for place in entry.files)
    return [root / file_name(*place) for place in found if place in ours]
