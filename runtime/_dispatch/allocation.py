"""Works out which outputs a call needs but leaves out, and what they must be like."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

from .._arguments.folding import trailing_axes_by_leaf
from .._arguments.outputs import LEADING, Output, Source
from .._arguments.tensor import Tensor, Values
from .._errors import Refusal, UnknownOutput, listed
from .._formats.family import Family, StoredVariant
from .._formats.index import ABSENT, NUMBER, Box, Interface
from .._formats.schema import INT64_MAX
from .._formats.signature import Signature, TensorRule
from .._formats.targets import Target
from .._records import Record
from .checks import scalar_words
from .derived_extents import derived_extent
from .search import Shortlist, intersection, shortlist, sizes_of
from .selection import Selection, is_selected


class Allocation(Record):
    outputs: list[Output]  # empty if the call needs none, or no variant could take it
    cell: Box  # ranges of features within which that stays true
    rests_on: set[
        str
    ]  # the features that fix their extents; a tensor's kind stands for its strides


def _hidden_axes(interface: Interface, selection: Selection, omitted: Collection[str]) -> set[str]:
    """Those that only omitted outputs would show, and that are still open."""
    shown = {x for s, x in interface.decided_by.items() if s.partition(".")[0] not in omitted}
    several = {a.name for a in interface.axes if a.role == "inferred" and len(a.values or ()) != 1}
    return several.intersection(interface.decided_by.values()) - shown - selection.keys()


def _omitted(interface: Interface, values: Values) -> dict[str, list[str]]:
    return {
        a.name: a.leaves
        for a in interface.arguments
        if a.kind == "output" and all(values[leaf] is None for leaf in a.leaves)
    }


def open_outputs(interface: Interface, selection: Selection, values: Values) -> list[str]:
    """The leaves that may be allocated. An extra that callers ask for by passing it is not one."""
    omitted = _omitted(interface, values)
    hidden = _hidden_axes(interface, selection, omitted)
    unasked = hidden - {axis.name for axis in interface.axes if any(axis.default)}
    return [
        leaf
        for name, leaves in omitted.items()
        if interface.decided_by.get(f"{name}.given") not in unasked
        for leaf in leaves
    ]


def hidden_defaults(interface: Interface, selection: Selection, values: Values) -> dict[str, Any]:
    """The defaults that stand in for what the omitted outputs would have shown."""
    hidden = _hidden_axes(interface, selection, _omitted(interface, values))
    return {a.name: a.default[0] for a in interface.axes if a.name in hidden and a.default}


def _with_defaults(family: Family, selection: Selection, values: Values) -> dict[str, Any]:
    """What to compute is never guessed, so a dtype or an extent needs a default or `select`."""
    interface, completed = family.interface, dict(selection)
    hidden = _hidden_axes(interface, selection, _omitted(interface, values))
    defaults = hidden_defaults(interface, selection, values)
    leaves = {leaf.partition("[")[0] for leaf in open_outputs(interface, selection, values)}
    for subject, axis in interface.decided_by.items():
        name, _, part = subject.partition(".")
        if axis in hidden and name in leaves and axis not in defaults:
            why = f"its {part} (the axis '{axis}') does not follow from the other arguments"
            raise UnknownOutput(family.name, name, why, f", or call .select({axis}=...) first")
    return completed | defaults


def _nesting(
    rule: TensorRule, leading: int, signature: Signature, strides: dict[str, int]
) -> tuple[tuple[int, int], ...]:
    """Fixed strides lie innermost, and the other axes are in row-major order."""
    multiples = {dim.name: strides.get(dim.name, dim.multiple_of) for dim in signature.dims}
    axes = range(len(rule.shape) - 1, max(leading, 1) - 2, -1)
    steps = [(axis, rule.strides[axis] if rule.strides else 1) for axis in axes]
    steps.sort(key=lambda step: step[1] if isinstance(step[1], int) else INT64_MAX)
    return tuple(
        (max(axis - leading, LEADING), max(term if isinstance(term, int) else multiples[term], 1))
        for axis, term in steps
    )


def outputs_of(
    variant: StoredVariant, values: Values, leaves: Collection[str]
) -> tuple[list[Output], set[str]] | None:
    """What one variant would have at these leaves, and the features that this rests on.

    None if the other tensors are not of its shapes.
    """
    family, signature = variant.family, variant.plan.signature
    trailing = trailing_axes_by_leaf(family.interface)
    known: dict[str, int] = {}
    features: dict[str, str] = {}
    sources: dict[str, Source] = {}
    strides: dict[str, int] = {}
    fixed, rests_on, outputs = set(), set(), []
    for rule in signature.tensors:
        if rule.name in leaves:
            continue
        if not isinstance(given := values[rule.name], Tensor) or len(given.shape) != len(
            rule.shape
        ):
            return None
        for axis, (term, extent) in enumerate(zip(rule.shape, given.shape, strict=True)):
            if isinstance(term, int):
                if term != extent:
                    return None
                fixed.add(f"{rule.name}.shape[{axis}]")
            elif term not in known:
                known[term], features[term] = extent, f"{rule.name}.shape[{axis}]"
                from_end = min(len(rule.shape) - axis, trailing.get(rule.name, len(rule.shape)))
                sources[term] = Source(rule.name, from_end)
        steps = zip(rule.strides or (), given.shape, given.strides, strict=False)
        for term, extent, step in steps:
            if isinstance(term, str) and extent > 1:
                strides[term], features[term] = step, features.get(term, f"{rule.name}.kind")
    for scalar in signature.scalars:
        with contextlib.suppress(Refusal):
            word, is_given = scalar_words(scalar, values[scalar.name])
            for name, value in ((".value", word), (".given", is_given), ("", word)):
                known.setdefault(scalar.name + name, value)
                features.setdefault(scalar.name + name, f"{scalar.name}.value")

    def extent_of(leaf: str, term: int | str) -> Source | int:
        if isinstance(term, int):
            rests_on.update(fixed)
            return term
        if term in sources:
            return sources[term]
        found = (
            (known[term], [term]) if term in known else derived_extent(variant.plan, term, known)
        )
        if not found:
            why = f"its shape does not follow from the other arguments: none gives {term}"
            raise UnknownOutput(family.name, leaf, why)
        rests_on.update(features[name] for name in found[1])
        return found[0]

    for rule in signature.tensors:
        if rule.name in leaves:
            count = len(rule.shape) - trailing.get(rule.name, len(rule.shape))
            extents = [extent_of(rule.name, term) for term in rule.shape]
            lead = extents[0] if count and isinstance(extents[0], Source) else None
            count *= lead is not None  # A scalar may give a leading dim, which is then one axis.
            rests_on.update(features[dim] for dim in strides.keys() & set(rule.strides or ()))
            nesting = _nesting(rule, count, signature, strides)
            outputs.append(Output(rule.name, rule.dtype, lead, tuple(extents[count:]), nesting))
    return outputs, rests_on


def with_any_outputs(
    family: Family, selection: Selection, values: Values, targets: Sequence[Target]
) -> Shortlist:
    """The variants that might take the call if it had the right outputs where it has none."""
    presence = {
        f"{leaf}.kind": (ABSENT, ABSENT) if values[leaf] is None else (NUMBER, INT64_MAX)
        for leaf, kind in family.leaf_kinds.items()
        if kind == "output"
    }
    leaves = open_outputs(family.interface, selection, values)
    variants, cell = shortlist(family, selection, values, targets, unknown=leaves)
    return Shortlist(variants, intersection(cell, presence))


def plan_allocation(
    family: Family, selection: Selection, given: Values, values: Values, targets: Sequence[Target]
) -> Allocation:
    """For a call that no variant takes as it is. `values` is `given`, folded."""
    leaves = open_outputs(family.interface, selection, values)
    variants, cell = with_any_outputs(family, selection, values, targets)
    selection = _with_defaults(family, selection, values)
    variants = [variant for variant in variants if is_selected(selection, variant)]
    options = [found for v in variants if (found := outputs_of(v, values, leaves))]
    fewest = min((len(outputs) for outputs, _ in options), default=0)
    options = [option for option in options if len(option[0]) == fewest]
    if not fewest:
        return Allocation([], cell, set())
    forms = {
        listed(f"{x.leaf} as {x.dtype} {x.layout(given)[0]}" for x in outputs)
        for outputs, _ in options
    }
    if len(forms) > 1:
        why = f"it does not follow from the other arguments: variants have {listed(sorted(forms))}"
        raise UnknownOutput(family.name, options[0][0][0].leaf, why, ", or `select` among them")
    # Extents that are copied hold for the most calls, and the least padding suits most variants.
    outputs, rests_on = min(options, key=lambda option: len(option[1]))
    plainest, _ = min(options, key=lambda option: sum(n for x in option[0] for _, n in x.nesting))
    outputs = [x._replace(nesting=y.nesting) for x, y in zip(outputs, plainest, strict=True)]
    size = sizes_of(values)
    return Allocation(outputs, cell | {name: (size(name),) * 2 for name in rests_on}, rests_on)
