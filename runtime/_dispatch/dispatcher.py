"""Decides the calls of one kernel: which variant takes each, or why none does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._arguments.binding import Call
from .._errors import CallError
from .._formats.device import Device
from .._formats.family import Family, StoredVariant
from .._formats.index import Box
from .._formats.interpreter import Encoder, encode_nothing
from .._formats.targets import Target
from .evaluation import Choice, first_to_accept
from .gpu import Gpu, runnable_targets
from .overlap import check_overlap, pairs_to_check
from .search import Shortlist, does_without, features_of, intersection, shortlist
from .selection import Selection, complete, is_selected, narrow

if TYPE_CHECKING:
    from .allocation import Allocation
    from .preferences import Preferences, Tuning

_SHORTLISTS_TO_KEEP = 256


class Dispatcher:
    """A kernel's variants, narrowed by a selection and ordered by a tuning table."""

    def __init__(self, family: Family, selection: Selection, tuning: Tuning | None) -> None:
        self.family = family
        self.selection = selection
        self.pairs = pairs_to_check(family.interface)
        self.tuning = tuning
        self._shortlists: dict[tuple[object, ...], Shortlist] = {}

    def narrowed(self, axes: Mapping[str, Any]) -> Dispatcher:
        return Dispatcher(self.family, narrow(self.family, self.selection, axes), self.tuning)

    def variants(self) -> list[StoredVariant]:
        return [v for v in self.family.variants() if is_selected(self.selection, v)]

    def preferences(self, device: Device) -> Preferences | None:
        return self.tuning.preferences(self.family.name, device.name) if self.tuning else None

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], defer: bool = False) -> Call:
        return Call(self.family.name, self.family.interface, args, kwargs, defer)

    def _scope(self, gpu: Gpu) -> tuple[Selection, list[Target]]:
        """Where to look for variants: the selection with its defaults, and this GPU's targets."""
        return complete(self.family, self.selection), runnable_targets(self.family, gpu)

    def shortlist(self, call: Call, gpu: Gpu) -> Shortlist:
        key = (gpu, *map(features_of, call.values.values()))
        if (found := self._shortlists.get(key)) is None:
            selection, targets = self._scope(gpu)
            found = shortlist(self.family, selection, call.values, targets, gpu.device, self.tuning)
            if len(self._shortlists) >= _SHORTLISTS_TO_KEEP:
                self._shortlists.clear()
            self._shortlists[key] = found
        return found

    def supply_outputs(self, call: Call, gpu: Gpu) -> Allocation | None:
        """Gives the call stand-ins for the outputs that it lacks. None if it may do without."""
        if call.to_allocate or not (omitted := call.omitted_outputs):
            return None
        if does_without((found := self.shortlist(call, gpu)).variants, omitted):
            return None
        from .allocation import plan_allocation

        selection, targets = self._scope(gpu)
        allocation = plan_allocation(self.family, selection, call.given, call.values, targets)
        call.stand_in(allocation.outputs)
        return allocation._replace(cell=intersection(found.cell, allocation.cell))

    def cell_of_a_miss(self, call: Call, gpu: Gpu) -> Box:
        """Where no call is taken for having its outputs allocated, as this one is not."""
        from .allocation import with_any_outputs

        selection, targets = self._scope(gpu)
        return with_any_outputs(self.family, selection, call.values, targets).cell

    def check_overlap(self, call: Call) -> None:
        """It comes last, since what a variant says of the arguments is the more basic fault."""
        check_overlap(self.family, self.pairs, call.values)

    def choose(self, call: Call, gpu: Gpu, encode: Encoder = encode_nothing) -> Choice | None:
        self.supply_outputs(call, gpu)
        return first_to_accept(self.shortlist(call, gpu).variants, call.values, gpu, encode)

    def decide(self, call: Call, gpu: Gpu, encode: Encoder = encode_nothing) -> Choice:
        if choice := self.choose(call, gpu, encode):
            self.check_overlap(call)
            return choice
        from .miss import explain_miss

        family, (selection, targets) = self.family, self._scope(gpu)
        untuned = shortlist(family, selection, call.values, targets, gpu.device).variants
        choice = first_to_accept(untuned, call.values, gpu, encode)
        if (
            choice
            and self.tuning
            and (why := self.tuning.rejection(choice.variant, gpu.device.name))
        ):
            raise CallError(
                f"{family.name}: {choice.variant} would take this call, but the tuning table "
                f"records that it gave a wrong result{why.reason and f' ({why.reason})'}. Fix it "
                "or add another, and tune again. If the rejection is mistaken, pass "
                f"`--lift {choice.variant.hash[:12]}` to `cubinet tune` and `cubinet tuning`."
            )
        raise explain_miss(family, selection, call, targets, gpu, encode)
