"""Two ways to add up what the blocks of a skinny GEMM have made of their parts of K.

A block's total is transposed. Lane l of warp w has the output's columns 16 * w + l // 4 and that
plus 8, and of each eight rows the two from 2 * (l % 4).
"""

from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from builder.device import bulk
from products import MMA_ROWS, WARP, WARPGROUP

# Takes two neighbouring sums, their row, and their first column in the tile.
Write = Callable[[cute.TensorSSA, Int32, Int32], None]
OCTETS = MMA_ROWS // 8
MESSAGE = 4  # floats: of one column, the rows r, r + 1, r + 8 and r + 9
CONSUMERS_BARRIER = 1


def _meet() -> None:
    cute.arch.barrier(barrier_id=CONSUMERS_BARRIER, number_of_threads=WARPGROUP)


class InCluster:
    """The blocks are a cluster. Each is sent everyone's sums for a share of the tile's columns, and
    adds them in order, so the result is the same on every run."""

    def __init__(self, allocator: Any, rows: int) -> None:
        # A message, its place, the column in an octet, and the octet of the share with its sender.
        pitch = rows + MESSAGE  # The padding spreads the banks.
        layout = cute.make_layout(
            (MESSAGE, rows // MESSAGE, 8, OCTETS), stride=(1, MESSAGE, pitch, 8 * pitch)
        )
        self.inbox = allocator.allocate_tensor(Float32, layout, 16)
        self.arrived = allocator.allocate_array(Int64, 1)
        _open_inbox(self.arrived)

    def finish(self, total: cute.Tensor, write: Write) -> None:
        _send(total, self.inbox, self.arrived)
        _add_up(self.inbox, write)

    def stand_by(self) -> None:
        """For the threads that do not call `finish`."""
        _await_inboxes()


@cute.jit
def _open_inbox(arrived: cute.Pointer) -> None:
    if cute.arch.grid_dim()[0] > 1:
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(arrived, 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()


@cute.jit
def _await_inboxes() -> None:
    if cute.arch.grid_dim()[0] > 1:
        cute.arch.cluster_wait()


@cute.jit
def _send(total: cute.Tensor, inbox: cute.Tensor, arrived: cute.Pointer) -> None:
    thread, part, parts = (
        cute.arch.thread_idx()[0],
        cute.arch.block_idx()[0],
        cute.arch.grid_dim()[0],
    )
    share, lane = OCTETS // parts, thread % WARP
    _await_inboxes()
    if parts > 1 and thread == 0:
        cute.arch.mbarrier_arrive_and_expect_tx(arrived, 4 * cute.size(inbox))
    for half in cutlass.range_constexpr(2):
        octet = thread // WARP * 2 + half
        owner, slot = octet // share, octet % share * parts + part
        for sixteen in cutlass.range_constexpr(cute.size(total) // 8):
            target = inbox[None, 4 * sixteen + lane % 4, lane // 4, slot]
            values = [total[8 * sixteen + 2 * half + index] for index in (0, 1, 4, 5)]
            if parts > 1:
                words = tuple(value.bitcast(Int32) for value in values)
                cute.arch.store_async_dsmem(target.iterator, words, arrived, owner)
            else:
                target[0], target[1], target[2], target[3] = values
    if parts > 1:
        cute.arch.mbarrier_wait(arrived, 0)
    else:
        _meet()


@cute.jit
def _add_up(inbox: cute.Tensor, write: Write) -> None:
    thread, part, parts = (
        cute.arch.thread_idx()[0],
        cute.arch.block_idx()[0],
        cute.arch.grid_dim()[0],
    )
    columns = MMA_ROWS // parts
    column, sums = 2 * thread % columns, cute.make_rmem_tensor((MESSAGE, 2), Float32)
    first, step = 2 * thread // columns, 2 * WARPGROUP // columns
    for place in cutlass.range(first, cute.size(inbox, [1]), step, unroll=1):
        sums.fill(0)
        for sender in cutlass.range_constexpr(OCTETS):
            if sender < parts:
                for side in cutlass.range_constexpr(2):
                    message = inbox[None, place, column % 8 + side, column // 8 * parts + sender]
                    sums[None, side] = sums[None, side].load() + message.load()
        for index in cutlass.range_constexpr(MESSAGE):
            row = place // 4 * 16 + place % 4 * 2 + index // 2 * 8 + index % 2
            write(sums[index, None].load(), row, part * columns + column)


class InWorkspace:
    """Any number of blocks add their sums to zeroed global memory by bulk reduce-add. The last one
    to finish writes the output, and zeroes that memory again."""

    def __init__(self, allocator: Any, rows: int, workspace: cute.Tensor) -> None:
        layout = cute.make_layout((rows, MMA_ROWS), stride=(MMA_ROWS, 1))
        self.shared = allocator.allocate_tensor(Float32, layout, 16)
        self.ticket = allocator.allocate_tensor(Int32, cute.make_layout(1))
        own = workspace.iterator + cute.arch.block_idx()[1] * (rows * MMA_ROWS + 4)
        self.sums = cute.make_tensor(own, layout)
        self.counter = cute.recast_ptr(own + rows * MMA_ROWS, dtype=Int32)

    def finish(self, total: cute.Tensor, write: Write) -> None:
        _contribute(total, self.shared, self.sums, self.counter, self.ticket)
        _collect(self.sums, self.counter, self.ticket, write)

    def stand_by(self) -> None:
        """The other threads have nothing to wait for."""


@cute.jit
def _contribute(
    total: cute.Tensor,
    shared: cute.Tensor,
    sums: cute.Tensor,
    counter: cute.Pointer,
    ticket: cute.Tensor,
) -> None:
    thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    for index in cutlass.range_constexpr(cute.size(total)):
        row = index // 4 * 8 + lane % 4 * 2 + index % 2
        shared[row, thread // WARP * 16 + lane // 4 + index // 2 % 2 * 8] = total[index]
    cute.arch.fence_view_async_shared()
    _meet()
    if thread == 0:
        bulk.add(shared, sums)
        bulk.finish()
        cute.arch.fence_proxy("async.global")
        ticket[0] = cute.arch.atomic_add(counter, Int32(1), sem="acq_rel", scope="gpu")
    _meet()


@cute.jit
def _collect(
    sums: cute.Tensor,
    counter: cute.Pointer,
    ticket: cute.Tensor,
    write: Write,
) -> None:
    if ticket[0] == cute.arch.grid_dim()[0] - 1:
        thread, warps = cute.arch.thread_idx()[0], WARPGROUP // WARP
        own = cute.zipped_divide(sums, (warps, 2))[(thread // WARP, None), (None, thread % WARP)]
        held = cute.make_rmem_tensor(own.shape, Float32)
        cute.autovec_copy(own, held)
        own.fill(0)
        for step in cutlass.range_constexpr(cute.size(held, [1])):
            row = step * warps + thread // WARP
            write(held[None, step].load(), row, thread % WARP * 2)
        if thread == 0:
            counter[0] = 0
