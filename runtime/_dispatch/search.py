"""Searches the index for the variants that might take a call, and puts them in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING

from .._arguments.tensor import Tensor, Value, Values
from .._formats.device import Device
from .._formats.dtypes import DTYPES
from .._formats.family import Family, StoredVariant
from .._formats.index import ABSENT, KIND, NUMBER, VALUE, Box, parse_feature, tensor_kind
from .._formats.schema import INT64_MAX, INT64_MIN
from .._formats.targets import Target
from .._records import Record
from .gpu import wrong_assumption
from .selection import Selection, is_selected, may_hold

if TYPE_CHECKING:
    from .preferences import Tuning


class Shortlist(Record):
    variants: list[StoredVariant]  # best first; no other variant can take the call
    cell: Box  # ranges of features within which that stays true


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


class _Search:
    """Tests boxes against one call, and shrinks a cell round it to where each answer holds."""

    def __init__(
        self, family: Family, values: Values, exact: bool, unknown: Collection[str]
    ) -> None:
        self._unknown = unknown  # leaves that any box holds
        self._features = family.features
        self._values = values
        self._exact = exact  # keep the boxes that hold the call holding the whole cell
        self._point: dict[str, int] = {}
        self.cell: Box = {}

    def holds(self, box: Box) -> bool:
        point = self._point
        if self._unknown:
            box = {f: span for f, span in box.items() if self._features[f][0] not in self._unknown}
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


def does_without(variants: Iterable[StoredVariant], leaves: set[str]) -> bool:
    """Whether one of them has none of these tensors."""
    return any(leaves.isdisjoint(rule.name for rule in v.plan.signature.tensors) for v in variants)


def intersection(one: Box, other: Box) -> Box:
    shared = one.keys() & other.keys()
    narrowed = {f: (max(one[f][0], other[f][0]), min(one[f][1], other[f][1])) for f in shared}
    return one | other | narrowed


def in_dispatch_order(variants: Iterable[StoredVariant]) -> list[StoredVariant]:
    """The most fixed extents first, then the most specific target, then the spec's order."""
    return sorted(
        variants, key=lambda v: (v.entry.fixed, v.target.specificity, -v.entry.order), reverse=True
    )


def sizes_of(values: Values) -> Callable[[str], int]:
    return lambda feature: feature_value(values, *parse_feature(feature))


def shortlist(
    family: Family,
    selection: Selection,
    values: Values,
    targets: Sequence[Target],
    device: Device | None = None,
    tuning: Tuning | None = None,
    unknown: Collection[str] = (),
) -> Shortlist:
    model = device.name if device else None
    preferences = tuning.preferences(family.name, model) if tuning else None
    search = _Search(family, values, bool(unknown) or preferences is not None, unknown)
    variants = [
        variant
        for target in targets
        for variant in family.walk(target, lambda b: may_hold(selection, b) and search.holds(b.box))
        if is_selected(selection, variant) and search.holds(variant.entry.box)
    ]
    if device:
        variants = [variant for variant in variants if not wrong_assumption(variant, device)]
    if tuning:
        variants = [variant for variant in variants if not tuning.rejection(variant, model)]
    variants = in_dispatch_order(variants)
    if preferences and len(variants) > 1:
        nearest, ranges = preferences.snap(sizes_of(values))
        for feature, bounds in ranges.items():
            search.shrink(feature, *bounds)
        variants = preferences.order(variants, nearest)
    return Shortlist(variants, search.cell)
