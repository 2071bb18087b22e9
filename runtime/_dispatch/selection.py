"""Axis values that narrow a kernel's variants."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .._errors import CallError, did_you_mean, listed
from .._formats.dtypes import DTYPES, find_dtype
from .._formats.family import Family, StoredVariant
from .._formats.index import Branch

Selection = Mapping[str, Any]


def may_hold(selection: Selection, branch: Branch) -> bool:
    return all(value in branch.axes.get(axis, (value,)) for axis, value in selection.items())


def is_selected(selection: Selection, variant: StoredVariant) -> bool:
    return all(variant.entry.params[axis] == value for axis, value in selection.items())


def _as_stored(value: Any) -> Any:
    if hasattr(value, "tolist") and not isinstance(value, type):  # NumPy's numbers and arrays
        return value.tolist()
    if isinstance(value, (list, tuple)):
        return [_as_stored(item) for item in value]
    return value


def _spelt_as_dtype(value: Any) -> Any:
    if isinstance(value, list):
        return [_spelt_as_dtype(item) for item in value]
    dtype = find_dtype(value)
    return dtype.name if dtype else value


def _exists(family: Family, selection: Selection) -> bool:
    return any(
        is_selected(selection, variant)
        for target in family.indexes
        for variant in family.walk(target, lambda branch: may_hold(selection, branch))
    )


def narrow(family: Family, selection: Selection, axes: Mapping[str, Any]) -> dict[str, Any]:
    narrowed = dict(selection)
    names = [axis.name for axis in family.interface.axes]
    for axis, given in axes.items():
        if axis not in names:
            raise CallError(
                f"{family.name}: select: there is no axis '{axis}'; the axes are "
                f"{listed(names)}.{did_you_mean(axis, names)}"
            )
        value = _as_stored(given)
        for spelling in (value, _spelt_as_dtype(value)):
            if narrowed.get(axis, spelling) == spelling and _exists(
                family, {**narrowed, axis: spelling}
            ):
                narrowed[axis] = spelling
                break
        else:
            left = (v.entry.params[axis] for v in family.variants() if is_selected(narrowed, v))
            values = list(dict.fromkeys(map(str, left)))
            given_text = ", ".join(f"{key}={item}" for key, item in narrowed.items())
            raise CallError(
                f"{family.name}: select: expected {axis} to be one of {listed(values)}"
                f"{f' (with {given_text})' if narrowed else ''}, got {given!r}."
                + did_you_mean(given, [v for v in values if v in DTYPES or v.isidentifier()])
            )
    return narrowed


def complete(family: Family, selection: Selection) -> dict[str, Any]:
    """Adds the spec's defaults. What to compute is never guessed, even among one variant."""
    completed = dict(selection)
    for axis in family.interface.axes:
        if axis.role == "selected" and axis.name not in selection:
            if not axis.default:
                values = listed(map(repr, axis.values)) if axis.values else "many values"
                raise CallError(
                    f"{family.name}: the arguments do not determine the axis '{axis.name}' "
                    f"({values}). Call .select({axis.name}=...) first, or name it under "
                    f"`defaults` in {family.interface.spec}."
                )
            completed[axis.name] = axis.default[0]
    return completed
