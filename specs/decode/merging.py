"""Joins the partial attention of a block's warps, and then that of a cluster's blocks.

A record is one head's unnormalised sums, followed by its peak and its total. Records are always
added in the same order, so the result does not depend on which block was first.
"""

from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from access import divide
from builder.device import reductions, words
from builder.device.flow import pick
from online import HEADS, LOWEST, Registers, exp2
from warp_mma import lane_parts

QUAD = 4  # floats in one access
MOST_SPLITS = 16


class Records(NamedTuple):
    of_warps: cute.Tensor  # (float, quad, warp, head)
    inbox: cute.Tensor  # (float, quad, slot), where other blocks put theirs
    arrived: cute.Pointer


def make_records(head_size: int, warps: int, ring_bytes: int) -> Records:
    """A warp's records take the place of its ring, for which this leaves room."""
    allocator, record = cutlass.memory.SmemAllocator(), (QUAD, head_size // QUAD + 1)
    rings = allocator.allocate_tensor(Float32, cute.make_layout(warps * ring_bytes // 4), 128)
    strides = 1, QUAD, ring_bytes // 4, head_size + QUAD
    return Records(
        cute.make_tensor(rings.iterator, cute.make_layout((*record, warps, HEADS), stride=strides)),
        allocator.allocate_tensor(Float32, cute.make_layout((*record, MOST_SPLITS)), 16),
        allocator.allocate_array(Int64, 1),
    )


@cute.jit
def open_inbox(records: Records) -> None:
    """A `cluster_wait` must follow before anything is sent."""
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(records.arrived, 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.cluster_arrive_relaxed()


@cute.jit
def record_warp(records: Records, held: Registers, warp: Int32, sound: Boolean) -> None:
    major, minor = lane_parts()
    for head in cutlass.range_constexpr(2):
        for eight in cutlass.range_constexpr(held.sums.shape[1]):
            place = major & 3, 2 * eight + (major >> 2), warp, 2 * minor + head
            records.of_warps[place] = held.sums[head, eight]
    (total,) = reductions.over_warp(reductions.SUM, (held.softmax[1],), 4)
    if minor == 0:
        last = records.of_warps.shape[1] - 1
        records.of_warps[0, last, warp, major] = held.softmax[0]
        records.of_warps[1, last, warp, major] = pick(sound, total, float("nan"))


@cute.jit
def merge(records: cute.Tensor, quad: Int32, first: Any, count: Any) -> tuple[Any, ...]:
    """The peak, the total and one quad of the sums, over `count` records."""
    last, peak, total = records.shape[1] - 1, Float32(LOWEST), Float32(0)
    sums = cute.make_rmem_tensor(QUAD, Float32)
    sums.fill(0)
    for index in cutlass.range(count, unroll=4):
        peak = cute.arch.fmax(peak, records[0, last, first + index])
    for index in cutlass.range(count, unroll=4):
        weight = exp2(records[0, last, first + index] - peak)
        total += weight * records[1, last, first + index]
        sums.store(sums.load() + records[None, quad, first + index].load() * weight)
    return peak, total, sums.load()


def write(out: cute.Tensor, head: Int32, quad: Int32, total: Float32, sums: Any) -> None:
    result = sums * pick(total != 0, cute.arch.rcp_approx(total), 0.0)
    address = words.address_of(out, head, QUAD * quad)
    words.store_pinned(address, words.from_floats(result, out.element_type))


def send(records: Records, quad: Any, slot: Int32, owner: Int32, values: list[Float32]) -> None:
    message = tuple(Float32(value).bitcast(Int32) for value in values)
    target = records.inbox[None, quad, slot].iterator
    cute.arch.store_async_dsmem(target, message, records.arrived, owner)


@cute.jit
def finish(records: Records, out: cute.Tensor, first: Int32, heads: Int32, senders: Int32) -> None:
    """Writes `heads` rows of `out`. The first `senders` blocks have recorded their warps.

    Head h is finished by block h % splits, which cannot leave before all that is sent to it came.
    """
    thread, split = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    splits, threads = cute.arch.grid_dim()[0], cute.arch.block_dim()[0]
    quads, warps = records.inbox.shape[1] - 1, records.of_warps.shape[2]
    owned, _ = divide(heads - split + splits - 1, splits)
    receives = (senders > 1) & (owned > 0)
    if receives & (thread == 0):
        size = owned * senders * (quads + 1) * QUAD * 4
        cute.arch.mbarrier_arrive_and_expect_tx(records.arrived, size)
    if split < senders:
        cute.arch.barrier()
        for item in cutlass.range(thread, heads * quads, threads, unroll=1):
            head, quad = divide(item, quads)
            peak, total, sums = merge(records.of_warps[None, None, None, head], quad, 0, warps)
            if senders == 1:
                write(out, first + head, quad, total, sums)
            else:
                turn, owner = divide(head, splits)
                slot = turn * splits + split
                send(records, quad, slot, owner, [sums[index] for index in range(QUAD)])
                if quad == 0:
                    send(records, quads, slot, owner, [peak, total, peak, total])
    if receives:
        cute.arch.mbarrier_wait(records.arrived, 0)
        for item in cutlass.range(thread, owned * quads, threads, unroll=1):
            turn, quad = divide(item, quads)
            peak, total, sums = merge(records.inbox, quad, turn * splits, senders)
            write(out, first + turn * splits + split, quad, total, sums)
