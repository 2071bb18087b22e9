"""The all-to-all of partial attention outputs, and their merge by log-sum-exp."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, const_expr, cute

from builder.device import pdl, peers, reductions, words
from builder.device.epochs import Call, Link
from common import FRAGMENT, write
from exchange import Buffers, await_signals, signal

THREADS = 64  # one fragment each for a head of 512
SENDERS = 256
NO_WEIGHT = float("-inf")


class Sequences(NamedTuple):
    lengths: cute.Tensor  # of the KV that this rank holds
    starts: cute.Tensor  # each sequence's first token, and then the end


@cute.jit
def holds_kv(sequences: Sequences, token: Int32) -> Boolean:
    """A token outside every sequence is padding, and has none."""
    low, high = Int32(0), Int32(sequences.lengths.shape[0])
    inside = (token >= sequences.starts[low]) & (token < sequences.starts[high])
    while high - low > 1:
        middle = (low + high) // 2
        if sequences.starts[middle] <= token:
            low = middle
        else:
            high = middle
    return inside & (sequences.lengths[low] > 0)


@cute.kernel
def send_kernel(
    x: cute.Tensor,
    lse: cute.Tensor,
    sequences: Sequences | None,
    to_base_2: Float32,
    levels: cute.Tensor,
    buffers: Buffers,
    link: Link,
) -> None:
    (token, block, owner), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    heads, column = levels.shape[3], (block * SENDERS + thread) * FRAGMENT
    head, in_head = column // x.shape[2], column % x.shape[2]
    base, everyone = peers.address_at(buffers.table, owner), peers.Everyone(buffers.table, "peers")
    pdl.wait()
    pdl.release()
    call = Call(link, opens=True)
    to_payload = base + buffers.offset(buffers.payload, call, token, column // 2)
    to_level = base + buffers.offset(levels, call, token, head)
    if head < heads:
        fragment = words.load_pinned(words.address_of(x, token, owner * heads + head, in_head))
        level = Float32(lse[token, owner * heads + head])
        counts = cute.math.abs(level) < float("inf")
        if const_expr(sequences is not None):
            counts &= holds_kv(sequences, token)
        level = level * to_base_2 if counts else Float32(NO_WEIGHT)
        if call.sound and counts:
            words.store_volatile(to_payload, fragment)
        if call.sound and in_head == 0:
            words.store_volatile(to_level, [level.bitcast(Int32)])
    signal(buffers, call, everyone)


@cute.jit
def send(
    x: cute.Tensor,
    lse: cute.Tensor,
    sequences: Sequences | None,
    to_base_2: Float32,
    levels: cute.Tensor,
    buffers: Buffers,
    link: Link,
    stream: CUstream,
) -> None:
    blocks = cute.ceil_div(2 * buffers.payload.shape[3], SENDERS * FRAGMENT)
    send_kernel(x, lse, sequences, to_base_2, levels, buffers, link).launch(
        grid=(x.shape[0], blocks, levels.shape[1]),
        block=(SENDERS, 1, 1),
        stream=stream,
        use_pdl=True,
    )


def share_of(level: Float32, world: int) -> Float32:
    """Each of `world` neighbouring lanes has one source's level, and gets its weight."""
    (peak,) = reductions.over_warp(reductions.MAX, (level,), world)
    peak = Float32(cutlass.select_(peak == NO_WEIGHT, Float32(0), peak))
    weight = cute.math.exp2(level - peak, approx=True, ftz=True)
    (total,) = reductions.over_warp(reductions.SUM, (weight,), world)
    return weight / cute.arch.fmax(total, 1.0)  # The peak's own weight is 1, if there is a peak.


@cute.kernel
def merge_kernel(out: cute.Tensor, levels: cute.Tensor, buffers: Buffers, link: Link) -> None:
    (token, head, block), world = cute.arch.block_idx(), levels.shape[1]
    column = (block * THREADS + cute.arch.thread_idx()[0]) * FRAGMENT
    word = (head * out.shape[2] + cutlass.min(column, out.shape[2] - FRAGMENT)) // 2
    pdl.wait()
    call = Call(link)
    arrived, slot = await_signals(buffers.signals, call), call.number & 1
    lane = cute.arch.lane_idx() % world
    (level,) = words.load_volatile(words.address_of(levels, slot, lane, token, head), 1)
    fragments = [
        words.load_volatile(words.address_of(buffers.payload, slot, source, token, word))
        for source in range(world)
    ]
    share = share_of(level.bitcast(Float32), world)
    total = cute.full(FRAGMENT, Float32(0) if arrived else Float32(float("nan")), Float32)
    for source in cutlass.range_constexpr(world):
        weight = cute.arch.shuffle_sync(share, source)
        if weight != 0:  # Skipped, not multiplied: nothing was sent, and the slot may hold NaN.
            total = total + words.to_floats(fragments[source], out.element_type) * weight
    if column < out.shape[2]:
        write(total, out, token, head, column)
    call.close()


@cute.jit
def merge(
    out: cute.Tensor, levels: cute.Tensor, buffers: Buffers, link: Link, stream: CUstream
) -> None:
    tokens, heads, width = out.shape
    merge_kernel(out, levels, buffers, link).launch(
        grid=(tokens, heads, cute.ceil_div(width, THREADS * FRAGMENT)),
        block=(THREADS, 1, 1),
        stream=stream,
        use_pdl=True,
    )
