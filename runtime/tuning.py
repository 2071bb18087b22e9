"""Tunes a kernel on the caller's own inputs."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from ._errors import CallError
from ._kernel import Kernel
from ._tuner.cases import from_inputs
from ._tuner.contest import Result, check_tolerance, run_contest
from ._tuner.table import check_table, update_table

__all__ = ["Result", "tune"]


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
    results = run_contest(kernel, from_inputs(kernel, inputs, tolerance), tolerance)
    update_table(path, kernel, results)
    return results
