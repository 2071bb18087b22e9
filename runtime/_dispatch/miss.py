"""Words for a call that no variant takes: why the nearest refused, and what would cover it."""

import contextlib
import heapq
import itertools
from collections.abc import Collection, Sequence

from .._arguments.binding import Call
from .._arguments.folding import fold, why_not_folded
from .._arguments.outputs import stand_ins
from .._arguments.tensor import Tensor, Values
from .._errors import CallError, DeviceError, Error, Refusal, UnknownOutput
from .._formats.family import Family, StoredVariant
from .._formats.index import Box, Branch
from .._formats.interpreter import Encoder, encode_nothing
from .._formats.targets import Target
from .allocation import open_outputs, outputs_of
from .checks import check_shapes
from .evaluation import evaluate
from .gpu import Gpu, wrong_assumption
from .search import feature_value
from .selection import Selection, is_selected, may_hold

_VARIANTS_TO_TRY = 24
_PAGES_TO_READ = 64
_REASONS_TO_SHOW = 4


def _nearest(
    family: Family,
    selection: Selection,
    values: Values,
    targets: Sequence[Target],
    unknown: Collection[str],
) -> list[StoredVariant]:
    """Those whose boxes the call misses in the fewest features, by a best-first search."""

    def distance(box: Box) -> tuple[int, float]:
        gaps = [
            max(low - value, value - high) / max(abs(value), abs(low), abs(high))
            for feature, (low, high) in box.items()
            if (value := feature_value(values, *family.features[feature]))
            and not low <= value <= high
            and family.features[feature][0] not in unknown
        ]
        return len(gaps), sum(gaps)

    queue: list[tuple[tuple[int, float], int, Target, Branch | StoredVariant]] = []
    tickets = itertools.count()

    def open_page(target: Target, digest: str | None) -> None:
        page, variants = family.page(target, digest)
        for branch in page.branches:
            if may_hold(selection, branch):
                heapq.heappush(queue, (distance(branch.box), next(tickets), target, branch))
        for variant in variants:
            if is_selected(selection, variant):
                heapq.heappush(queue, (distance(variant.entry.box), next(tickets), target, variant))

    for target in targets:
        open_page(target, None)
    found: list[StoredVariant] = []
    pages = 0
    while queue and len(found) < _VARIANTS_TO_TRY:
        _, _, target, item = heapq.heappop(queue)
        if isinstance(item, StoredVariant):
            found.append(item)
        elif (pages := pages + 1) <= _PAGES_TO_READ:
            open_page(target, item.page)
    return found


def _observed(values: Values, subject: str) -> object:
    """What a call shows for `x.dtype`, `x.shape[1]` or `x.given`; None if it shows nothing."""
    leaf, _, part = subject.rpartition(".")
    value = values.get(leaf)
    if part == "given":
        return ("missing" if value is None else "given") if leaf in values else None
    if not isinstance(value, Tensor):
        return None
    return (
        value.dtype
        if part == "dtype"
        else {f"shape[{i}]": n for i, n in enumerate(value.shape)}.get(part)
    )


def _disagreement(family: Family, values: Values, refusal: Refusal) -> str:
    """No build can cover a call whose arguments give one axis two values."""
    decided_by = family.interface.decided_by
    axis = decided_by.get(refusal.subject)
    shown = {s: _observed(values, s) for s, name in decided_by.items() if name == axis}
    shown = {subject: value for subject, value in shown.items() if value is not None}
    if len(set(shown.values())) < 2:
        return ""
    return ", ".join(
        f"{subject.removesuffix('.given')} is {value}" for subject, value in shown.items()
    )


def _spec_line(family: Family, refusal: Refusal) -> str:
    interface, subject = family.interface, refusal.subject

    def cite(*keys: str) -> str:
        key = next((key for key in keys if key in interface.lines), None)
        return f"`{key}` ({interface.spec}:{interface.lines[key]})" if key else ""

    name = interface.decided_by.get(subject)
    if axis := next((axis for axis in interface.axes if axis.name == name), None):
        line = cite(f"matrix.{axis.name}", f"tune.{axis.name}")
        actual = str(refusal.actual).lower() if type(refusal.actual) is bool else refusal.actual
        if refusal.actual not in (axis.values or ()):
            return f"add {actual} to {line}"
        where = cite("where")
        return (
            f"keep the variant with {axis.name} = {actual}: {line} lists it, but "
            f"{where + ', ' if where else ''}a selection or a packed subset leaves it out"
        )
    if subject.startswith("dims."):
        lines = " or ".join(filter(None, (cite(subject), cite("when"))))
    else:
        argument = subject.partition(".")[0].partition("[")[0]
        lines = cite(subject) if subject in ("when", "device") else cite(f"args.{argument}")
    return f"change {lines}" if lines else ""


def _refusal(
    variant: StoredVariant,
    given: Values,
    unknown: Collection[str],
    gpu: Gpu | None,
    encode: Encoder,
) -> Refusal | None:
    """It never blames the lack of an output that would have been allocated."""
    family, signature = variant.family, variant.plan.signature
    values = fold(family.interface, given)
    try:
        if any(rule.name in unknown for rule in signature.tensors):
            others = tuple(rule for rule in signature.tensors if rule.name not in unknown)
            check_shapes(others, values, {})
            with contextlib.suppress(UnknownOutput):
                outputs, _ = outputs_of(variant, values, unknown) or ([], ())
                values = fold(family.interface, {**given, **stand_ins(family.name, outputs, given)})
            encode = encode_nothing
        evaluate(variant, values, gpu, encode)
    except Refusal as refusal:
        return refusal
    return None


def explain_miss(
    family: Family,
    selection: Selection,
    call: Call,
    targets: Sequence[Target],
    gpu: Gpu | None,
    encode: Encoder = encode_nothing,
) -> Error:
    given, values = call.given, call.values
    unknown = open_outputs(family.interface, selection, values) if call.omitted_outputs else []
    nearest = _nearest(family, selection, values, targets, unknown)
    refusals: dict[str, tuple[Refusal, list[StoredVariant]]] = {}
    for variant in nearest:
        if refusal := _refusal(variant, given, unknown, gpu, encode):
            refusals.setdefault(str(refusal), (refusal, []))[1].append(variant)
    lines = [f"{family.name}: no variant takes this call."]
    lines += (f"  {reason}" for reason in why_not_folded(family.interface, given))
    for reason, (_, variants) in list(refusals.items())[:_REASONS_TO_SHOW]:
        others = " and others" if len(variants) > 1 else ""
        lines.append(f"  {variants[0]}{others}: {reason.rstrip('.')}.")
    if not refusals:
        chosen = ", ".join(f"{axis}={value}" for axis, value in selection.items())
        lines.append(f"  The bundle has none with {chosen} for this device.")
    elif conflict := _disagreement(family, values, first := next(iter(refusals.values()))[0]):
        lines.append(f"These arguments must agree: {conflict}.")
    elif remedy := _spec_line(family, first):
        lines.append(f"To cover it as it is, {remedy}, and build again.")
    wrong_gpu = gpu and nearest and all(wrong_assumption(v, gpu.device) for v in nearest)
    return (DeviceError if wrong_gpu else CallError)("\n".join(lines))
