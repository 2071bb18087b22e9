"""Two ways to add up what the blocks of a skinny GEMM have made of their parts of K.

A block's total is transposed: thread t of its warpgroup has the columns 16 * (t // 32) + t % 32 // 4
and 8 more of the output, and two neighbouring rows of each eight.
"""

from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, const_expr, cute
from products import MMA_ROWS, WARP, WARPGROUP

from builder.device import bulk

OCTETS = MMA_ROWS // 8
CONSUMERS_BARRIER = 1


def _meet() -> None:
    cute.arch.barrier(barrier_id=CONSUMERS_BARRIER, number_of_threads=WARPGROUP)


@cute.jit
def _write_pair(
    pair: cute.Tensor, out: cute.Tensor, bias: cute.Tensor | None, row: Int32, in_tile: Int32
) -> None:
    column = cute.arch.block_idx()[1] * MMA_ROWS + in_tile
    if column < out.shape[1]:
        values, at = pair.load(), (None, column // 2)
        if const_expr(bias is not None):
            values += cute.zipped_divide(bias, cute.make_layout(2))[at].load().to(Float32)
        target = cute.zipped_divide(out[row, None], cute.make_layout(2))[at]
        target.store(values.to(out.element_type))


class InCluster:
    """The blocks are a cluster. Each is sent everyone's sums for a share of the tile's columns, and
    adds them in order, so the result is the same on every run."""

    def __init__(self, allocator: Any, rows: int) -> None:
        # (row, column of an octet, octet of the share and its sender); the padding spreads banks.
        layout = cute.make_layout((rows, 8, OCTETS), stride=(1, rows + 2, 8 * (rows + 2)))
        self.inbox = allocator.allocate_tensor(Float32, layout, 16)
        self.arrived = allocator.allocate_array(Int64, 1)
        _open_inbox(self.arrived, 4 * MMA_ROWS * rows)

    def finish(self, total: cute.Tensor, out: cute.Tensor, bias: cute.Tensor | None) -> None:
        _send(total, self.inbox, self.arrived)
        _add_up(self.inbox, out, bias)

    def stand_by(self) -> None:
        """For the threads that do not call `finish`."""
        _await_inboxes()


@cute.jit
def _open_inbox(arrived: cute.Pointer, size: cutlass.Constexpr) -> None:
    if cute.arch.grid_dim()[0] > 1:
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.mbarrier_init(arrived, 1)
            cute.arch.mbarrier_arrive_and_expect_tx(arrived, size)
            cute.arch.mbarrier_init_fence()
        cute.arch.cluster_arrive_relaxed()


@cute.jit
def _await_inboxes() -> None:
    if cute.arch.grid_dim()[0] > 1:
        cute.arch.cluster_wait()


@cute.jit
def _send(total: cute.Tensor, inbox: cute.Tensor, arrived: cute.Pointer) -> None:
    thread, part, parts = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    share, lane = OCTETS // parts, thread % WARP
    pairs = cute.logical_divide(inbox, (2, None, None))
    _await_inboxes()
    for half in cutlass.range_constexpr(2):
        octet = thread // WARP * 2 + half
        owner, slot = octet // share, octet % share * parts + part
        for rows in cutlass.range_constexpr(cute.size(total) // 4):
            target = pairs[(None, 4 * rows + lane % 4), lane // 4, slot]
            values = total[4 * rows + 2 * half], total[4 * rows + 2 * half + 1]
            if parts > 1:
                words = (values[0].bitcast(Int32), values[1].bitcast(Int32))
                cute.arch.store_async_dsmem(target.iterator, words, arrived, owner)
            else:
                target[0], target[1] = values
    if parts > 1:
        cute.arch.mbarrier_wait(arrived, 0)
    else:
        _meet()


@cute.jit
def _add_up(inbox: cute.Tensor, out: cute.Tensor, bias: cute.Tensor | None) -> None:
    thread, part, parts = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
    columns = MMA_ROWS // parts
    column, pair = 2 * thread % columns, cute.make_rmem_tensor(2, Float32)
    for row in cutlass.range(2 * thread // columns, out.shape[0], 2 * WARPGROUP // columns, unroll=1):
        pair.fill(0)
        for sender in cutlass.range_constexpr(OCTETS):
            if sender < parts:
                for side in cutlass.range_constexpr(2):
                    pair[side] += inbox[row, column % 8 + side, column // 8 * parts + sender]
        _write_pair(pair, out, bias, row, part * columns + column)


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

    def finish(self, total: cute.Tensor, out: cute.Tensor, bias: cute.Tensor | None) -> None:
        _contribute(total, self.shared, self.sums, self.counter, self.ticket)
        _collect(self.sums, self.counter, self.ticket, out, bias)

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
    out: cute.Tensor,
    bias: cute.Tensor | None,
) -> None:
    if ticket[0] == cute.arch.grid_dim()[0] - 1:
        thread, warps = cute.arch.thread_idx()[0], WARPGROUP // WARP
        own = cute.zipped_divide(sums, (warps, 2))[(thread // WARP, None), (None, thread % WARP)]
        held = cute.make_rmem_tensor(own.shape, Float32)
        cute.autovec_copy(own, held)
        own.fill(0)
        for step in cutlass.range_constexpr(cute.size(held, [1])):
            row = step * warps + thread // WARP
            if row < out.shape[0]:
                _write_pair(held[None, step], out, bias, row, thread % WARP * 2)
        if thread == 0:
            counter[0] = 0
