"""Drops the variants that were measured and never won, where no call loses its cover."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from runtime._formats.family import variant_label
from runtime._formats.hashing import variant_hash
from runtime._formats.index import Entry
from runtime._formats.plan import Plan, read_plan
from runtime._formats.schema import parse_json
from runtime._formats.store import blaming, file_name
from runtime._formats.tuning_table import Winner

from .contents import Part
from .substitution import takes_all_calls


class Thinned(NamedTuple):
    parts: list[Part]
    dropped: list[str]
    spared: list[str]  # losers that no winner is proven to replace


def _plan(part: Part, entry: Entry) -> Plan:
    with blaming(file_name("plans", entry.plan)):
        return read_plan(parse_json(part.read("plans", entry.plan)))


def _replaces(part: Part, keeper: Entry, loser: Entry) -> bool:
    return keeper.assumes.items() <= loser.assumes.items() and takes_all_calls(
        _plan(part, keeper), _plan(part, loser), part.target
    )


def drop_losers(parts: Sequence[Part], winners: Sequence[Winner]) -> Thinned:
    won = {(winner.kernel, winner.variant) for winner in winners}
    lost = {(winner.kernel, rival) for winner in winners for rival in winner.microseconds} - won
    thinned = Thinned([], [], [])
    for part in parts:
        keepers: dict[str, list[Entry]] = {}
        for entry in part.entries:
            if (part.kernel, variant_hash(entry)) in won:
                keepers.setdefault(part.interface.rival_key(entry.params), []).append(entry)
        kept = []
        for entry in part.entries:
            if (part.kernel, variant_hash(entry)) in lost:
                label = variant_label(part.kernel, entry.params, part.target)
                rivals = keepers.get(part.interface.rival_key(entry.params), ())
                if any(_replaces(part, keeper, entry) for keeper in rivals):
                    thinned.dropped.append(label)
                    continue
                thinned.spared.append(label)
            kept.append(entry)
        thinned.parts.append(dataclasses.replace(part, entries=tuple(kept)))
    return thinned
