"""Tuning tables: which variant was fastest and which were wrong, on which GPU model."""

import contextlib
import itertools
import json
import operator
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._errors import BundleError
from . import schema
from .hashing import hash_of_files, variant_hash
from .index import Entry, parse_feature
from .schema import INT64_MAX, INT64_MIN
from .store import blaming, check_format, read_file

TABLE_FORMAT = 2
MAX_ENTRIES = 1 << 20
_MAX_FILE_BYTES = 1 << 30  # outside a bundle, where a table is one file however large


class Winner(NamedTuple):
    kernel: str
    gpu: str  # the device's name, as the driver gives it
    variant: str  # the winner's hash
    sizes: dict[str, int]  # features, such as "x.shape[0]"
    microseconds: dict[str, float]  # by variant hash, for each that ran; infinite if it was wrong


class Rejection(NamedTuple):
    kernel: str
    gpu: str
    variant: str
    reason: str = ""


class Section(NamedTuple):
    """Where a large shipped table keeps one kernel's entries for one GPU model."""

    kernel: str
    gpu: str
    page: str


class Table(NamedTuple):
    entries: tuple[Winner, ...] = ()
    rejected: tuple[Rejection, ...] = ()
    sections: tuple[Section, ...] = ()

    @property
    def format(self) -> int:
        """The oldest that can hold it, so that a table which needs nothing new keeps its bytes."""
        return TABLE_FORMAT if self.rejected or self.sections else 1


def read_feature(data: Any) -> str:
    parse_feature(schema.text(data))
    return str(data)


_winner = schema.record(
    Winner,
    **dict.fromkeys(("kernel", "gpu", "variant"), schema.text),
    sizes=schema.mapping_of(schema.integer(INT64_MIN), read_feature),
    microseconds=schema.mapping_of(schema.number),
)


def _winners_in_bulk(data: list[Any]) -> tuple[Winner, ...]:
    """Checks whole columns, and each distinct name once, so that no Python runs for an entry."""
    chain = itertools.chain.from_iterable
    schema.require(set(map(dict.__len__, data)) == {len(Winner._fields)}, "entries", None)
    columns = [list(map(operator.itemgetter(key), data)) for key in Winner._fields]
    *names, sizes, times = columns
    numbers, values = list(chain(map(dict.values, sizes))), list(chain(map(dict.values, times)))
    for name in set(chain((*names, *times))):
        schema.text(name)
    for feature in set(chain(sizes)):
        read_feature(feature)
    in_range = min(numbers, default=0) >= INT64_MIN and max(numbers, default=0) <= INT64_MAX
    schema.require(in_range and set(map(type, numbers)) <= {int}, "sizes", None)
    if set(map(type, values)) - {float}:
        columns[-1] = [
            {name: t if type(t) is float else schema.number(t) for name, t in each.items()}
            for each in times
        ]
    return tuple(map(tuple.__new__, itertools.repeat(Winner), zip(*columns, strict=True)))


def _winners(data: Any) -> tuple[Winner, ...]:
    if type(data) is list and len(data) <= MAX_ENTRIES:
        with contextlib.suppress(schema.Malformed, TypeError, KeyError):
            return _winners_in_bulk(data)
    return schema.list_of(_winner, MAX_ENTRIES)(data)  # This one says where the fault is.


_rejection = schema.record(
    Rejection,
    **dict.fromkeys(("kernel", "gpu", "variant"), schema.text),
    reason=schema.Added(schema.text),
)
_section = schema.record(Section, kernel=schema.text, gpu=schema.text, page=schema.sha256)
_table = schema.record(
    lambda format, **fields: Table(**fields),
    format=schema.integer(),
    entries=_winners,
    rejected=schema.Added(schema.list_of(_rejection, MAX_ENTRIES)),
    sections=schema.Added(schema.list_of(_section, MAX_ENTRIES)),
)


def read_table(data: Any) -> Table:
    check_format(data, "The tuning table", TABLE_FORMAT)
    table: Table = _table(data)
    schema.require(not (table.entries and table.sections), "entries or sections", "both")
    return table


def load_table(path: str | os.PathLike[str]) -> Table:
    remedy = "`cubinet tune` writes one."
    try:
        content = read_file(Path(path), _MAX_FILE_BYTES)
    except (OSError, TypeError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise BundleError(f"Cannot read the tuning table {path}: {reason}. {remedy}") from None
    with blaming(path, remedy):
        table = read_table(schema.parse_json(content))
    if table.sections:
        raise BundleError(
            f"{path}: expected a whole tuning table, found the first page of one that a bundle "
            "ships. Name the file that `cubinet tune` wrote."
        )
    return table


_to_text = json.JSONEncoder(separators=(",", ":")).encode


def encode_entry(entry: Winner) -> bytes:
    """What `schema.to_json` gives, several times sooner."""
    text = _to_text(entry._asdict())
    return schema.to_json(entry) if "Infinity" in text or "NaN" in text else text.encode()


def encode_table(
    entries: Iterable[Winner],
    rejected: Iterable[Rejection] = (),
    sections: Iterable[Section] = (),
    newline: bytes = b"\n",
) -> bytes:
    """One record to a line, so that a table under version control diffs well."""
    table = Table(tuple(entries), tuple(rejected), tuple(sections))
    lists = {
        b"rejected": list(map(schema.to_json, table.rejected)),
        b"sections": list(map(schema.to_json, table.sections)),
        b"entries": list(map(encode_entry, table.entries)),
    }
    body = b",".join(
        b'"%b":[%b%b%b]' % (key, newline, (b"," + newline).join(lines), newline)
        for key, lines in lists.items()
        if lines or key == b"entries"
    )
    return b'{"format":%d,%b}%b' % (table.format, body, newline)


def fresh_and_stale(
    winners: Sequence[Winner], variants: Iterable[tuple[str, Entry]]
) -> tuple[list[Winner], list[Winner]]:
    """Splits entries by whether their winner is among `variants`: (kernel, entry) pairs.

    Entries that were tuned on a bundle of format 1 get the hashes that their variants now have.
    """
    current = {
        (kernel, name): variant_hash(entry)
        for kernel, entry in variants
        for name in (variant_hash(entry), hash_of_files(entry))
    }
    outdated = {name for (_, name), now in current.items() if name != now}
    fresh: list[Winner] = []
    stale: list[Winner] = []
    for winner in winners:
        variant = current.get((winner.kernel, winner.variant))
        if winner.variant in outdated or not outdated.isdisjoint(winner.microseconds):
            times: dict[str, float] = {}
            for name, time in winner.microseconds.items():
                name = current.get((winner.kernel, name), name)
                times[name] = max(time, times.get(name, time))  # Of two names, the worse counts.
            winner = winner._replace(variant=variant or winner.variant, microseconds=times)
        (fresh if variant else stale).append(winner)
    return fresh, stale
