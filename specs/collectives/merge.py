"""The all-to-all of partial attention outputs, and their merge by log-sum-exp."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Float32, Int32, const_expr, cute

import exchange
from builder.device import pdl, peers, reductions, words
from builder.device.epochs import Call, Link, guess_number
from builder.device.flow import choose
from common import FRAGMENT, to_one
from exchange import EMPTY, LANES, Buffers, Place

SENDING_WARPS = 8  # of a block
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


def own_place(heads: Int32, width: Int32) -> tuple[Place, Int32, Int32]:
    """With its head and column. No parcel spans two heads, since its remark is the head's level."""
    (token, parcel), each = exchange.own_parcel(), cute.ceil_div(width, LANES * FRAGMENT)
    wanted = (parcel % each * LANES + cute.arch.lane_idx()) * FRAGMENT
    head, column = cutlass.min(parcel // each, heads - 1), cutlass.min(wanted, width - FRAGMENT)
    return Place(token, parcel, (head * width + column) >> 1, wanted < width), head, column


@cute.kernel
def send_kernel(
    x: cute.Tensor,
    lse: cute.Tensor,
    sequences: Sequences | None,
    to_base_2: Float32,
    buffers: Buffers,
    link: Link,
) -> None:
    owner, heads = cute.arch.block_idx()[2], x.shape[1] // buffers.payload.shape[1]
    place, owners_head, column = own_place(heads, x.shape[2])
    store, head = to_one(peers.address_at(buffers.table, owner)), owner * heads + owners_head
    own = words.prefetch(words.address_of(x, place.token, head, column))
    words.prefetch(words.address_of(lse, place.token, head))
    pdl.wait()
    pdl.release()
    call, fragment = Call(link, opens=True), words.load_pinned(own)
    level = Float32(lse[place.token, head])
    counts = cute.math.abs(level) < float("inf")
    if const_expr(sequences is not None):
        counts &= holds_kv(sequences, place.token)
    bits = Float32(cutlass.select_(counts, level * to_base_2, Float32(NO_WEIGHT))).bitcast(Int32)
    remark = choose(bits == EMPTY, 0, bits)  # -0 as +0
    if place.parcel < buffers.notes.shape[2]:
        exchange.send(store, buffers, call, place, fragment, remark, counts)
    call.announce()


@cute.jit
def send(
    x: cute.Tensor,
    lse: cute.Tensor,
    sequences: Sequences | None,
    to_base_2: Float32,
    buffers: Buffers,
    link: Link,
    stream: CUstream,
) -> None:
    kernel, owners = (
        send_kernel(x, lse, sequences, to_base_2, buffers, link),
        buffers.payload.shape[1],
    )
    exchange.launch(kernel, x.shape[0], buffers, stream, SENDING_WARPS, owners)


def share_of(level: Float32, world: int) -> Float32:
    """Each of `world` neighbouring lanes has one source's level, and gets its weight."""
    (peak,) = reductions.over_warp(reductions.MAX, (level,), world)
    peak = Float32(cutlass.select_(peak == NO_WEIGHT, Float32(0), peak))
    weight = cute.math.exp2(level - peak, approx=True, ftz=True)
    (total,) = reductions.over_warp(reductions.SUM, (weight,), world)
    # The peak's own weight is 1, if there is a peak.
    return weight * cute.arch.rcp_approx(cute.arch.fmax(total, 1.0))


@cute.kernel
def merge_kernel(out: cute.Tensor, buffers: Buffers, link: Link) -> None:
    (place, head, column), guess = own_place(out.shape[1], out.shape[2]), guess_number(link)
    target = words.address_of(out, place.token, head, column)
    pdl.wait()
    call = Call(link, guess=guess)
    fragments, level, arrived = exchange.receive(buffers, call, place)
    exchange.restore(buffers, call, place)
    share = share_of(level.bitcast(Float32), len(fragments))
    total = cute.full(FRAGMENT, Float32(0) if arrived else Float32(float("nan")), Float32)
    for source in cutlass.range_constexpr(len(fragments)):
        weight = cute.arch.shuffle_sync(share, source)
        # Left out, and not only multiplied: a part with no weight may hold NaN.
        kept = [choose(weight != 0, word, 0) for word in fragments[source]]
        total = total + words.to_floats(kept, out.element_type) * weight
    if place.inside:
        words.store_pinned(target, words.from_floats(total, out.element_type))
    call.close()


@cute.jit
def merge(out: cute.Tensor, buffers: Buffers, link: Link, stream: CUstream) -> None:
    exchange.launch(merge_kernel(out, buffers, link), out.shape[0], buffers, stream)
