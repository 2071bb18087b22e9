"""Sums up what became of each size in a range, as a few runs of sizes that fared alike."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from .._arguments.size_ranges import Sizes, spell_values

_LONGEST_PATTERN = 256  # in streaks
_FEWEST_STREAKS = 5  # Fewer are as easy to read one by one.


class Stretch(NamedTuple):
    """Some values of one size, spelt as `--size` takes them."""

    values: str
    without: str
    first: int
    total: int


class Run(NamedTuple):
    sizes: tuple[tuple[str, Stretch], ...]  # It holds every combination of these.
    outcome: Hashable


def _pattern(streaks: Sequence[tuple[Hashable, int]], start: int) -> tuple[int, int]:
    """How many streaks from here repeat one pattern, and how many the pattern has."""
    best = (1, 1)
    for period in range(2, min(_LONGEST_PATTERN, (len(streaks) - start) // 2) + 1):
        end = start + period
        if best[0] > 1 and period % best[1] == 0 and period + best[1] <= best[0]:
            continue  # A multiple of a period ends where that does.
        while end < len(streaks) and streaks[end] == streaks[end - period]:
            end += 1
        if end < len(streaks):
            (outcome, length), (expected, whole) = streaks[end], streaks[end - period]
            end += outcome == expected and length < whole
        if end - start >= max(2 * period, _FEWEST_STREAKS, best[0] + 1):
            best = (end - start, period)
    return best


def _alternating(
    values: Sequence[int], outcomes: Sequence[Hashable], period: int
) -> Iterator[tuple[Stretch, Hashable]]:
    """The commonest outcome is given as all the values without the others'."""
    series: dict[Hashable, list[Sequence[int]]] = {}
    for offset in range(period):
        series.setdefault(outcomes[offset], []).append(values[offset::period])
    members = {outcome: sorted(itertools.chain(*each)) for outcome, each in series.items()}

    def spelt(parts: Sequence[Sequence[int]]) -> str:
        merged = spell_values(sorted(itertools.chain(*parts)))
        return min(merged, ",".join(map(spell_values, parts)), key=len)

    commonest = max(series, key=lambda outcome: len(series[outcome]))
    others = [part for outcome, parts in series.items() if outcome != commonest for part in parts]
    for outcome, parts in series.items():
        words = spelt(parts), ""
        if outcome == commonest and "," in words[0]:
            words = spell_values(values), spelt(others)
        yield Stretch(*words, members[outcome][0], len(members[outcome])), outcome


def _stretches(
    values: Sequence[int], outcomes: Sequence[Hashable]
) -> Iterator[tuple[Stretch, Hashable]]:
    streaks = [(outcome, len(list(same))) for outcome, same in itertools.groupby(outcomes)]
    edges = [0, *itertools.accumulate(length for _, length in streaks)]
    start = 0
    while start < len(streaks):
        count, period = _pattern(streaks, start)
        low, high = edges[start], edges[start + count]
        if count == 1:
            yield (
                Stretch(spell_values(values[low:high]), "", values[low], high - low),
                outcomes[low],
            )
        else:
            yield from _alternating(
                values[low:high], outcomes[low:high], edges[start + period] - low
            )
        start += count


def runs_of(sizes: Sizes, outcomes: Sequence[Hashable]) -> tuple[Run, ...]:
    """There is an outcome for each combination of the sizes, with the last changing fastest."""
    (name, values), *inner = sizes.items()
    if not inner:
        return tuple(
            Run(((name, each),), outcome) for each, outcome in _stretches(values, outcomes)
        )
    width = len(outcomes) // len(values)
    rows = [tuple(outcomes[n : n + width]) for n in range(0, len(outcomes), width)]
    distinct = list(dict.fromkeys(rows))
    numbers: dict[Hashable, int] = {row: number for number, row in enumerate(distinct)}
    below: dict[Hashable, tuple[Run, ...]] = {
        number: runs_of(dict(inner), row) for number, row in enumerate(distinct)
    }
    return tuple(
        Run(((name, stretch), *run.sizes), run.outcome)
        for stretch, number in _stretches(values, [numbers[row] for row in rows])
        for run in below[number]
    )
