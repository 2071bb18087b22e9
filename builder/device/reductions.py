"""Reductions of a few f32 values over a warp, a block or a cluster."""

from collections.abc import Callable
from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute

from ._tracing import WARP, Number, ceil_div, choose, fold, is_fixed

__all__ = [
    *("LOG_SUM_EXP", "MAX", "MOMENTS", "SUM"),
    *("ClusterReducer", "Reduction", "exp", "over_block", "over_warp"),
]

Values = tuple[Float32, ...]
LOWEST = -3.4028234663852886e38
_LOG2_E = 1.4426950408889634
_LARGEST_CLUSTER = 16


@dataclass(frozen=True)
class Reduction:
    """An associative and commutative way to combine two tuples of up to four values."""

    identity: tuple[float, ...]
    combine: Callable[[Values, Values], Values]


def exp(x: Float32 | cute.TensorSSA) -> Float32 | cute.TensorSSA:
    """By the hardware's approximation, with results below 2**-126 flushed to zero."""
    if not isinstance(x, cute.TensorSSA):
        return cute.math.exp2(x * _LOG2_E, approx=True, ftz=True)
    # The DSL's vector form is fast-math, which lets the compiler assume that nothing is infinite.
    result = cute.make_rmem_tensor(x.shape, Float32)
    result.store(x)
    for index in range(cute.size(result)):
        result[index] = exp(result[index])
    return result.load()


def _merge_moments(a: Values, b: Values) -> Values:
    # Chan's update: a difference of sums of squares would cancel when the mean is large.
    count, gap = a[0] + b[0], b[1] - a[1]
    shift = gap * (b[0] * cute.arch.rcp_approx(cute.arch.fmax(count, 1.0)))
    return count, a[1] + shift, a[2] + b[2] + shift * a[0] * gap


def _merge_exponentials(a: Values, b: Values) -> Values:
    peak = cute.arch.fmax(a[0], b[0])
    return peak, a[1] * exp(a[0] - peak) + b[1] * exp(b[0] - peak)


SUM = Reduction((0.0,), lambda a, b: (a[0] + b[0],))
MAX = Reduction((float("-inf"),), lambda a, b: (cute.arch.fmax(a[0], b[0]),))
MOMENTS = Reduction((0.0, 0.0, 0.0), _merge_moments)  # count, mean, sum of squared deviations
# The peak and the sum of exp(x - peak). A peak of -inf would make that NaN, so it is finite.
LOG_SUM_EXP = Reduction((LOWEST, 0.0), _merge_exponentials)


def _exchange(values: Values, offset: int, mask: Number = -1) -> Values:
    return tuple(cute.arch.shuffle_sync_bfly(value, offset, mask) for value in values)


@cute.jit
def over_warp(reduction: cutlass.Constexpr, values: Values, lanes: Number = WARP) -> Values:
    """Over each group of `lanes` neighbours, a power of two. The whole warp must call it."""
    for step in cutlass.range_constexpr(5):
        if const_expr(is_fixed(lanes)):
            if const_expr(1 << step < lanes):
                values = reduction.combine(values, _exchange(values, 1 << step))
        elif 1 << step < lanes:
            values = reduction.combine(values, _exchange(values, 1 << step))
    return values


def _over_partial_warp(reduction: Reduction, values: Values, thread: Int32, threads: int) -> Values:
    """Right in lane 0 only: with offsets ascending, it hears from each group's lowest lane."""
    mask = choose(thread < threads - threads % WARP, -1, (1 << threads % WARP) - 1)
    for offset in (1, 2, 4, 8, 16):
        other = tuple(
            Float32(cutlass.select_((thread ^ offset) < threads, value, Float32(identity)))
            for value, identity in zip(
                _exchange(values, offset, mask), reduction.identity, strict=True
            )
        )
        values = reduction.combine(values, other)
    return values


