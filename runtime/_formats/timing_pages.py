"""Timings as the pages of a bundle, of which a call reads only a few."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from . import schema
from .schema import INT64_MAX, INT64_MIN, require
from .store import Store
from .timings import BRANCHES, LEAF_ENTRIES, Leaf, Node, Series, Timings, nodes_below
from .tuning_table import MAX_ENTRIES, read_feature

GRID_PAGE = 512
Put = Callable[[Any], str]  # stores a record as a page, and gives its hash


class Branch(NamedTuple):
    entries: int
    box: Sequence[Sequence[int]]
    page: str


class StoredSeries(NamedTuple):
    variant: str
    rivals: tuple[str, ...]
    features: tuple[str, ...]
    root: Branch


class StoredSizes(NamedTuple):
    sizes: int  # how many
    pages: tuple[str, ...]


class SectionPage(NamedTuple):
    grid: dict[str, StoredSizes]
    series: tuple[StoredSeries, ...]


def _sizes(data: Any) -> Sequence[int]:
    plain = type(data) is list and set(map(type, data)) == {int}
    require(plain and min(data) >= INT64_MIN and max(data) <= INT64_MAX, "a list of sizes", data)
    return tuple(data)


def _times(data: Any) -> Sequence[float]:
    if type(data) is list and set(map(type, data)) == {float}:
        return data
    return schema.list_of(schema.number, LEAF_ENTRIES)(data)


def _grid_page(data: Any) -> Sequence[int]:
    sizes = _sizes(data)
    require(all(map(operator.lt, sizes, sizes[1:])), "rising sizes", data)
    return sizes


def _checked_sizes(sizes: int, pages: tuple[str, ...]) -> StoredSizes:
    require(len(pages) == -(-sizes // GRID_PAGE), f"the pages of {sizes} sizes", len(pages))
    return StoredSizes(sizes, pages)


def _checked_section(**fields: Any) -> SectionPage:
    page = SectionPage(**fields)
    for _, _, features, root in page.series:
        known = len(features) == len(root.box) and page.grid.keys() >= set(features)
        require(known, "a range and measured sizes for each feature", features)
    return page


_branch = schema.record(
    Branch,
    entries=schema.integer(1, MAX_ENTRIES),
    box=schema.list_of(schema.list_of(schema.integer(INT64_MIN), 2, 2), MAX_ENTRIES),
    page=schema.sha256,
)
_branches = schema.list_of(_branch, BRANCHES, 2)
_leaf = schema.record(
    Leaf,
    sizes=schema.list_of(_sizes, MAX_ENTRIES),
    microseconds=schema.list_of(_times, MAX_ENTRIES),
)
_series = schema.record(
    StoredSeries,
    variant=schema.text,
    rivals=schema.list_of(schema.text, MAX_ENTRIES),
    features=schema.list_of(schema.text, MAX_ENTRIES),
    root=_branch,
)
_stored_sizes = schema.record(
    _checked_sizes,
    sizes=schema.integer(1, MAX_ENTRIES),
    pages=schema.list_of(schema.sha256, MAX_ENTRIES),
)
_section_page = schema.record(
    _checked_section,
    grid=schema.mapping_of(_stored_sizes, read_feature),
    series=schema.list_of(_series, MAX_ENTRIES),
)


class _StoredNode:
    def __init__(self, store: Store, branch: Branch, rivals: int) -> None:
        self.entries, self.box, self.page = branch
        self._store, self._rivals = store, rivals

    def children(self) -> Sequence["_StoredNode"]:
        branches = self._store.parse("tuning", self.page, _branches)
        with self._store.blaming("tuning", self.page):
            total = sum(branch.entries for branch in branches)
            require(total == self.entries, f"{self.entries} entries", total)
            ranks = {len(branch.box) for branch in branches}
            require(ranks == {len(self.box)}, f"boxes of {len(self.box)} ranges", ranks)
        return [_StoredNode(self._store, branch, self._rivals) for branch in branches]

    def leaf(self) -> Leaf:
        leaf = self._store.parse("tuning", self.page, _leaf)
        lengths = [list(map(len, columns)) for columns in leaf]
        expected = [[self.entries] * len(self.box), [self.entries] * self._rivals]
        with self._store.blaming("tuning", self.page):
            require(lengths == expected, f"columns of the lengths {expected}", lengths)
        return leaf


class _PagedSizes(Sequence[int]):
    def __init__(self, store: Store, stored: StoredSizes) -> None:
        self._store, self._stored = store, stored

    def __len__(self) -> int:
        return self._stored.sizes

    def __getitem__(self, index: Any) -> Any:
        number, place = divmod(range(len(self))[index], GRID_PAGE)
        sizes = self._store.parse("tuning", digest := self._stored.pages[number], _grid_page)
        if len(sizes) != (expected := min(GRID_PAGE, len(self) - number * GRID_PAGE)):
            with self._store.blaming("tuning", digest):
                raise schema.Malformed(f"{expected} sizes", len(sizes))
        return sizes[place]


def read_section(store: Store, digest: str) -> SectionPage:
    return store.parse("tuning", digest, _section_page)


def open_timings(store: Store, page: SectionPage) -> Timings:
    grid = {feature: _PagedSizes(store, stored) for feature, stored in page.grid.items()}
    series = [
        Series(variant, rivals, features, _StoredNode(store, root, len(rivals)))
        for variant, rivals, features, root in page.series
    ]
    return Timings(grid, series)


def pages_below(store: Store, page: SectionPage) -> Iterator[str]:
    for stored in page.grid.values():
        yield from stored.pages
    for series in page.series:
        for node in nodes_below(_StoredNode(store, series.root, len(series.rivals))):
            assert isinstance(node, _StoredNode)
            yield node.page


def write_sizes(sizes: Sequence[int], put: Put) -> StoredSizes:
    starts = range(0, len(sizes), GRID_PAGE)
    return StoredSizes(len(sizes), tuple(put(sizes[at : at + GRID_PAGE]) for at in starts))


def write_timings(timings: Timings, put: Put) -> SectionPage:
    def write(node: Node) -> Branch:
        page = node.leaf() if node.entries <= LEAF_ENTRIES else list(map(write, node.children()))
        return Branch(node.entries, tuple(map(tuple, node.box)), put(page))

    grid = {feature: write_sizes(timings.grid[feature], put) for feature in sorted(timings.grid)}
    series = (StoredSeries(s.variant, s.rivals, s.features, write(s.root)) for s in timings.series)
    return SectionPage(grid, tuple(sorted(series)))
