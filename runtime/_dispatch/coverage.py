"""Finds the variants that recorded calls need, so that a subset dispatches as the whole does."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .._arguments.binding import Call
from .._arguments.call_file import RecordedCall, read_calls
from .._arguments.tensor import Values
from .._errors import CallError, Error, Refusal, UsageError, did_you_mean, listed
from .._formats.device import Device
from .._formats.family import Family, StoredVariant
from .._formats.index import parse_feature
from .._formats.store import Store
from .._formats.targets import TARGETS, Target, find_target
from .._formats.tuning_table import Preferences, Winner, shipped_winners
from .evaluation import evaluate
from .gpu import DescribedGpu
from .miss import explain_miss
from .search import feature_value, shortlist
from .selection import complete, narrow

_MISSES_TO_SHOW = 5


class _Case(NamedTuple):
    """One call on one kind of GPU."""

    values: Values
    head: StoredVariant  # first on the shortlist: tuning reorders its rivals, even if it refuses
    shortlist: list[StoredVariant]
    picks: list[StoredVariant]  # all that dispatch might take, with any tuning table or none


def _gpus(family: Family) -> dict[str, list[Target]]:
    """Each compute capability that the kernel runs on, with the targets that run there."""
    known = {*filter(None, map(find_target, TARGETS)), *family.indexes}
    return {
        f"sm_{gpu.sm}": targets
        for gpu in sorted(known)
        if (targets := [t for t in family.indexes if t.runs_on((gpu.major, gpu.minor))])
    }


def _picks(
    variants: Sequence[StoredVariant], values: Values, device: Device
) -> list[StoredVariant]:
    picks, settled = [], False
    for variant in variants:
        if settled and variant.rival_key != variants[0].rival_key:
            continue
        try:
            evaluate(variant, values, DescribedGpu(device))
            settled = True
        except Refusal:
            continue
        except CallError:
            pass  # It depends on a fact such as the SM count, so it and the next are both needed.
        picks.append(variant)
    return picks


def _cases_on(gpu: str, variants: Sequence[StoredVariant], values: Values) -> Iterator[_Case]:
    """Variants built for one model's SM count or cache size make that model a case of its own."""
    for facts in sorted({tuple(sorted(v.entry.assumes.items())) for v in variants}):
        model = dict(facts)
        usable = [v for v in variants if v.entry.assumes.items() <= model.items()]
        device = Device(gpu, sm_count=model.get("sm_count"), l2_bytes=model.get("l2_bytes"))
        if picks := _picks(usable, values, device):
            yield _Case(values, usable[0], usable, picks)


def _cases(family: Family, call: RecordedCall, missed: dict[str, list[str]]) -> list[_Case]:
    values = Call(family.name, family.interface.arguments, (), call.args).values
    selection = complete(family, narrow(family, {}, call.select))
    gpus = _gpus(family)
    found = {
        gpu: list(_cases_on(gpu, shortlist(family, selection, values, targets).variants, values))
        for gpu, targets in gpus.items()
    }
    if not any(found.values()):
        gpu = next(iter(gpus))
        needs_no_facts = not any(v.entry.assumes for v in family.variants())
        described = DescribedGpu(Device(gpu)) if needs_no_facts else None
        raise explain_miss(family, selection, values, gpus[gpu], described)
    for gpu in gpus:
        if not found[gpu]:
            missed.setdefault(gpu, []).append(call.where)
    return [case for cases in found.values() for case in cases]


def _tuned_choice(
    case: _Case, winners: Sequence[Winner]
) -> tuple[list[StoredVariant], dict[str, int]]:
    """The order in which a table tries the rivals, and the measured sizes that decide it."""
    preferences = Preferences(winners)
    point = {f: feature_value(case.values, *parse_feature(f)) for f in preferences.features}
    nearest, _ = preferences.snap(point)
    rivals = [variant for variant in case.picks if variant.rival_key == case.head.rival_key]
    return sorted(rivals, key=lambda v: preferences.rank(v.hash, nearest)), nearest


def _needed(
    family: Family, cases: Sequence[_Case], winners: Sequence[Winner]
) -> set[StoredVariant]:
    """The picks, and the few other variants without which dispatch would choose differently."""
    kept = {variant for case in cases for variant in case.picks}
    by_hash = {variant.hash: variant for variant in family.variants()} if winners else {}
    tables: dict[str, list[Winner]] = {}
    for winner in winners:
        tables.setdefault(winner.gpu, []).append(winner)
    count = 0
    while count != len(kept):
        count, hashes = len(kept), {variant.hash for variant in kept}
        for case in cases:
            if next(v for v in case.shortlist if v in kept).rival_key != case.head.rival_key:
                kept.add(case.head)
            for table in tables.values():
                order, nearest = _tuned_choice(case, table)
                if order != _tuned_choice(case, [w for w in table if w.variant in hashes])[0]:
                    # Calls snap to the sizes in the table, and an entry needs its variant.
                    kept.update(
                        by_hash[next(w.variant for w in table if size in w.sizes.items())]
                        for size in nearest.items()
                    )
    return kept


def _read(paths: Sequence[Path], whole: Store, names: set[str]) -> list[RecordedCall]:
    """Calls of the kernels that `--only` left out are of no concern."""
    try:
        calls = [call for path in paths for call in read_calls(path)]
    except Error as error:
        raise UsageError(str(error)) from None
    calls = [c for c in calls if c.kernel in names or c.kernel not in whole.manifest.kernels]
    if not calls:
        raise UsageError(
            f"--calls {listed(paths)}: expected a call of one of {listed(sorted(names))}, found "
            "none. `Bundle.record` collects calls."
        )
    return calls


def needed_by_calls(
    paths: Sequence[Path], whole: Store, store: Store, names: set[str], warn: Callable[[str], None]
) -> dict[tuple[str, Target], set[int]]:
    """For each kernel and target of `store`, a subset of `whole`, its needed entries' orders."""
    calls = _read(paths, whole, names)
    kernels = list(store.manifest.kernels)
    families = {name: Family(store, name) for name in {c.kernel for c in calls} & set(kernels)}
    cases: dict[str, list[_Case]] = {}
    missed: dict[str, list[str]] = {}
    uncovered = []
    for call in calls:
        try:
            if call.kernel not in families:
                raise CallError(
                    f"there is no kernel {call.kernel!r} for the chosen targets; expected one of "
                    f"{listed(kernels)}.{did_you_mean(call.kernel, kernels)}"
                )
            cases.setdefault(call.kernel, []).extend(_cases(families[call.kernel], call, missed))
        except CallError as error:
            uncovered.append(f"{call.where}: {error}")
    if uncovered:
        summary = (
            f"The bundle does not cover {len(uncovered)} of {len(calls)} calls, so nothing was "
            "packed. Build variants for them, or take them out of the file."
        )
        raise CallError("\n".join([*uncovered[:_MISSES_TO_SHOW], summary]))
    for gpu, places in missed.items():
        warn(f"on {gpu}, no variant takes the calls at {listed(places, _MISSES_TO_SHOW)}")
    winners = shipped_winners(store)
    needed: dict[tuple[str, Target], set[int]] = {}
    for name, family in families.items():
        for variant in _needed(family, cases[name], [w for w in winners if w.kernel == name]):
            needed.setdefault((name, variant.target), set()).add(variant.entry.order)
    return needed
