"""Measures a kernel's cases, and names a winner for each."""

import math
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .._dispatch import evaluate
from .._errors import CallError, Refusal
from .._family import Variant
from .._kernel import Kernel
from .agreement import Tolerance
from .cases import Placed, computation
from .sizes import features_of
from .trial import run_trial, takes

_TIE = 1.01  # Within this of the fastest, the spec's order decides, so that noise does not.


class Result(NamedTuple):
    """What tuning found for one call."""

    gpu: str
    sizes: dict[str, int]
    variants: list[Variant]  # the rivals, whether or not they take this call
    winner: Variant | None
    microseconds: dict[Variant, float]
    rejected: dict[Variant, str]
    problem: str  # why the call could not be judged; usually empty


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


def _why_idle(placed: Placed) -> str:
    case, context = placed
    try:
        with context.made_current():
            evaluate(case.rivals[0], case.values, context, context.encode)
    except Refusal as refusal:
        return f"no variant takes it: {str(refusal).rstrip('.')}"
    return "it launches nothing"


def _measure(placed: Placed, tolerance: Tolerance, pdl: bool) -> Result | None:
    case, context = placed
    rivals = [variant for variant in case.rivals if takes(variant, case.values, context)]
    sizes = features_of((rivals or case.rivals)[0]._plan.signature, case.values)
    result = Result(context.device.name or "", sizes, list(case.rivals), None, {}, {}, "")
    if not rivals:
        warnings.warn(f"{describe(result)} is left out: {_why_idle(placed)}.", RuntimeWarning, 4)
        return None
    verdict, times = run_trial(case._replace(rivals=rivals), context, tolerance, pdl)
    return result._replace(microseconds=times, rejected=verdict.rejected, problem=verdict.problem)


def run_contest(
    kernel: Kernel,
    cases: Iterable[Placed],
    tolerance: Tolerance,
    progress: Callable[[str], None] = lambda text: None,
) -> list[Result]:
    results = []
    for placed in cases:
        if result := _measure(placed, tolerance, kernel._settings.pdl):
            results.append(result)
            progress(f"measured {describe(result)}")
    wrong = {variant for result in results for variant in result.rejected}
    for index, result in enumerate(results):
        # Wrong at one size, it may be wrong at any size that would follow this entry.
        times = {v: time for v, time in result.microseconds.items() if v not in wrong}
        fastest = min(times.values(), default=0.0)
        winner = next((v for v, time in times.items() if time <= fastest * _TIE), None)
        results[index] = result._replace(winner=winner)
    return results


def describe(result: Result) -> str:
    variant = result.variants[0]
    label = variant._family.name + (f"[{text}]" if (text := computation(variant)) else "")
    sizes = ", ".join(f"{feature}={size}" for feature, size in result.sizes.items())
    return f"{label} at {sizes}" if sizes else label
