"""Finds the variants that recorded calls need, so that a subset dispatches as the whole does."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from .._arguments.binding import Call
from .._arguments.call_file import RecordedCall, read_calls
from .._arguments.tensor import Values
from .._errors import CallError, Error, Refusal, UsageError, did_you_mean, listed
from .._formats.device import Device
from .._formats.family import Family, StoredVariant
from .._formats.shipped_table import ShippedTable
from .._formats.store import Store
from .._formats.targets import TARGETS, Target, find_target
from .._formats.timings import arrange
from .allocation import plan_allocation
from .evaluation import evaluate
from .gpu import DescribedGpu
from .miss import explain_miss
from .preferences import Preferences, Tuning
from .search import does_without, shortlist, sizes_of
from .selection import complete, narrow

_MISSES_TO_SHOW = 5


class _Case:
    """One call on one kind of GPU."""

    def __init__(
        self, where: str, values: Values, shortlist: list[StoredVariant], device: Device
    ) -> None:
        self.where, self.values, self.shortlist = where, values, shortlist
        self._gpu = DescribedGpu(device)
        self._answers: dict[StoredVariant, bool | None] = {}

    def takes(self, variant: StoredVariant) -> bool | None:
        """None where that depends on a fact such as the SM count."""
        if variant not in self._answers:
            try:
                evaluate(variant, self.values, self._gpu)
                self._answers[variant] = True
            except Refusal:
                self._answers[variant] = False
            except CallError:
                self._answers[variant] = None
        return self._answers[variant]

    def reached(self, order: Iterable[StoredVariant]) -> Iterator[StoredVariant]:
        """Those that dispatch may try, in this order."""
        for variant in order:
            yield variant
            if self.takes(variant):
                return

    def outcome(self, order: Iterable[StoredVariant]) -> list[StoredVariant]:
        return [variant for variant in self.reached(order) if self.takes(variant) is not False]

    def picks(self, order: Sequence[StoredVariant]) -> list[StoredVariant]:
        """All that dispatch might take, whichever rivals a table prefers."""
        groups = {variant.rival_key for variant in self.reached(order)}
        return [v for v in order if v.rival_key in groups and self.takes(v) is not False]


def _gpus(family: Family) -> dict[str, list[Target]]:
    """Each compute capability that the kernel runs on, with the targets that run there."""
    known = {*filter(None, map(find_target, TARGETS)), *family.indexes}
    return {
        f"sm_{gpu.sm}": targets
        for gpu in sorted(known)
        if (targets := [t for t in family.indexes if t.runs_on((gpu.major, gpu.minor))])
    }


def _cases_on(
    where: str, gpu: str, variants: Sequence[StoredVariant], values: Values
) -> Iterator[_Case]:
    """Variants built for one model's SM count or cache size make that model a case of its own."""
    for facts in sorted({tuple(sorted(v.entry.assumes.items())) for v in variants}):
        model = dict(facts)
        usable = [v for v in variants if v.entry.assumes.items() <= model.items()]
        device = Device(gpu, sm_count=model.get("sm_count"), l2_bytes=model.get("l2_bytes"))
        if (case := _Case(where, values, usable, device)).outcome(usable):
            yield case


def _cases(family: Family, call: RecordedCall, missed: dict[str, list[str]]) -> list[_Case]:
    bound = Call(family.name, family.interface, (), call.args)
    selection = complete(family, narrow(family, {}, call.select))
    everywhere, omitted = list(family.indexes), bound.omitted_outputs
    if omitted and not does_without(
        shortlist(family, selection, bound.values, everywhere).variants, omitted
    ):
        bound.stand_in(
            plan_allocation(family, selection, bound.given, bound.values, everywhere).outputs
        )
    values = bound.values
    gpus = _gpus(family)
    found = {
        gpu: list(
            _cases_on(
                call.where, gpu, shortlist(family, selection, values, targets).variants, values
            )
        )
        for gpu, targets in gpus.items()
    }
    if not any(found.values()):
        gpu = next(iter(gpus))
        needs_no_facts = not any(v.entry.assumes for v in family.variants())
        described = DescribedGpu(Device(gpu)) if needs_no_facts else None
        raise explain_miss(family, selection, bound, gpus[gpu], described)
    for gpu in gpus:
        if not found[gpu]:
            missed.setdefault(gpu, []).append(call.where)
    return [case for cases in found.values() for case in cases]


