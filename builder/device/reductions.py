"""Reductions of a few f32 values over a warp, a block or a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ._tracing import WARP, Number, ceil_div, choose, either, is_fixed, least, when

__all__ = [
    "LOG_SUM_EXP",
    "MAX",
    "MOMENTS",
    "SUM",
    "ClusterReducer",
    "Reduction",
    "exp",
    "over_block",
    "over_warp",
]

Values = tuple[Float32, ...]
_LOWEST = -3.4028234663852886e38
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
LOG_SUM_EXP = Reduction((_LOWEST, 0.0), _merge_exponentials)


def _exchange(values: Values, offset: int, mask: Number = -1) -> Values:
    return tuple(cute.arch.shuffle_sync_bfly(value, offset, mask) for value in values)


@cute.jit
def _butterfly(reduction: cutlass.Constexpr, values: Values, lanes: Number) -> Values:
    for step in cutlass.range_constexpr(5):
        if const_expr(is_fixed(lanes)):
            if const_expr(1 << step < lanes):
                values = reduction.combine(values, _exchange(values, 1 << step))
        elif 1 << step < lanes:
            values = reduction.combine(values, _exchange(values, 1 << step))
    return values


def _peak_of_warp(value: Float32) -> Float32:
    """In one instruction, which before sm_100 takes only integers: negative floats are flipped."""

    def in_order(bits: Int32) -> Int32:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    greatest = cute.arch.warp_redux_sync(in_order(value.bitcast(Int32)), "max")
    return in_order(greatest).bitcast(Float32)


def _over_groups(reduction: Reduction, values: Values, lanes: Number, alone: bool) -> Values:
    """A group is `alone` if any other lanes of its warp hold the identity."""
    if reduction is not LOG_SUM_EXP:
        return tuple(_butterfly(reduction, values, lanes))
    # With the peak agreed first, a lane takes one exponential, and not two at every step.
    own, total = map(Float32, values)
    peak = _peak_of_warp(own) if alone else _butterfly(MAX, (own,), lanes)[0]
    return peak, *_butterfly(SUM, (total * exp(own - peak),), lanes)


def over_warp(reduction: Reduction, values: Values, lanes: Number = WARP) -> Values:
    """Over each group of `lanes` neighbours, rounded up to a power of two. All lanes call it."""
    return _over_groups(reduction, values, lanes, alone=is_fixed(lanes) and lanes > WARP // 2)


def _or_identity(reduction: Reduction, present: Boolean, values: Values) -> Values:
    pairs = zip(values, reduction.identity, strict=True)
    return tuple(Float32(cutlass.select_(present, a, Float32(b))) for a, b in pairs)


def _over_partial_warp(reduction: Reduction, values: Values, thread: Int32, threads: int) -> Values:
    """Right in lane 0 only: with offsets ascending, it hears from each group's lowest lane."""
    mask = choose(thread < threads - threads % WARP, -1, (1 << threads % WARP) - 1)
    for offset in (1, 2, 4, 8, 16):
        other = _or_identity(
            reduction, (thread ^ offset) < threads, _exchange(values, offset, mask)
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


def _fold(reduction: Reduction, slots: cute.Tensor, count: Number, threads: Number) -> Values:
    """The first `count` slots, with the same bits in every thread."""
    short = is_fixed(count) and count * len(reduction.identity) <= 8
    if short or _has_partial_warp(threads):
        return _fold_tree(reduction, slots, 0, count)
    lane = cute.arch.lane_idx()
    values = _or_identity(reduction, lane < count, _read(reduction, slots, least(lane, count - 1)))
    values = _over_groups(reduction, values, count, alone=True)
    return tuple(cute.arch.shuffle_sync(value, 0) for value in values)


def _has_partial_warp(threads: Number) -> bool:
    return is_fixed(threads) and threads % WARP != 0


@cute.jit
def _each_warp(reduction: cutlass.Constexpr, values: Values, threads: Number) -> cute.Tensor:
    """Slots that hold each warp's result."""
    thread, warps = cute.arch.thread_idx()[0], ceil_div(threads, WARP)
    slots = _slots(reduction, warps if const_expr(is_fixed(warps)) else WARP)
    if const_expr(not is_fixed(warps)):
        slots = cute.domain_offset((0, cute.arch.thread_idx()[1] * warps), slots)
    if const_expr(_has_partial_warp(threads)):
        values = _over_partial_warp(reduction, values, thread, threads)
    else:
        values = over_warp(reduction, values)
    if thread % WARP == 0:
        for field in cutlass.range_constexpr(len(values)):
            slots[field, thread // WARP] = values[field]
    cute.arch.barrier()
    return slots


def over_block(reduction: Reduction, values: Values, threads: Number) -> Values:
    """Over a block of `threads` threads along x, which all call it and all get the same bits.

    A run-time `threads` must be a multiple of 32, and each y of the block then has its own result.
    In a loop, put a barrier between two calls.
    """
    slots = _each_warp(reduction, values, threads)
    return _fold(reduction, slots, ceil_div(threads, WARP), threads)


class ClusterReducer:
    """One reduction over all threads of a cluster, through distributed shared memory.

    Every thread makes it, best at the kernel's start, and later calls `reduce` exactly once.
    """

    def __init__(self, reduction: Reduction, blocks: Number, threads: int) -> None:
        if threads < _LARGEST_CLUSTER or (threads % WARP and not is_fixed(blocks)):
            raise ValueError(
                f"a cluster reduction needs {_LARGEST_CLUSTER} threads or more, and whole warps if "
                f"its size is known only at run time; got {threads} threads"
            )
        self._reduction, self._blocks, self._threads = reduction, blocks, threads
        self._inbox = _slots(reduction, blocks if is_fixed(blocks) else _LARGEST_CLUSTER)
        self._arrived = cute.arch.alloc_smem(Int64, 1, alignment=8)
        when(blocks > 1, self._open)

    def _open(self) -> None:
        def prepare() -> None:
            cute.arch.mbarrier_init(self._arrived, 1)
            size = self._blocks * self._inbox.shape[0] * 4
            cute.arch.mbarrier_arrive_and_expect_tx(self._arrived, size)
            cute.arch.mbarrier_init_fence()

        when(cute.arch.thread_idx()[0] == 0, prepare)
        cute.arch.cluster_arrive_relaxed()

    def _send(self, warps: cute.Tensor) -> None:
        values = _fold(self._reduction, warps, warps.shape[1], self._threads)
        words = [value.bitcast(Int32) for value in (*values, values[0])[: warps.shape[0]]]
        message, peer = words[0] if len(words) == 1 else tuple(words), cute.arch.thread_idx()[0]
        own = self._inbox[None, cute.arch.block_idx_in_cluster()].iterator
        send = partial(cute.arch.store_async_dsmem, own, message, self._arrived, peer)
        when(peer < self._blocks, send)

    def reduce(self, values: Values) -> Values:
        """Every thread of the cluster gets the same bits."""
        reduction, threads = self._reduction, self._threads
        warps = _each_warp(reduction, values, threads)

        def together() -> Values:
            cute.arch.cluster_wait()  # Every peer has started, and its barrier is ready.
            when(cute.arch.thread_idx()[0] < WARP, partial(self._send, warps))
            # No block leaves before this wait, so none is gone when a store reaches it.
            cute.arch.mbarrier_wait(self._arrived, 0)
            return _fold(reduction, self._inbox, self._blocks, threads)

        alone = partial(_fold, reduction, warps, warps.shape[1], threads)
        return either(self._blocks > 1, together, alone, values)
