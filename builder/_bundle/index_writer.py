"""Arranges a kernel's variants into the tree of pages that the runtime's index.py describes."""

from collections.abc import Sequence
from typing import Any

from runtime._formats.index import PAGE_SIZE, Box, Branch, Entry, Index, Interface, Page, Provenance
from runtime._formats.schema import to_json
from runtime._formats.store import content_hash


def _hull(entries: Sequence[Entry]) -> Box:
    """The smallest box round them all. A feature that one lacks is unbounded."""
    boxes = [entry.box for entry in entries]
    return {
        feature: (min(box[feature][0] for box in boxes), max(box[feature][1] for box in boxes))
        for feature in boxes[0]
        if all(feature in box for box in boxes)
    }


def _few_values(entries: Sequence[Entry]) -> dict[str, tuple[Any, ...]]:
    axes = {}
    for axis in entries[0].params:
        values = {repr(entry.params[axis]): entry.params[axis] for entry in entries}
        if len(values) <= PAGE_SIZE:
            axes[axis] = tuple(values.values())
    return axes


def _nearby_together(entries: Sequence[Entry], interface: Interface) -> list[Entry]:
    """Sorts by what has the fewest values first, so that a page's neighbours share the most."""
    selected = [axis.name for axis in interface.axes if axis.role == "selected"]
    features = sorted({feature for entry in entries for feature in entry.box})
    columns: list[list[Any]] = [[repr(e.params[axis]) for e in entries] for axis in selected]
    columns += [[entry.box.get(feature, (0, 0)) for entry in entries] for feature in features]
    columns.sort(key=lambda column: len(set(column)))
    keys = list(zip(*columns, (entry.order for entry in entries), strict=True))
    return [entries[index] for index in sorted(range(len(entries)), key=keys.__getitem__)]


def encode_index(
    interface: Interface, provenance: Provenance, entries: Sequence[Entry]
) -> tuple[str, dict[str, bytes]]:
    """The hash of the index, and every file of it by hash."""
    files: dict[str, bytes] = {}

    def store(record: Page | Index) -> str:
        content = to_json(record)
        files[digest := content_hash(content)] = content
        return digest

    def page(members: Sequence[Entry]) -> Page:
        if len(members) <= PAGE_SIZE:
            return Page((), tuple(members))
        step = max(-(-len(members) // PAGE_SIZE), PAGE_SIZE)
        groups = [members[start : start + step] for start in range(0, len(members), step)]
        return Page(tuple(Branch(store(page(g)), _hull(g), _few_values(g)) for g in groups), ())

    shared = set.intersection(*(set(entry.box.items()) for entry in entries))
    distinct = [e._replace(box=dict(sorted(e.box.items() - shared))) for e in entries]
    root = page(_nearby_together(distinct, interface))
    return store(Index(interface, provenance, dict(sorted(shared)), root)), files
