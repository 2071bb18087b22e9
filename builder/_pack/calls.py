"""Finds the variants that recorded calls need, so that a subset dispatches as the whole does."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from runtime import CallError, Device, Error, Variant
from runtime._call import Call
from runtime._calls import RecordedCall, read_calls
from runtime._dispatch import DescribedPlace, Values, evaluate, feature_value, shortlist
from runtime._errors import Refusal, did_you_mean, listed
from runtime._family import Family
from runtime._index import parse_feature
from runtime._miss import explain_miss
from runtime._selection import complete, narrow
from runtime._store import Store
from runtime._targets import Target, find_target
from runtime._tuning import Preferences, Winner, read_table

from .._errors import BuildError, UsageError
from .._spec.parser import TARGETS

_MISSES_TO_SHOW = 5


class _Case(NamedTuple):
    """One call on one kind of GPU."""

    values: Values
    head: Variant  # first on the shortlist: tuning reorders its rivals, even if it refuses
    shortlist: list[Variant]
    picks: list[Variant]  # all that dispatch might take, with any tuning table or none


def _are_rivals(one: Variant, other: Variant) -> bool:
    axes = (axis.name for axis in one._family.interface.axes if axis.role != "tune")
    return all(one._entry.params[axis] == other._entry.params[axis] for axis in axes)


def _gpus(family: Family) -> dict[str, list[Target]]:
    """Each compute capability that the kernel runs on, with the targets that run there."""
    known = {*filter(None, map(find_target, TARGETS)), *family.indexes}
    return {
        f"sm_{gpu.sm}": targets
        for gpu in sorted(known)
        if (targets := [t for t in family.indexes if t.runs_on((gpu.major, gpu.minor))])
    }


def _picks(variants: Sequence[Variant], values: Values, device: Device) -> list[Variant]:
    picks, settled = [], False
    for variant in variants:
        if settled and not _are_rivals(variant, variants[0]):
            continue
        try:
            evaluate(variant, values, DescribedPlace(device))
            settled = True
        except Refusal:
            continue
        except CallError:
            pass  # It depends on a fact such as the SM count, so it and the next are both needed.
        picks.append(variant)
    return picks


def _cases_on(gpu: str, variants: Sequence[Variant], values: Values) -> Iterator[_Case]:
    """Variants built for one model's SM count or cache size make that model a case of its own."""
    for facts in sorted({tuple(sorted(v._entry.assumes.items())) for v in variants}):
        model = dict(facts)
        usable = [v for v in variants if v._entry.assumes.items() <= model.items()]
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
        needs_no_facts = not any(v._entry.assumes for v in family.variants())
        place = DescribedPlace(Device(gpu)) if needs_no_facts else None
        raise explain_miss(family, selection, values, gpus[gpu], place)
    for gpu in gpus:
        if not found[gpu]:
            missed.setdefault(gpu, []).append(call.where)
    return [case for cases in found.values() for case in cases]


def _tuned_choice(case: _Case, winners: Sequence[Winner]) -> tuple[list[Variant], dict[str, int]]:
    """The order in which a table tries the rivals, and the measured sizes that decide it."""
    preferences = Preferences(winners)
    point = {f: feature_value(case.values, *parse_feature(f)) for f in preferences.features}
    nearest, _ = preferences.snap(point)
    rivals = [variant for variant in case.picks if _are_rivals(variant, case.head)]
    return sorted(rivals, key=lambda v: preferences.rank(v.hash, nearest)), nearest


def _needed(family: Family, cases: Sequence[_Case], winners: Sequence[Winner]) -> set[Variant]:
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
            if not _are_rivals(next(v for v in case.shortlist if v in kept), case.head):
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
        raise BuildError("\n".join([*uncovered[:_MISSES_TO_SHOW], summary]))
    for gpu, places in missed.items():
        warn(f"on {gpu}, no variant takes the calls at {listed(places, _MISSES_TO_SHOW)}")
    shipped = store.manifest.tuning
    winners = store.parse("tuning", shipped, read_table).entries if shipped else ()
    needed: dict[tuple[str, Target], set[int]] = {}
    for name, family in families.items():
        for variant in _needed(family, cases[name], [w for w in winners if w.kernel == name]):
            needed.setdefault((name, variant._target), set()).add(variant._entry.order)
    return needed
