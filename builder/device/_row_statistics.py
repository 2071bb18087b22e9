"""What a row kernel can learn about a row, from one chunk of it at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cutlass
from cutlass import Boolean, Float32, cute

from . import reductions
from ._tracing import choose
from .reductions import Reduction, Values


@dataclass(frozen=True)
class Statistic:
    reduction: Reduction
    padding: float  # what stands in past the row's end
    measure: Callable[[cute.TensorSSA, Sequence[Any]], Values]
    keep: Callable[[cute.TensorSSA, Values], cute.TensorSSA] | None = None  # of the first chunk


def _total(values: cute.TensorSSA) -> Float32:
    return values.reduce(cute.ReductionOp.ADD, 0.0, 0)


def _moments(values: cute.TensorSSA, inside: Sequence[Any]) -> Values:
    count = Float32(sum(choose(present, values.shape[0], 0) for present in inside))
    mean = _total(values) * cute.arch.rcp_approx(cute.arch.fmax(count, 1.0))
    spread = Float32(0)
    for slot, present in enumerate(inside):
        gaps = values[None, slot] - mean
        spread += Float32(cutlass.select_(Boolean(present), _total(gaps * gaps), Float32(0)))
    return count, mean, spread


def _exponentials(values: cute.TensorSSA, inside: Sequence[Any]) -> Values:
    peak = values.reduce(cute.ReductionOp.MAX, reductions.LOG_SUM_EXP.identity[0], 0)
    return peak, _total(reductions.exp(values - peak))


def _pinned_exponentials(values: cute.TensorSSA, statistic: Values) -> cute.TensorSSA:
    """Behind a move that the compiler cannot repeat, or it would compute them again when used."""
    held = cute.make_rmem_tensor(values.shape, Float32)
    held.store(reductions.exp(values - statistic[0]))
    for index in range(cute.size(held)):
        held[index] = cute.arch.inline_ptx(
            "mov.f32 {$w0}, {$r0};", write_only_types=[Float32], read_only_args=[held[index]]
        )
    return held.load()


SQUARES = Statistic(reductions.SUM, 0.0, lambda values, inside: (_total(values * values),))
MEAN_AND_SPREAD = Statistic(reductions.MOMENTS, 0.0, _moments)
EXPONENTIALS = Statistic(reductions.LOG_SUM_EXP, float("-inf"), _exponentials)
KEPT_EXPONENTIALS = replace(EXPONENTIALS, keep=_pinned_exponentials)
