"""Tuning tables: which variant was fastest, on which GPU model, at which sizes."""

import bisect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import BundleError
from . import schema
from .hashing import hash_of_files, variant_hash
from .index import Box, Entry, parse_feature
from .schema import INT64_MAX, INT64_MIN
from .store import Store, blaming, check_format, read_file

TABLE_FORMAT = 1


class Winner(NamedTuple):
    kernel: str
    gpu: str  # the device's name, as the driver gives it
    variant: str  # the winner's hash
    sizes: dict[str, int]  # features, such as "x.shape[0]"
    microseconds: dict[str, float]  # by variant hash, for each that ran; infinite if it was wrong


class Table(NamedTuple):
    format: int
    entries: tuple[Winner, ...]


def _feature(data: Any) -> str:
    parse_feature(schema.text(data))
    return str(data)


_winner = schema.record(
    Winner,
    **dict.fromkeys(("kernel", "gpu", "variant"), schema.text),
    sizes=schema.mapping_of(schema.integer(INT64_MIN), _feature),
    microseconds=schema.mapping_of(schema.number),
)
_table = schema.record(Table, format=schema.integer(), entries=schema.list_of(_winner, 1 << 20))


def read_table(data: Any) -> Table:
    check_format(data, "The tuning table", TABLE_FORMAT)
    return _table(data)


def encode_table(entries: Iterable[Winner]) -> bytes:
    """One entry to a line, so that a table under version control diffs well."""
    lines = b",\n".join(schema.to_json(entry) for entry in entries)
    return b'{"format":%d,"entries":[\n%b\n]}\n' % (TABLE_FORMAT, lines)


def narrow_table(content: bytes, keep: Callable[[Winner], bool]) -> bytes | None:
    """The same bytes if every entry stays, so that the digest does; None if none stays."""
    table = read_table(schema.parse_json(content))
    entries = tuple(filter(keep, table.entries))
    if len(entries) == len(table.entries):
        return content
    return schema.to_json(table._replace(entries=entries)) if entries else None


def fresh_and_stale(
    winners: Iterable[Winner], variants: Iterable[tuple[str, Entry]]
) -> tuple[list[Winner], list[Winner]]:
    """Splits entries by whether their winner is among `variants`: (kernel, entry) pairs.

    Entries that were tuned on a bundle of format 1 get the hashes that their variants now have.
    """
    current = {
        (kernel, name): variant_hash(entry)
        for kernel, entry in variants
        for name in (variant_hash(entry), hash_of_files(entry))
    }
    fresh, stale = [], []
    for winner in winners:
        times: dict[str, float] = {}
        for name, time in winner.microseconds.items():
            name = current.get((winner.kernel, name), name)
            times[name] = max(time, times.get(name, time))  # Two may become one: wrong stays wrong.
        if variant := current.get((winner.kernel, winner.variant)):
            fresh.append(winner._replace(variant=variant, microseconds=times))
        else:
            stale.append(winner._replace(microseconds=times))
    return fresh, stale


def shipped_winners(store: Store) -> tuple[Winner, ...]:
    digest = store.manifest.tuning
    return store.parse("tuning", digest, read_table).entries if digest else ()


def load_table(path: str | os.PathLike[str]) -> Table:
    remedy = "`cubinet tune` writes one."
    try:
        content = read_file(Path(path))
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BundleError(f"Cannot read the tuning table {path}: {reason}. {remedy}") from None
    with blaming(path, remedy):
        return read_table(schema.parse_json(content))


class Preferences:
    """One kernel's entries for one GPU model. A call follows those nearest it in log scale."""

    def __init__(self, winners: Iterable[Winner], stale: Iterable[Winner] = ()) -> None:
        self._timed: dict[str, list[tuple[dict[str, int], float]]] = {}
        sizes: dict[str, set[int]] = {}
        winners = list(winners)
        for winner in winners:
            for variant, time in {**winner.microseconds, winner.variant: -math.inf}.items():
                self._timed.setdefault(variant, []).append((winner.sizes, time))
            for feature, size in winner.sizes.items():
                sizes.setdefault(feature, set()).add(size)
        # A variant that gave a wrong result still does, whatever became of the winner.
        self.rejected = {
            variant
            for winner in (*winners, *stale)
            for variant, time in winner.microseconds.items()
            if time == math.inf
        }
        self._grid = {feature: sorted(values) for feature, values in sizes.items()}
        self.features = list(self._grid)

    def snap(self, point: Mapping[str, int]) -> tuple[dict[str, int], Box]:
        """The measured sizes nearest the call's, and the ranges of sizes that snap to them."""
        nearest, ranges = {}, {}
        for feature, sizes in self._grid.items():
            borders = [
                math.isqrt(low * high) if low > 0 else (low + high) // 2
                for low, high in itertools.pairwise(sizes)
            ]
            index = bisect.bisect_left(borders, point[feature])
            nearest[feature] = sizes[index]
            limits = [INT64_MIN - 1, *borders, INT64_MAX]
            ranges[feature] = (limits[index] + 1, limits[index + 1])
        return nearest, ranges

    def rank(self, variant: str, nearest: Mapping[str, int]) -> tuple[float, float]:
        """How far from these sizes it was measured, and then how it fared there. Low is good."""
        timed = () if variant in self.rejected else self._timed.get(variant, ())
        return min(
            (
                (sum(abs(_scale(n) - _scale(nearest[key])) for key, n in sizes.items()), time)
                for sizes, time in timed
            ),
            default=(math.inf, variant in self.rejected),
        )


PreferencesByGpu = Mapping[tuple[str, str | None], Preferences]  # (kernel, the GPU's name)


def group_preferences(fresh: Sequence[Winner], stale: Sequence[Winner] = ()) -> PreferencesByGpu:
    groups: dict[tuple[str, str], tuple[list[Winner], list[Winner]]] = {}
    for side, winners in enumerate((fresh, stale)):
        for winner in winners:
            groups.setdefault((winner.kernel, winner.gpu), ([], []))[side].append(winner)
    return {key: Preferences(*group) for key, group in groups.items()}


def _scale(size: int) -> float:
    return math.log(size) if size > 0 else -math.log(2 - size)
