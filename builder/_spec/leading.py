"""Finds the tensors whose leading axes the launcher folds, and checks that it can."""

import itertools
from collections.abc import Sequence

from .jobs import Job
from .model import Spec, walk_args


def leading_groups(spec: Spec, jobs: Sequence[Job]) -> tuple[dict[str, int], ...]:
    """The launcher folds before it dispatches, so all variants must agree on what it folds."""
    leading = {name for name, dim in spec.dims.items() if dim.leading}
    if not leading:
        return ()
    places = {arg.name: arg.location for arg, _ in walk_args(spec.args)}
    trailing: dict[str, int | None] = {}
    counts: dict[str, set[int]] = {}
    users: dict[object, set[str]] = {}
    for rule in dict.fromkeys(rule for job in jobs for rule in job.recipe.signature.tensors):
        name, shape = rule.name.partition("[")[0], f"[{', '.join(map(str, rule.shape))}]"
        dims = list(itertools.takewhile(leading.__contains__, rule.shape))
        if stray := leading.intersection(rule.shape[len(dims) :] + (rule.strides or ())):
            raise places[name].error(
                f"expected the leading dim {min(stray)} only at the start of a shape, got it "
                f"later or as a stride (shape {shape}). Move it, or remove its `leading`."
            )
        after = len(rule.shape) - len(dims) if dims else None
        if trailing.setdefault(name, after) != after:
            raise places[name].error(
                "expected a leading dim in every variant or in none, and always the same number of "
                f"axes after it; got the shape {shape} in only some. Split the spec."
            )
        for dim in dims:
            users.setdefault(dim, set()).add(name)
            counts.setdefault(name, set()).add(len(dims))
    for name, found in counts.items():
        if 1 not in found:
            raise places[name].error(
                f"expected a variant with one leading dim, got only variants with {min(found)} or "
                "more. A contiguous tensor is always folded to one, so none would take it."
            )
    groups: list[set[str]] = []
    for names in users.values():
        joined = names.union(*(group for group in groups if group & names))
        groups = [*(group for group in groups if not group & names), joined]
    ordered = sorted(map(sorted, groups))
    return tuple({name: trailing[name] or 0 for name in group} for group in ordered)
