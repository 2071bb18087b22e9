"""Chooses the variant for a call. It asks a GPU nothing that a `Place` does not answer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ._checks import check_arguments
from ._contexts import shared_limit
from ._device import Device, described_active_clusters, device_fact
from ._dtypes import DTYPES
from ._errors import Refusal
from ._family import Family, Variant
from ._index import KIND, VALUE, Box, parse_feature
from ._interpreter import Encoder, Launch, check_limits, encode_nothing, run
from ._schema import INT64_MAX, INT64_MIN
from ._selection import Selection, is_selected, may_hold
from ._targets import Target
from ._tensor import ABSENT, NUMBER, Tensor, Value, tensor_kind
from ._tuning import Preferences

Values = Mapping[str, Value]


class Place(Protocol):
    """Where a call would run: a live context, or a description."""

    device: Device

    def active_clusters(self, variant: Variant, size: int) -> int: ...


class DescribedPlace:
    def __init__(self, device: Device) -> None:
        self.device = device

    def active_clusters(self, variant: Variant, size: int) -> int:
        return described_active_clusters(self.device, size)


class Shortlist(NamedTuple):
    variants: list[Variant]  # best first; no other variant can take the call
    cell: Box  # ranges of features within which that stays true


class Choice(NamedTuple):
    variant: Variant
    launches: list[Launch]


def feature_value(values: Values, leaf: str, part: int) -> int:
    """The twin of `feature_of` in native/routes.c."""
    value = values.get(leaf)
    if isinstance(value, Tensor):
        if part == KIND:
            return tensor_kind(DTYPES[value.dtype], len(value.shape))
        return value.shape[part] if 0 <= part < len(value.shape) else 0
    if part == KIND:
        return ABSENT if value is None else NUMBER
    return (
        value if part == VALUE and isinstance(value, int) and INT64_MIN <= value <= INT64_MAX else 0
    )


def features_of(value: Value) -> object:
    """Equal for two values whose features are all equal."""
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    return float if isinstance(value, float) else value


def wrong_assumption(variant: Variant, device: Device) -> str:
    for fact, assumed in variant._entry.assumes.items():
        if (actual := device_fact(device, fact)) != assumed:
            return f"it was built for a device with {fact} = {assumed}, and {device} has {actual}"
    return ""


def device_facts(variant: Variant, place: Place) -> list[int]:
    return [
        place.active_clusters(variant, size) if size else device_fact(place.device, name)
        for name, size in variant._plan.signature.facts
    ]


def evaluate(
    variant: Variant, values: Values, place: Place | None, encode: Encoder = encode_nothing
) -> list[Launch]:
    """The launches for a call, or a Refusal. With no place, it checks what needs no device."""
    plan = variant._plan
    if place and (problem := wrong_assumption(variant, place.device)):
        raise Refusal(problem, "device")
    variables = check_arguments(plan.signature, values)
    if variables is None or (place is None and plan.signature.facts):
        return []
    variables += device_facts(variant, place) if place else []
    variables += [0] * len(plan.signature.computed)
    run(plan.guard, variables)
    if place is None:
        return []
    launches = [x for x in run(plan.host, variables, plan.functions, encode) if 0 not in x.grid]
    limits = {function.name: shared_limit(place.device, function) for function in plan.functions}
    for launch in launches:
        check_limits(launch, limits[launch.function])
    return launches


def first_to_accept(
    variants: Sequence[Variant],
    values: Values,
    place: Place | None,
    encode: Encoder = encode_nothing,
) -> Choice | None:
    for variant in variants:
        try:
            return Choice(variant, evaluate(variant, values, place, encode))
        except Refusal:
            continue
    return None


class _Search:
    """Tests boxes against one call, and shrinks a cell round it to where each answer holds."""

    def __init__(self, family: Family, values: Values, exact: bool) -> None:
        self._features = family.features
        self._values = values
        self._exact = exact  # keep the boxes that hold the call holding the whole cell
        self._point: dict[str, int] = {}
        self.cell: Box = {}

    def holds(self, box: Box) -> bool:
        point = self._point
        for feature, (low, high) in box.items():
            if (value := point.get(feature)) is None:
                value = point[feature] = feature_value(self._values, *self._features[feature])
            if value and not low <= value <= high:
                self.shrink(
                    feature, *((INT64_MIN, low - 1) if value < low else (high + 1, INT64_MAX))
                )
                self.shrink(feature, *((1, INT64_MAX) if value > 0 else (INT64_MIN, -1)))
                return False
        if self._exact:
            for feature, bounds in box.items():
                self.shrink(feature, *(bounds if point[feature] else (0, 0)))
        return True

    def shrink(self, feature: str, low: int, high: int) -> None:
        old_low, old_high = self.cell.get(feature, (low, high))
        self.cell[feature] = (max(low, old_low), min(high, old_high))


def shortlist(
    family: Family,
    selection: Selection,
    values: Values,
    targets: Sequence[Target],
    device: Device | None = None,
    preferences: Preferences | None = None,
) -> Shortlist:
    search = _Search(family, values, exact=preferences is not None)
    variants = [
        variant
        for target in targets
        for variant in family.walk(target, lambda b: may_hold(selection, b) and search.holds(b.box))
        if is_selected(selection, variant) and search.holds(variant._entry.box)
    ]
    if device:
        variants = [variant for variant in variants if not wrong_assumption(variant, device)]
    variants.sort(key=lambda v: (v._entry.fixed, v._target.specificity, -v._entry.order))
    variants.reverse()
    if preferences and variants:
        point = {f: feature_value(values, *parse_feature(f)) for f in preferences.features}
        nearest, ranges = preferences.snap(point)
        for feature, bounds in ranges.items():
            search.shrink(feature, *bounds)
        # Only variants that differ in tune axes alone were measured against each other.
        axes = [axis.name for axis in family.interface.axes if axis.role != "tune"]
        rivals = {axis: variants[0]._entry.params[axis] for axis in axes}
        measured = [variant for variant in variants if is_selected(rivals, variant)]
        measured.sort(key=lambda variant: preferences.rank(variant.hash, nearest))
        others = [variant for variant in variants if not is_selected(rivals, variant)]
        variants = [v for v in measured + others if v.hash not in preferences.rejected]
    return Shortlist(variants, search.cell)