def _slots(reduction: Reduction, count: int) -> cute.Tensor:
    """Shared memory for `count` tuples, each padded to a power of two for one wide access."""
    width = {1: 1, 2: 2, 3: 4, 4: 4}[len(reduction.identity)]
    memory = cute.arch.alloc_smem(Float32, width * count, alignment=16)
    return cute.make_tensor(memory, cute.make_layout((width, count)))


def _read(reduction: Reduction, slots: cute.Tensor, index: Number) -> Values:
    return tuple(slots[field, index] for field in range(len(reduction.identity)))


def _fold_tree(reduction: Reduction, slots: cute.Tensor, start: int, stop: int) -> Values:
    if stop - start == 1:
        return _read(reduction, slots, start)
    middle = (start + stop) // 2
    return reduction.combine(
        _fold_tree(reduction, slots, start, middle), _fold_tree(reduction, slots, middle, stop)
    )


def _fold(reduction: Reduction, slots: cute.Tensor, count: Number) -> Values:
    if is_fixed(count):
        return _fold_tree(reduction, slots, 0, count)

    def step(index: Number, values: Values) -> Values:
        return reduction.combine(values, _read(reduction, slots, index))

    return tuple(fold(1, count, step, _read(reduction, slots, 0)))


@cute.jit
def over_block(reduction: cutlass.Constexpr, values: Values, threads: Number) -> Values:
    """Over a block of `threads` threads along x, which all call it and all get the same bits.

    A run-time `threads` must be a multiple of 32. In a loop, put a barrier between two calls.
    """
    thread, warps = cute.arch.thread_idx()[0], ceil_div(threads, WARP)
    slots = _slots(reduction, warps if const_expr(is_fixed(warps)) else WARP)
    if const_expr(is_fixed(threads) and threads % WARP):
        values = _over_partial_warp(reduction, values, thread, threads)
    else:
        values = over_warp(reduction, values)
    if thread % WARP == 0:
        for field in cutlass.range_constexpr(len(values)):
            slots[field, thread // WARP] = values[field]
    cute.arch.barrier()
    return _fold(reduction, slots, warps)


class ClusterReducer:
    """One reduction over the `blocks` blocks of a cluster, through distributed shared memory.

    Every thread makes it, best at the kernel's start, and later calls `reduce` exactly once.
    """

    def __init__(self, reduction: Reduction, blocks: Number) -> None:
        self._reduction, self._blocks = reduction, blocks
        self._slots = _slots(reduction, blocks if is_fixed(blocks) else _LARGEST_CLUSTER)
        self._arrived = cute.arch.alloc_smem(Int64, 1, alignment=8)
        _open(self._arrived, blocks, 4 * self._slots.shape[0])

    def reduce(self, values: Values) -> Values:
        """`values` is this block's result, the same in all its threads."""
        return _across(self._reduction, values, self._slots, self._arrived, self._blocks)


@cute.jit
def _open(arrived: cute.Pointer, blocks: Number, slot_bytes: cutlass.Constexpr) -> None:
    if blocks > 1:
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(arrived, 1)
            cute.arch.mbarrier_arrive_and_expect_tx(arrived, blocks * slot_bytes)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()


@cute.jit
def _across(
    reduction: cutlass.Constexpr,
    values: Values,
    slots: cute.Tensor,
    arrived: cute.Pointer,
    blocks: Number,
) -> Values:
    if blocks > 1:
        cute.arch.cluster_wait()  # Every peer has started, and its barrier is ready.
        peer, width = cute.arch.thread_idx()[0], slots.shape[0]
        if peer < blocks:
            own = slots[None, cute.arch.block_idx_in_cluster()].iterator
            words = [value.bitcast(Int32) for value in (*values, values[0])[:width]]
            message = words[0] if const_expr(width == 1) else tuple(words)
            cute.arch.store_async_dsmem(own, message, arrived, peer)
        # No block leaves before this wait, so none is gone when a store reaches it.
        cute.arch.mbarrier_wait(arrived, 0)
        values = _fold(reduction, slots, blocks)
    return values
