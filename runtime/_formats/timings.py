"""One kernel's tuning entries for one GPU model, arranged for finding those near a call."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .tuning_table import Winner

LEAF_ENTRIES = 128
BRANCHES = 32


class Leaf(NamedTuple):
    sizes: Sequence[Sequence[int]]  # a column for each feature
    microseconds: Sequence[Sequence[float]]  # a column for each rival


class Node(Protocol):
    """Some entries, and a box round their sizes. Up to LEAF_ENTRIES of them make a leaf."""

    entries: int
    box: Sequence[Sequence[int]]  # (low, high) for each feature

    def children(self) -> Sequence["Node"]: ...

    def leaf(self) -> Leaf: ...


class Series(NamedTuple):
    """The entries that share a winner, rivals and features. A subset keeps or drops them whole."""

    variant: str
    rivals: tuple[str, ...]
    features: tuple[str, ...]
    root: Node


class Timings(NamedTuple):
    grid: Mapping[str, Sequence[int]]  # each feature's measured sizes, in order
    series: Sequence[Series]


def log_scale(size: int) -> float:
    return math.log(size) if size > 0 else -math.log(2 - size)


class _ListedNode:
    """A node in memory. It is split only when a search enters it."""

    def __init__(self, rows: list[Winner], rivals: Sequence[str], features: Sequence[str]) -> None:
        self._rows, self._rivals, self._features = rows, rivals, features
        self.sizes = [[row.sizes[feature] for row in rows] for feature in features]
        self.entries = len(rows)
        self.box: Sequence[Sequence[int]] = [(min(sizes), max(sizes)) for sizes in self.sizes]

    @functools.cached_property
    def _children(self) -> Sequence[Node]:
        rows = self._rows
        if widths := [log_scale(high) - log_scale(low) for low, high in self.box]:
            widest = self.sizes[widths.index(max(widths))]
            rows = [rows[n] for n in sorted(range(len(rows)), key=widest.__getitem__)]
        step = max(-(-len(rows) // BRANCHES), LEAF_ENTRIES)
        starts = range(0, len(rows), step)
        return [_ListedNode(rows[at : at + step], self._rivals, self._features) for at in starts]

    def children(self) -> Sequence[Node]:
        return self._children

    def leaf(self) -> Leaf:
        times = [[row.microseconds[rival] for row in self._rows] for rival in self._rivals]
        return Leaf(self.sizes, times)


def by_kernel_and_gpu(entries: Iterable[Winner]) -> dict[tuple[str, str], list[Winner]]:
    groups: dict[tuple[str, str], list[Winner]] = {}
    for entry in entries:
        groups.setdefault(entry[:2], []).append(entry)
    return groups


def arrange(entries: Iterable[Winner]) -> Timings:
    groups: dict[tuple[Any, ...], list[Winner]] = {}
    for entry in entries:
        _, _, variant, sizes, times = entry
        groups.setdefault((variant, frozenset(times), tuple(sizes)), []).append(entry)
    series = []
    measured: dict[str, set[int]] = {}
    for (variant, timed, features), rows in groups.items():
        rivals = tuple(sorted(timed))
        series.append(
            Series(variant, rivals, features, root := _ListedNode(rows, rivals, features))
        )
        for feature, column in zip(features, root.sizes, strict=True):
            measured.setdefault(feature, set()).update(column)
    return Timings({feature: sorted(found) for feature, found in measured.items()}, series)


def nodes_below(root: Node) -> Iterator[Node]:
    """The root and all that it leads to. No leaf is opened."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        if node.entries > LEAF_ENTRIES:
            stack += reversed(node.children())


def entries_of(kernel: str, gpu: str, timings: Timings) -> Iterator[Winner]:
    for variant, rivals, features, root in timings.series:
        for node in nodes_below(root):
            if node.entries <= LEAF_ENTRIES:
                leaf = node.leaf()
                for row in range(node.entries):
                    sizes = {f: column[row] for f, column in zip(features, leaf[0], strict=True)}
                    times = {v: column[row] for v, column in zip(rivals, leaf[1], strict=True)}
                    yield Winner(kernel, gpu, variant, sizes, times)
