"""Measures a kernel's cases, and names a winner for each."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from .._dispatch.evaluation import evaluate
from .._errors import CallError, Refusal
from .._formats.family import StoredVariant
from .agreement import Tolerance, Verdict
from .sizes import features_of
from .trial import Case, run_trial, takes

_TIE = 1.01  # Within this of the fastest, the spec's order decides, so that noise does not.


class Measurement(NamedTuple):
    """What tuning found for one call."""

    gpu: str
    sizes: dict[str, int]
    variants: list[StoredVariant]  # the rivals, whether or not they take this call
    winner: StoredVariant | None
    microseconds: dict[StoredVariant, float]
    rejected: dict[StoredVariant, str]
    problem: str  # why the call could not be judged; usually empty
    barred: tuple[StoredVariant, ...] = ()  # right at these sizes, but rejected at others


class Rejections(Protocol):
    def is_rejected(self, variant: StoredVariant, gpu: str) -> bool: ...

    def reject(self, result: Measurement) -> None: ...


def check_tolerance(rtol: object, atol: object) -> Tolerance:
    numbers: list[float | None] = []
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is None:
            numbers.append(None)
        elif isinstance(value, (int, float)) and 0 <= value < math.inf:
            numbers.append(float(value))
        else:
            raise CallError(f"{name}: expected a finite number from 0, got {value!r}.")
    return Tolerance(*numbers)


def _why_idle(case: Case) -> str:
    context = case.context
    try:
        with context.made_current():
            evaluate(case.rivals[0], case.values, context, context.encode)
    except Refusal as refusal:
        return f"no variant takes it: {str(refusal).rstrip('.')}"
    return "it launches nothing"


def _measure(
    case: Case, tolerance: Tolerance, pdl: bool, rejections: Rejections
) -> Measurement | None:
    context = case.context
    rivals = [variant for variant in case.rivals if takes(variant, case.values, context)]
    sizes = features_of((rivals or case.rivals)[0].plan.signature, case.values)
    result = Measurement(context.device.name or "", sizes, list(case.rivals), None, {}, {}, "")
    if not rivals:
        warnings.warn(f"{describe(result)} is left out: {_why_idle(case)}.", RuntimeWarning, 4)
        return None

    def judged(verdict: Verdict) -> None:
        rejections.reject(result._replace(rejected=verdict.rejected))

    suspects = {variant for variant in rivals if rejections.is_rejected(variant, result.gpu)}
    verdict, times = run_trial(case._replace(rivals=rivals), tolerance, pdl, suspects, judged)
    return result._replace(microseconds=times, rejected=verdict.rejected, problem=verdict.problem)


def measure_cases(
    cases: Iterable[Case],
    tolerance: Tolerance,
    pdl: bool,
    rejections: Rejections,
    progress: Callable[[str], None] = lambda text: None,
) -> list[Measurement]:
    results = []
    for case in cases:
        if result := _measure(case, tolerance, pdl, rejections):
            results.append(result)
            progress(f"measured {describe(result)}")
    for index, result in enumerate(results):
        # Wrong at one size, it may be wrong at any size that would follow this entry.
        barred = tuple(v for v in result.microseconds if rejections.is_rejected(v, result.gpu))
        times = {v: time for v, time in result.microseconds.items() if v not in barred}
        fastest = min(times.values(), default=0.0)
        winner = next((v for v, time in times.items() if time <= fastest * _TIE), None)
        results[index] = result._replace(winner=winner, barred=barred)
    return results


def settings(variant: StoredVariant, tuned: bool) -> list[str]:
    """Its values on the `tune` axes, or on the others, as text."""
    axes, params = variant.family.interface.axes, variant.entry.params
    return [f"{axis.name}={params[axis.name]}" for axis in axes if (axis.role == "tune") == tuned]


def describe(result: Measurement) -> str:
    variant = result.variants[0]
    shared = ", ".join(settings(variant, tuned=False))
    label = variant.family.name + (f"[{shared}]" if shared else "")
    sizes = ", ".join(f"{feature}={size}" for feature, size in result.sizes.items())
    return f"{label} at {sizes}" if sizes else label
