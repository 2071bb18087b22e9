"""Puts a call through a variant's checks, its guard and its plan."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._arguments.tensor import Values
from .._errors import Refusal
from .._formats.family import StoredVariant
from .._formats.interpreter import (
    MAX_CLUSTER,
    Encoder,
    Launch,
    check_limits,
    encode_nothing,
    run,
    shared_limit,
)
from .._records import Record
from .checks import check_arguments
from .gpu import Gpu, device_facts, wrong_assumption


class Choice(Record):
    variant: StoredVariant
    launches: list[Launch]


def _check_cluster_fits(variant: StoredVariant, launch: Launch, gpu: Gpu) -> None:
    size = math.prod(launch.cluster or ())
    if 1 < size <= MAX_CLUSTER and size > (most := gpu.max_cluster(variant)):
        raise Refusal(
            f"cluster: expected at most {most} blocks, which is what fits on this {gpu.device}, "
            f"got {size}. It needs a variant with smaller clusters"
        )


def evaluate(
    variant: StoredVariant, values: Values, gpu: Gpu | None, encode: Encoder = encode_nothing
) -> list[Launch]:
    """The launches for a call, or a Refusal. With no gpu, it checks what needs no device."""
    plan = variant.plan
    if gpu and (problem := wrong_assumption(variant, gpu.device)):
        raise Refusal(problem, "device")
    variables = check_arguments(plan.signature, values)
    if variables is None or (gpu is None and plan.signature.facts):
        return []
    variables += device_facts(variant, gpu) if gpu else []
    variables += [0] * len(plan.signature.computed)
    run(plan.guard, variables)
    if gpu is None:
        return []
    launches = run(plan.host, variables, plan.functions, encode)
    # Before empty grids are dropped: a grid may be empty only because no cluster can be resident.
    for launch in launches:
        _check_cluster_fits(variant, launch, gpu)
    launches = [launch for launch in launches if 0 not in launch.grid]
    limits = {function.name: shared_limit(gpu.device, function) for function in plan.functions}
    for launch in launches:
        check_limits(launch, limits[launch.function])
    return launches


def first_to_accept(
    variants: Sequence[StoredVariant],
    values: Values,
    gpu: Gpu | None,
    encode: Encoder = encode_nothing,
) -> Choice | None:
    for variant in variants:
        try:
            return Choice(variant, evaluate(variant, values, gpu, encode))
        except Refusal:
            continue
    return None
