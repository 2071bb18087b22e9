"""Drops the variants that were measured and never won, where no call loses its cover."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from runtime._formats.family import variant_label
from runtime._formats.hashing import variant_hash
from runtime._formats.index import Entry
from runtime._formats.rejections import Names, distinct
from runtime._formats.tuning_table import Rejection, Winner

from .contents import Part
from .substitution import takes_all_calls


class Thinned(NamedTuple):
    parts: list[Part]
    dropped: list[str]
    spared: list[str]  # losers that no winner is proven to replace


def _replaces(part: Part, keeper: Entry, loser: Entry) -> bool:
    return keeper.assumes.items() <= loser.assumes.items() and takes_all_calls(
        part.plan(keeper), part.plan(loser), part.target
    )


def drop_losers(
    parts: Sequence[Part], winners: Sequence[Winner], rejections: Sequence[Rejection], names: Names
) -> Thinned:
    won = {(winner.kernel, winner.variant) for winner in winners}
    lost = {(winner.kernel, rival) for winner in winners for rival in winner.microseconds} - won
    models: dict[tuple[str, str], set[str]] = {}
    for kernel, gpu, variant, _ in distinct(rejections, names):
        models.setdefault((kernel, variant), set()).add(gpu)

    def wrong_on(part: Part, entry: Entry) -> set[str]:
        return models.get((part.kernel, names[part.kernel, variant_hash(entry)]), set())

    thinned = Thinned([], [], [])
    for part in parts:
        keepers: dict[str, list[Entry]] = {}
        for entry in part.entries:
            if (part.kernel, variant_hash(entry)) in won:
                keepers.setdefault(part.interface.rival_key(entry.params), []).append(entry)
        kept = []
        for entry in part.entries:
            key, wrong = (part.kernel, variant_hash(entry)), wrong_on(part, entry)
            if key in lost or (wrong and key not in won):
                label = variant_label(part.kernel, entry.params, part.target)
                rivals = keepers.get(part.interface.rival_key(entry.params), ())
                # Where a winner is rejected, it takes no call.
                trusted = (keeper for keeper in rivals if wrong_on(part, keeper) <= wrong)
                if any(_replaces(part, keeper, entry) for keeper in trusted):
                    thinned.dropped.append(label)
                    continue
                thinned.spared.append(label)
            kept.append(entry)
        thinned.parts.append(dataclasses.replace(part, entries=tuple(kept)))
    return thinned
