"""Goes through the old variants of a kernel, and asks of each whether its calls are still taken."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from runtime._errors import listed
from runtime._formats.device import Device
from runtime._formats.dtypes import DTYPES
from runtime._formats.family import Family, StoredVariant
from runtime._formats.index import Box, Interface
from runtime._formats.store import SHARD_KEY, Store
from runtime._formats.targets import TARGETS, find_target

from ..._spec.bounds import box_of
from . import terms, witnesses
from .any_call import AnyCall, Point
from .search import Search, implies
from .terms import Term
from .trial import Shared, Trial, Witness, lost_sharing, variant_takes, variants_near

_CELLS = 3000  # for one variant on one GPU
_CELLS_ONCE_IN_DOUBT = 300  # The gate fails already, so the kernel's other variants get less.
_POINTS_TO_TRY = 8

Finding = dict[str, Any]


def _selections(
    variant: StoredVariant, old: Interface, new: Interface | None
) -> Iterator[dict[str, Any]]:
    """The ways to ask for what it computes, as far as the new interface tells them apart."""
    params = variant.entry.params
    after = {(axis.name, axis.role): axis.default for axis in new.axes} if new else {}
    axes = [axis for axis in old.axes if axis.role == "selected"]
    needed = {a.name: params[a.name] for a in axes if a.default != (params[a.name],)}
    optional = [a.name for a in axes if a.name not in needed and after.get(a[:2]) != a.default]
    for count in range(len(optional) + 1):
        for names in itertools.combinations(optional, count):
            yield needed | {name: params[name] for name in names}


def _box(variant: StoredVariant, leaves: list[str]) -> Box:
    """Without the scalars that may be left out, for which any range will do."""
    box = box_of(variant.plan.signature, leaves)
    for rule in variant.plan.signature.scalars:
        if rule.default is not None:
            box.pop(f"{rule.name}.value", None)
    return box


def _key(variant: StoredVariant) -> tuple[object, str]:
    return variant.target, repr(sorted(variant.entry.params.items()))


class _Comparison:
    """Of one kernel."""

    def __init__(self, old: Trial, new: Trial, before: Family) -> None:
        self._old, self._new, self._name = old, new, before.name
        self._before, self._after = before, new.family(before.name)
        self._variants = before.variants()
        self._twins = {_key(v): v for v in (self._after.variants() if self._after else ())}
        known = {*filter(None, map(find_target, TARGETS)), *before.indexes}
        self._gpus = [f"sm_{sm}" for sm in sorted({target.sm for target in known})]
        models = [None, *new.rejecting_models(before.name)]
        self._all_devices = [Device(gpu, name=name) for name in models for gpu in self._gpus]
        self._last_break: dict[object, tuple[Witness, Finding]] = {}
        self.breaks: dict[str, Finding] = {}  # by reason
        self.unproven: list[Finding] = []

    def compare(self) -> None:
        new = self._after.interface if self._after else None
        if new:
            self._check_positions(new)
            self._check_sharing(new)
            self._check_short_forms(new)
        for variant in self._variants:
            selections = _selections(variant, self._before.interface, new)
            self._check_variant(variant, itertools.product(selections, self._devices(variant)))

    def _devices(self, variant: StoredVariant) -> Iterator[Device]:
        """The GPUs on which the old bundle uses it."""
        for device in self._all_devices:
            if variant.target.runs_on(device.capability) and not self._old.rejects(variant, device):
                yield device

    def _traits(self, device: Device) -> object:
        """Equal for GPUs that the new bundle treats alike."""
        targets = self._after.indexes if self._after else ()
        runnable = tuple(target for target in targets if target.runs_on(device.capability))
        return device.name, device.shared_bytes_per_block, device.max_cluster, runnable

    def _successors(
        self, variant: StoredVariant, select: dict[str, Any], device: Device
    ) -> Iterator[StoredVariant]:
        """The new variants that might take its calls, with its own new build first."""
        selection = self._new.selection(self._name, select)
        if not self._after or selection is None:
            return
        twin = self._twins.get(_key(variant))
        selected = twin and selection.items() <= twin.entry.params.items()
        if twin and selected and not self._new.rejects(twin, device):
            yield twin
        box = _box(variant, self._after.interface.leaves)
        for other in variants_near(self._after, selection, device, box):
            if other is not twin and not self._new.rejects(other, device):
                yield other

    def _check_variant(
        self, variant: StoredVariant, cases: Iterable[tuple[dict[str, Any], Device]]
    ) -> None:
        """It stops at the first break."""
        doubts, seen = [], set()
        for select, device in cases:
            if (case := (repr(select), self._traits(device))) in seen:
                continue
            seen.add(case)
            successors = self._successors(variant, select, device)
            first = list(itertools.islice(successors, 1))
            if any(
                (v.entry.plan, v.entry.assumes) == (variant.entry.plan, variant.entry.assumes)
                for v in first
            ):
                continue
            # Rivals tend to lose the same call, and trying it is far quicker than a search.
            group = (variant.target, variant.rival_key)
            if (last := self._last_break.get(group)) and variant_takes(variant, last[0]):
                last[1]["variants"].append(str(variant))
                return
            call = AnyCall(variant.plan.signature, device)
            search = self._search(call)
            try:
                points = self._gaps(variant, call, search, itertools.chain(first, successors))
                for point in itertools.islice(points, _POINTS_TO_TRY):
                    search.complete = False
                    witness = self._witness(call, point, select, device)
                    if found := self._confirm(witness, variant):
                        self._last_break[group] = found
                        return
            except RecursionError:  # a plan with a very long chain of arithmetic
                search.complete = False
            if not search.complete:
                doubts.append(device)
        if doubts:
            gpus = listed(dict.fromkeys(map(str, doubts)))
            self._doubt(
                [str(variant)], f"that its calls are all still taken on GPUs such as {gpus}"
            )

    def _search(self, call: AnyCall) -> Search:
        return Search(call.parts, _CELLS_ONCE_IN_DOUBT if self.unproven else _CELLS)

    def _gaps(
        self, old: StoredVariant, call: AnyCall, search: Search, successors: Iterable[StoredVariant]
    ) -> Iterable[Point]:
        facts, options = [*call.conditions(old), *call.givens()], []
        for successor in successors:
            options.append(call.conditions(successor))
            if implies(facts, options[-1]):
                return ()
        return search.points(facts, options)

    @functools.cached_property
    def _facts_read(self) -> set[str]:
        return set().union(*map(witnesses.facts_read, filter(None, (self._before, self._after))))

    def _witness(
        self, call: AnyCall, point: Point, select: dict[str, Any], device: Device
    ) -> Witness:
        return Witness(
            witnesses.described_call(self._before, select, call.leaves_at(point)),
            witnesses.described_device(device, point, self._facts_read),
        )

    def _examples(
        self, variant: StoredVariant, shared: tuple[str, str, bool] | None = None
    ) -> Iterator[Witness | None]:
        """A call that it takes, with two tensors that overlap if asked. None stands for doubt."""
        if (device := next(self._devices(variant), None)) is None:
            return
        call = AnyCall(variant.plan.signature, device)
        facts, overlap = [*call.conditions(variant), *call.givens()], None
        if shared:
            written, other, same_view = shared
            if not {written, other} <= call.views.keys():
                return
            offset = 0 if same_view else call.views[written].rule.align
            overlap = Shared(written, other, offset)
            facts += call.same_view(written, other) if same_view else _overlapping(call, overlap)
        search = self._search(call)
        select = next(_selections(variant, self._before.interface, None))
        for point in search.points(facts, []):
            yield self._witness(call, point, select, device)._replace(shared=overlap)
        if not search.complete:
            yield None

    def _check_positions(self, new: Interface) -> None:
        """Arguments may come by position, or be None by name, so each must keep name and place."""
        before, after = ([a.name for a in each.arguments] for each in (self._before.interface, new))
        added = [a.name for a in new.arguments[len(before) :] if not a.optional]
        required = {a.name for a in new.arguments if not a.optional}
        optional = {a.name for a in self._before.interface.arguments if a.optional}
        if before == after[: len(before)] and not added and not required & optional:
            return
        moved = before != after[: len(before)]
        change = f"its arguments were ({', '.join(before)}), and are ({', '.join(after)})"
        taken = []
        for witness in filter(None, itertools.chain(*map(self._examples, self._variants))):
            if self._old.refusal(witness):
                continue
            if self._confirm(witness) or self._confirm(witness._replace(by_position=True)):
                return
            taken.append(witness._replace(by_position=True))
        if moved and taken:  # It is taken but misread, which is worse than a refusal.
            witness = witnesses.plainest(taken[0], lambda each: not self._old.refusal(each))
            self._record(witness, f"{self._name}: {change}, so it binds this call differently.")
        elif moved:
            self._doubt([], f"that calls by position still work: {change}")

    def _check_sharing(self, new: Interface) -> None:
        for shared in lost_sharing(self._before.interface, new):
            in_doubt = False
            for witness in itertools.chain(*(self._examples(v, shared) for v in self._variants)):
                if witness and self._confirm(witness):
                    break
                in_doubt = True
            else:
                if in_doubt:
                    self._doubt([], "that {} may still share memory with {}".format(*shared))

    def _check_short_forms(self, new: Interface) -> None:
        """The proof is of folded calls with all their outputs, so other calls are sampled."""
        old = self._before.interface
        if old._replace(spec=new.spec, lines=new.lines, sharing=new.sharing) == new:
            return
        for variant in {v.rival_key: v for v in self._variants}.values():
            example = next(self._examples(variant), None)
            if example and not self._new.refusal(example):
                for witness in witnesses.other_forms(example, old):
                    self._confirm(witness)
            elif example and old.leading != new.leading:
                self._confirm(example)

    def _confirm(
        self, witness: Witness, variant: StoredVariant | None = None
    ) -> tuple[Witness, Finding] | None:
        """Records a break, if real dispatch bears it out."""

        def holds(each: Witness) -> bool:
            return not self._old.refusal(each) and bool(self._new.refusal(each))

        if not holds(witness):
            return None
        if (finding := self.breaks.get(self._new.refusal(witness))) is None:
            witness = witnesses.plainest(witness, holds)
            finding = self._record(witness, self._new.refusal(witness))
        finding["variants"] += [str(variant)] if variant else []
        return witness, finding

    def _record(self, witness: Witness, reason: str) -> Finding:
        if reason not in self.breaks:
            elsewhere = {
                gpu: witness._replace(device={**witness.device, "target": gpu})
                for gpu in self._gpus
            }
            refused = bool(self._new.refusal(witness))
            self.breaks[reason] = {
                "kernel": self._name,
                "variants": [],
                "gpus": [
                    gpu
                    for gpu, each in elsewhere.items()
                    if not self._old.refusal(each) and (not refused or self._new.refusal(each))
                ],
                **witness._asdict(),
                "shared": witness.shared and witness.shared._asdict(),
                "reason": reason,
            }
        return self.breaks[reason]

    def _doubt(self, variants: Sequence[str], claim: str) -> None:
        reason = f"Found no refused call, but could not prove {claim}."
        self.unproven.append({"kernel": self._name, "variants": variants, "reason": reason})


def _overlapping(call: AnyCall, shared: Shared) -> list[Term]:
    """Facts under which the outer tensor is dense, and reaches past the offset."""
    inner, outer = call.views[shared.tensor], call.views[shared.inside]
    count, bits = terms.product(outer.shape), DTYPES[outer.rule.dtype].bits
    return [
        terms.negation(inner.empty),
        terms.at_most(terms.constant(8 * shared.offset // bits + 1), count),
    ]


def find_breaks(old: Store, new: Store) -> dict[str, list[Finding]]:
    """Each break has a witness. What is neither broken nor proven whole is `unproven`."""
    found: dict[str, list[Finding]] = {"breaks": [], "unproven": []}
    if old.digest == new.digest:
        return found
    if any(SHARD_KEY in store.manifest.provenance for store in (old, new)):
        reason = "A shard takes no calls, so none were compared. Join it with `cubinet merge`."
        found["unproven"].append({"kernel": None, "variants": [], "reason": reason})
        return found
    trials = Trial(old), Trial(new)
    for family in filter(None, map(trials[0].family, old.manifest.kernels)):
        comparison = _Comparison(*trials, family)
        comparison.compare()
        found["breaks"] += comparison.breaks.values()
        found["unproven"] += comparison.unproven
    return found
