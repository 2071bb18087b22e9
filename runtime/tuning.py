"""Tunes a kernel on the caller's own inputs."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ._errors import CallError
from ._kernel import Kernel, dispatcher_of, settings_of
from ._tuner.cases import from_inputs
from ._tuner.measure import Measurement, check_tolerance, measure_cases
from ._tuner.table import Ledger, check_table
from ._variant import Variant, public_variant

__all__ = ["Result", "tune"]


class Result(NamedTuple):
    """What tuning found for one call."""

    gpu: str
    sizes: dict[str, int]
    variants: list[Variant]  # the rivals, whether or not they take this call
    winner: Variant | None
    microseconds: dict[Variant, float]
    rejected: dict[Variant, str]
    problem: str  # why the call could not be judged; usually empty
    barred: list[Variant]  # right at these sizes, but rejected at others, so they cannot win


def _result(found: Measurement) -> Result:
    return Result(
        found.gpu,
        found.sizes,
        list(map(public_variant, found.variants)),
        public_variant(found.winner) if found.winner else None,
        {public_variant(variant): time for variant, time in found.microseconds.items()},
        {public_variant(variant): reason for variant, reason in found.rejected.items()},
        found.problem,
        list(map(public_variant, found.barred)),
    )


def tune(
    kernel: Kernel,
    inputs: Iterable[Mapping[str, Any] | tuple[Mapping[str, Any], Mapping[str, Any]]],
    table: str | os.PathLike[str],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> list[Result]:
    """Times the variants that could serve each input, and merges the winners into `table`.

    An input is a dict of a call's arguments by name, or a pair of that and a dict of expected
    outputs. The variants run on copies, so no tensor of the caller's is written.
    """
    if not isinstance(kernel, Kernel):
        raise CallError(f"tune: expected a kernel, such as bundle['...'], got {kernel!r}.")
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        raise CallError(f"tune: expected a list of inputs, got {type(inputs).__name__}.")
    tolerance, path = check_tolerance(rtol, atol), check_table(table)
    dispatcher = dispatcher_of(kernel)
    cases = from_inputs(dispatcher, inputs, tolerance)
    ledger = Ledger(path, dispatcher)
    found = measure_cases(cases, tolerance, settings_of(kernel).pdl, ledger)
    ledger.record(found)
    return list(map(_result, found))
