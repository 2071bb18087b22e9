"""What a tuning table says of a call: which rivals to try first, and which variants never."""

import bisect
import collections
import heapq
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from .._formats.family import StoredVariant
from .._formats.hashing import hash_of_files
from .._formats.index import Box
from .._formats.schema import INT64_MAX, INT64_MIN
from .._formats.timings import LEAF_ENTRIES, Node, Series, Timings, log_scale
from .._formats.tuning_table import Rejection


class Rank(NamedTuple):
    """Low is good."""

    distance: float  # from the call to where the variant was measured
    time: float  # there; minus infinity if it won
    winner: str  # of that entry


_UNMEASURED = Rank(math.inf, 0.0, "")


def _border(low: int, high: int) -> int:
    """The greatest size that is nearer `low`."""
    return math.isqrt(low * high) if 0 < low < high else (low + high) // 2


def _nearest_rows(
    node: Node, columns: Sequence[Sequence[int]], at: list[float]
) -> tuple[float, list[int]]:
    gaps = ([abs(log_scale(n) - x) for n in column] for column, x in zip(columns, at, strict=True))
    distances: list[float] = list(map(sum, zip(*gaps, strict=True))) or [0.0] * node.entries
    least = min(distances)
    return least, [row for row, distance in enumerate(distances) if distance == least]


class Preferences:
    """One kernel's entries for one GPU model. A call follows those nearest it in log scale."""

    def __init__(self, timings: Timings) -> None:
        self.timings = timings
        self._series: dict[str, list[int]] = {}
        for number, series in enumerate(timings.series):
            for variant in (series.variant, *series.rivals):
                self._series.setdefault(variant, []).append(number)

    def snap(self, size_of: Callable[[str], int]) -> tuple[dict[str, int], Box]:
        """The measured sizes nearest the call's, and the ranges of sizes that snap to them."""
        nearest, ranges = {}, {}
        for feature, sizes in self.timings.grid.items():
            size, last = size_of(feature), len(sizes) - 1
            index = min(bisect.bisect_left(sizes, size), last)
            if index and size <= _border(sizes[index - 1], sizes[index]):
                index -= 1
            nearest[feature] = sizes[index]
            ranges[feature] = (
                _border(sizes[index - 1], sizes[index]) + 1 if index else INT64_MIN,
                _border(sizes[index], sizes[index + 1]) if index < last else INT64_MAX,
            )
        return nearest, ranges

    def ranks(self, variants: Collection[str], nearest: Mapping[str, int]) -> dict[str, Rank]:
        """A best-first search, which enters a node only if it may better some variant's rank."""
        best = dict.fromkeys(variants, _UNMEASURED)
        scaled = {feature: log_scale(size) for feature, size in nearest.items()}
        queue: list[tuple[float, int, Series, Node]] = []
        tickets = itertools.count()

        def offer(series: Series, node: Node) -> None:
            bound = sum(
                max(log_scale(low) - scaled[feature], scaled[feature] - log_scale(high), 0.0)
                for feature, (low, high) in zip(series.features, node.box, strict=True)
            )
            heapq.heappush(queue, (bound, next(tickets), series, node))

        for number in {n for variant in variants for n in self._series.get(variant, ())}:
            offer(self.timings.series[number], self.timings.series[number].root)
        while queue:
            bound, _, series, node = heapq.heappop(queue)
            timed = (series.variant, *series.rivals)
            if not any(v in best and bound <= best[v].distance for v in timed):
                continue
            if node.entries > LEAF_ENTRIES:
                for child in node.children():
                    offer(series, child)
                continue
            leaf = node.leaf()
            distance, rows = _nearest_rows(node, leaf.sizes, [scaled[f] for f in series.features])
            times = (min(column[row] for row in rows) for column in leaf.microseconds)
            for variant, time in zip(timed, (-math.inf, *times), strict=True):
                if variant in best:
                    best[variant] = min(best[variant], Rank(distance, time, series.variant))
        return best

    def order(
        self, variants: Sequence[StoredVariant], nearest: Mapping[str, int]
    ) -> list[StoredVariant]:
        """Before each variant come its rivals that did better. Only rivals were compared."""
        ranks = self.ranks({variant.hash for variant in variants}, nearest)
        waiting: dict[str, collections.deque[StoredVariant]] = {}
        for variant in sorted(variants, key=lambda v: ranks[v.hash][:2]):
            waiting.setdefault(variant.rival_key, collections.deque()).append(variant)
        ordered: dict[StoredVariant, None] = {}
        for variant in variants:
            while variant not in ordered:
                ordered[waiting[variant.rival_key].popleft()] = None
        return list(ordered)


class Tuning:
    """All that a bundle follows. A kernel's entries are arranged when it is first called."""

    def __init__(
        self, timings: Callable[[str, str], Timings | None], rejections: Iterable[Rejection]
    ) -> None:
        self._timings = timings
        self._preferences: dict[tuple[str, str], Preferences | None] = {}
        self.rejections = list(rejections)
        self._rejected: dict[tuple[str, str | None], dict[str, Rejection]] = {}
        for rejection in self.rejections:
            self._rejected.setdefault(rejection[:2], {})[rejection.variant] = rejection

    def preferences(self, kernel: str, gpu: str | None) -> Preferences | None:
        if gpu is None:
            return None
        if (kernel, gpu) not in self._preferences:
            timings = self._timings(kernel, gpu)
            self._preferences[kernel, gpu] = Preferences(timings) if timings else None
        return self._preferences[kernel, gpu]

    def rejection(self, variant: StoredVariant, gpu: str | None) -> Rejection | None:
        """A table may name it as either format does."""
        if not (rejected := self._rejected.get((variant.family.name, gpu))):
            return None
        return rejected.get(variant.lasting_hash) or rejected.get(hash_of_files(variant.entry))
