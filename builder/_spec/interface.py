"""Works out a kernel's interface: its arguments, and which axes a call's arguments determine."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from runtime._formats.index import TENSOR_KINDS, Argument, Axis, Interface, Sharing
from runtime._formats.signature import MAX_LEAVES

from .._errors import SpecError
from .formulas import Formula
from .jobs import Job
from .leading import leading_groups
from .model import ArgSpec, AxisSpec, Spec, walk_args
from .scope import VariantScope
from .signature import read_shape
from .values import as_stored

_VALUES_TO_LIST = 64

Visible = list[tuple[ArgSpec, tuple[Formula, ...]]]
Extents = tuple[int | None, ...]  # None where an extent is not fixed


def _visible(spec: Spec) -> Visible:
    """The arguments whose presence, dtype or shape a call shows. A default hides presence."""
    return [
        (arg, conditions)
        for arg, conditions in walk_args(spec.args)
        if arg.from_caller and "default" not in arg.keys
    ]


def axes_behind(spec: Spec, formulas: Iterable[Formula]) -> set[str]:
    names: set[str] = set()
    pending = list(formulas)
    while pending:
        new = pending.pop().names - names
        names |= new
        pending += [(spec.device | spec.lets)[n] for n in new if n in spec.lets or n in spec.device]
    return names & {axis.name for axis in spec.axes}


def _appearance(visible: Visible, scope: VariantScope) -> tuple[tuple[Any, ...], Extents]:
    """What a call to this variant looks like: (presence, dtypes and ranks; extents)."""
    outline: list[Any] = []
    extents: list[int | None] = []
    for arg, conditions in visible:
        present = all(condition.holds(scope) for condition in conditions)
        count = arg.keys["count"](scope) if present and "count" in arg.keys else int(present)
        outline.append(count)
        if count and arg.kind in TENSOR_KINDS:
            shape = read_shape(arg.keys["shape"], scope)
            outline.append((arg.keys[arg.kind].dtype(scope), len(shape)))
            extents += [term if type(term) is int else None for term in shape]
    return tuple(outline), tuple(extents)


def _confusable(
    group: dict[Extents, list[dict[str, Any]]], settles: Callable[[dict[str, Any]], bool]
) -> Iterable[list[dict[str, Any]]]:
    """Sets of variants that one call fits equally well."""
    yield from group.values()
    by_pattern: dict[frozenset[int], list[Extents]] = {}
    for extents in group:
        fixed = frozenset(i for i, extent in enumerate(extents) if extent is not None)
        by_pattern.setdefault(fixed, []).append(extents)
    # [m, 64] and [64, n] both fit a square call, unless a [64, 64] is there to win it.
    for one, other in itertools.combinations(by_pattern, 2):
        if one < other or other < one:
            continue
        shared = sorted(one & other)
        matching: dict[Extents, list[Extents]] = {}
        for extents in by_pattern[other]:
            matching.setdefault(tuple(extents[i] for i in shared), []).append(extents)
        for a in by_pattern[one]:
            for b in matching.get(tuple(a[i] for i in shared), ()):
                both = tuple(x or y for x, y in zip(a, b, strict=True))
                if not any(map(settles, group.get(both, ()))):
                    yield [group[a][0], group[b][0]]


def _always_there(
    spec: Spec, jobs: Sequence[Job], axes: Sequence[AxisSpec]
) -> Callable[[dict[str, Any]], bool]:
    """Whether `where` keeps a setting of these axes, and `when` treats it like the others."""
    names = [axis.name for axis in axes]
    kept = {repr([job.params[name] for name in names]) for job in jobs}
    even_handed = not axes_behind(spec, spec.when).intersection(names)
    return lambda setting: even_handed and repr(as_stored(tuple(setting.values()))) in kept


def _shown_by(arg: ArgSpec) -> list[Formula]:
    """The formulas whose values can be read off the argument of a call."""
    return [arg.keys[key] for key in ("shape", "count", *TENSOR_KINDS) if key in arg.keys]


def _inferred_axes(spec: Spec, jobs: Sequence[Job]) -> set[str]:
    """Judged on the whole matrix, so that `where` cannot make a choice for the caller."""
    visible = _visible(spec)
    formulas = [f for arg, ifs in visible for f in (*ifs, *_shown_by(arg))]
    inferred = axes_behind(spec, formulas)
    axes = [axis for axis in spec.axes if axis.name in inferred]
    others = {axis.name: axis.values[0] for axis in spec.axes}
    for target in spec.targets:
        groups: dict[tuple[Any, ...], dict[Extents, list[dict[str, Any]]]] = {}
        for values in itertools.product(*(axis.values for axis in axes)):
            setting = {axis.name: value for axis, value in zip(axes, values, strict=True)}
            try:
                outline, extents = _appearance(
                    visible, VariantScope(spec, target, others | setting)
                )
            except SpecError:  # `where` leaves it out, or expanding the spec would have failed.
                continue
            groups.setdefault(outline, {}).setdefault(extents, []).append(setting)
        settles = _always_there(spec, [job for job in jobs if job.target == target], axes)
        for group in groups.values():
            for first, *rest in _confusable(group, settles):
                inferred -= {name for other in rest for name in first if other[name] != first[name]}
    return inferred


def _decided_by(spec: Spec) -> dict[str, str]:
    """Which axis to extend when a call's dtype, extent or presence finds no variant."""
    axes = {axis.name for axis in spec.axes}
    found: dict[str, str] = {}
    for arg, conditions in _visible(spec):
        texts = {
            "dtype": arg.keys[arg.kind].text,
            "given": conditions[0].text if conditions else "",
        }
        if "shape" in arg.keys:
            texts |= {f"shape[{i}]": text for i, text in enumerate(arg.keys["shape"].items)}
        found |= {f"{arg.name}.{part}": text for part, text in texts.items() if text in axes}
    return found | _decided_through_expressions(spec, set(found.values()))


