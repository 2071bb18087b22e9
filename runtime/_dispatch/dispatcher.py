"""Decides the calls of one kernel: which variant takes each, or why none does."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._arguments.binding import Call
from .._errors import CallError
from .._formats.device import Device
from .._formats.family import Family, StoredVariant
from .._formats.interpreter import Encoder, encode_nothing
from .evaluation import Choice, first_to_accept
from .gpu import Gpu, runnable_targets
from .overlap import check_overlap, pairs_to_check
from .search import Shortlist, features_of, shortlist
from .selection import Selection, complete, is_selected, narrow

if TYPE_CHECKING:
    from .preferences import Preferences, Tuning

_SHORTLISTS_TO_KEEP = 256


class Dispatcher:
    """A kernel's variants, narrowed by a selection and ordered by a tuning table."""

    def __init__(self, family: Family, selection: Selection, tuning: "Tuning | None") -> None:
        self.family = family
        self.selection = selection
        self.pairs = pairs_to_check(family.interface)
        self.tuning = tuning
        self._shortlists: dict[tuple[object, ...], Shortlist] = {}

    def narrowed(self, axes: Mapping[str, Any]) -> "Dispatcher":
        return Dispatcher(self.family, narrow(self.family, self.selection, axes), self.tuning)

    def variants(self) -> list[StoredVariant]:
        return [v for v in self.family.variants() if is_selected(self.selection, v)]

    def preferences(self, device: Device) -> "Preferences | None":
        return self.tuning.preferences(self.family.name, device.name) if self.tuning else None

    def read(self, args: Sequence[Any], kwargs: Mapping[str, Any], defer: bool = False) -> Call:
        return Call(self.family.name, self.family.interface.arguments, args, kwargs, defer)

    def shortlist(self, call: Call, gpu: Gpu) -> Shortlist:
        family, device = self.family, gpu.device
        key = (gpu, *map(features_of, call.values.values()))
        if (found := self._shortlists.get(key)) is None:
            selection, targets = complete(family, self.selection), runnable_targets(family, gpu)
            found = shortlist(family, selection, call.values, targets, device, self.tuning)
            if len(self._shortlists) >= _SHORTLISTS_TO_KEEP:
                self._shortlists.clear()
            self._shortlists[key] = found
        return found

    def check_overlap(self, call: Call) -> None:
        """It comes last, since what a variant says of the arguments is the more basic fault."""
        check_overlap(self.family, self.pairs, call.values)

    def decide(self, call: Call, gpu: Gpu, encode: Encoder = encode_nothing) -> Choice:
        if choice := first_to_accept(self.shortlist(call, gpu).variants, call.values, gpu, encode):
            self.check_overlap(call)
            return choice
        from .miss import explain_miss

        family = self.family
        selection, targets = complete(family, self.selection), runnable_targets(family, gpu)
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
        raise explain_miss(family, selection, call.values, targets, gpu, encode)
