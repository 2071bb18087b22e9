"""The variants that tuning found wrong. Only a user's word takes one off the list."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from .._errors import UsageError, listed
from .hashing import hash_of_files, lasting_hash
from .index import Entry
from .plan import Plan
from .tuning_table import Rejection, Table, Winner

Names = Mapping[tuple[str, str], str]  # (kernel, a hash that a table may use): the lasting hash


def lasting_names(variants: Iterable[tuple[str, Entry, Callable[[], tuple[Plan, bytes]]]]) -> Names:
    names = {}
    for kernel, entry, files in variants:
        lasting = lasting_hash(entry, files)
        names[kernel, lasting] = names[kernel, hash_of_files(entry)] = lasting
    return names


def distinct(rejections: Iterable[Rejection], names: Names | None = None) -> list[Rejection]:
    """Sorted, with one for each variant and GPU model. The first reason that was given stays."""
    reasons: dict[tuple[str, str, str], str] = {}
    for kernel, gpu, variant, reason in rejections:
        key = (kernel, gpu, (names or {}).get((kernel, variant), variant))
        reasons[key] = reasons.get(key) or reason
    return [Rejection(*key, reasons[key]) for key in sorted(reasons)]


def implied_by(entries: Iterable[Winner]) -> list[Rejection]:
    """An infinite time is a rejection, and the only kind that format 1 has."""
    found = {
        (kernel, gpu, variant)
        for kernel, gpu, _, _, times in entries
        if math.inf in times.values()
        for variant, time in times.items()
        if time == math.inf
    }
    return [Rejection(*key) for key in sorted(found)]


def rejections_in(table: Table) -> list[Rejection]:
    return distinct([*table.rejected, *implied_by(table.entries)])


def not_implied(
    rejections: Iterable[Rejection], entries: Iterable[Winner], names: Names | None = None
) -> list[Rejection]:
    """Those that a table must list, since its entries do not say as much."""
    implied = set(distinct(implied_by(entries), names))
    return [rejection for rejection in rejections if rejection not in implied]


def with_right_winners(
    entries: Iterable[Winner], rejections: Iterable[Rejection], names: Names
) -> list[Winner]:
    """An entry whose winner is rejected goes to its fastest right rival in `names`, if any."""
    wrong = {rejection[:3] for rejection in distinct(rejections, names)}
    kept = []
    for entry in entries:
        kernel, gpu, variant, _, times = entry
        if (kernel, gpu, names.get((kernel, variant))) in wrong:
            right = [
                rival
                for rival in times
                if (kernel, rival) in names and (kernel, gpu, names[kernel, rival]) not in wrong
            ]
            if not right:
                continue
            entry = entry._replace(variant=min(right, key=times.__getitem__))
        kept.append(entry)
    return kept


def variants_to_lift(
    prefixes: Iterable[str], rejections: Sequence[Rejection], names: Names
) -> set[tuple[str, str]]:
    """Every name, as (kernel, hash), of the rejected variants that `--lift` means."""
    lasting = {(r.kernel, r.variant) for r in distinct(rejections, names)}
    spellings = {key: key[1] for key in lasting}
    spellings |= {key: name for key, name in names.items() if (key[0], name) in lasting}
    meant: set[str] = set()
    for prefix in prefixes:
        found = {name for key, name in spellings.items() if prefix and key[1].startswith(prefix)}
        if len(found) != 1:
            known = listed(f"{name[:12]} of {kernel}" for kernel, name in sorted(lasting))
            raise UsageError(
                f"--lift {prefix!r}: expected the start of one rejected variant's hash, but it "
                f"fits {len(found)}. " + (f"Choose from {known}." if lasting else "There are none.")
            )
        meant |= found
    return {key for key, name in spellings.items() if name in meant}


def lift(table: Table, variants: Collection[tuple[str, str]]) -> Table:
    """The table without its rejections of these variants, on any GPU model."""

    def cleared(entry: Winner) -> Winner:
        times = {
            name: time
            for name, time in entry.microseconds.items()
            if time != math.inf or (entry.kernel, name) not in variants
        }
        return entry._replace(microseconds=times)

    if not variants:
        return table
    rejected = tuple(r for r in table.rejected if (r.kernel, r.variant) not in variants)
    return Table(tuple(map(cleared, table.entries)), rejected)