def _decided_through_expressions(spec: Spec, named: set[str]) -> dict[str, str]:
    """Axes that nothing shows but an expression in an output, as in `f32 if wide else dtype`."""
    shown, behind_outputs = set(named), {}
    for arg, conditions in _visible(spec):
        formulas = _shown_by(arg)
        shown |= axes_behind(spec, conditions)
        if arg.kind == "output":
            behind_outputs[arg.name] = axes_behind(spec, formulas)
        else:
            shown |= axes_behind(spec, formulas)
    return {
        f"{name}.choice of {axis}": axis
        for name, axes in behind_outputs.items()
        for axis in sorted(axes - shown)
    }


def _arguments(spec: Spec, jobs: Sequence[Job]) -> tuple[Argument, ...]:
    arguments = []
    for arg, conditions in walk_args(spec.args):
        if arg.from_caller:
            items = None
            if "count" in arg.keys:
                items = max(
                    sum(rule.name.startswith(f"{arg.name}[") for rule in job.recipe.signature.rules)
                    for job in jobs
                )
            optional = bool(conditions) or "default" in arg.keys
            arguments.append(Argument(arg.name, arg.kind, optional, items))
    if max(len(arguments), sum(len(argument.leaves) for argument in arguments)) > MAX_LEAVES:
        raise spec.location.error(f"expected at most {MAX_LEAVES} arguments, counting list items.")
    return tuple(arguments)


def _sharing(spec: Spec) -> Sharing:
    args = [arg for arg, _ in walk_args(spec.args)]
    return Sharing(
        {
            arg.name: tuple(sorted({node.text for node in arg.in_place}))
            for arg in args
            if arg.in_place
        },
        tuple(arg.name for arg in args if arg.overlaps_any),
    )


def make_interface(spec: Spec, jobs: Sequence[Job]) -> Interface:
    inferred = _inferred_axes(spec, jobs)
    axes = []
    for axis in spec.axes:
        settled = axis.name in inferred or len(axis.values) == 1
        role = "tune" if axis.tunes else "inferred" if settled else "selected"
        values = tuple(as_stored(axis.values)) if len(axis.values) <= _VALUES_TO_LIST else None
        default = (as_stored(spec.defaults[axis.name]),) if axis.name in spec.defaults else ()
        axes.append(Axis(axis.name, role, values, default))
    name = "".join(c if c.isprintable() else "?" for c in spec.location.path.name)
    arguments = _arguments(spec, jobs)
    declared = _sharing(spec), leading_groups(spec, jobs)
    return Interface(arguments, tuple(axes), name, spec.lines, _decided_by(spec), *declared)