class _Model:
    """What the shipped table does to one kernel's calls on one GPU model."""

    def __init__(
        self, table: ShippedTable, tuning: Tuning, kernel: str, gpu: str, cases: Sequence[_Case]
    ) -> None:
        self._whole = tuning.preferences(kernel, gpu)
        self._listed = table.listed.get((kernel, gpu), [])
        self.right = {
            case: [variant for variant in case.shortlist if not tuning.rejection(variant, gpu)]
            for case in cases
        }

    @functools.cached_property
    def _winner_at(self) -> dict[tuple[str, int], str]:
        return {size: e.variant for e in reversed(self._listed) for size in e.sizes.items()}

    def _narrowed(self, whole: Preferences, hashes: Collection[str]) -> Preferences:
        """The twin of `ShippedTable.narrowed`."""
        series = [each for each in whole.timings.series if each.variant in hashes]
        if len(series) == len(whole.timings.series):
            return whole
        if self._listed:
            return Preferences(arrange(entry for entry in self._listed if entry.variant in hashes))
        return Preferences(whole.timings._replace(series=series))

    def lacking(self, kept: Collection[StoredVariant]) -> set[str]:
        """The hashes of variants without which the table would choose differently."""
        if (whole := self._whole) is None:
            return set()
        hashes = {variant.hash for variant in kept}
        narrowed, lacking = self._narrowed(whole, hashes), set()
        for case, right in self.right.items():
            left = [variant for variant in right if variant in kept]
            if narrowed is whole and left == right:
                continue
            nearest, _ = whole.snap(sizes_of(case.values))
            order = whole.order(right, nearest)
            snapped, _ = narrowed.snap(sizes_of(case.values))
            if case.outcome(narrowed.order(left, snapped)) == case.outcome(order):
                continue
            # Calls snap to the sizes in the table, and an entry needs its winner.
            needed = {self._winner_at[size] for size in nearest.items() if self._listed}
            if needed <= hashes:
                ranks = whole.ranks({variant.hash for variant in left}, nearest)
                needed = {rank.winner for rank in ranks.values() if rank.winner}
            if needed <= hashes:  # A variant that refuses still draws its better rivals forward.
                needed = {variant.hash for variant in case.reached(right)}
            lacking |= needed
        return lacking


def _needed(family: Family, cases: Sequence[_Case], models: Sequence[_Model]) -> set[StoredVariant]:
    """The picks, and the few other variants without which dispatch would choose differently."""
    kept = {variant for case in cases for variant in case.picks(case.shortlist)}
    for model in models:
        kept.update(variant for case, right in model.right.items() for variant in case.picks(right))
    by_hash: dict[str, list[StoredVariant]] = {}
    for variant in family.variants() if models else ():
        by_hash.setdefault(variant.hash, []).append(variant)
    count = 0
    while count != len(kept):
        count = len(kept)
        for model in models:
            kept.update(v for name in model.lacking(kept) for v in by_hash.get(name, ()))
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
    table = ShippedTable(store)
    tuning = Tuning(table.timings, table.rejections)
    known = dict.fromkeys([*table.tuned, *(rejection[:2] for rejection in table.rejections)])
    needed: dict[tuple[str, Target], set[int]] = {}
    for name, family in families.items():
        models = {g: _Model(table, tuning, name, g, cases[name]) for k, g in known if k == name}
        for gpu, model in models.items():
            if refused := [c.where for c, right in model.right.items() if not c.outcome(right)]:
                where = listed(dict.fromkeys(refused), _MISSES_TO_SHOW)
                warn(f"on {gpu}, tuning rejected the variants that take the calls at {where}")
        for variant in _needed(family, cases[name], list(models.values())):
            needed.setdefault((name, variant.target), set()).add(variant.entry.order)
    return needed
