"""The GEMM of `gemm_split_k` and `tail_project`, whose few rows leave it bound by the weights.

WGMMA's 64 rows go to the weights, and the few rows of `a` are its columns. Several blocks share
each tile, with a part of K each, so that every SM has something to read.
"""

from functools import partial
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, const_expr, cute, pipeline
from cutlass.cute.nvgpu import cpasync

import boxes
from builder.device import flow, pdl, swizzle, tma
from partial_sums import InCluster, InWorkspace, Write
from products import (
    MMA_ROWS,
    TILE_K,
    WARP,
    WARPGROUP,
    draining,
    filling,
    make_accumulator,
    make_mma,
    multiply,
)

FEWEST_STEPS = 2  # of K for one block
PREFETCHED_STEPS = 8


class SkinnyBase:
    """Its result goes to a sink, whose `open` is called after the PDL wait and gives a `Write`.

    Its `close` follows a thread's last write.
    """

    def __init__(self, rows: int, early_weight: bool) -> None:
        self.rows, self.early_weight = rows, early_weight
        # With few rows, half an SM holds enough stages, and the next kernel can start beside them.
        shared_bytes = (110 if rows <= 32 else 220) << 10
        sums_bytes = 4 * MMA_ROWS * (rows + 4)
        self.stages = (shared_bytes - sums_bytes) // (2 * TILE_K * (MMA_ROWS + rows))

    def layouts(self, dtype: Any) -> list[cute.ComposedLayout]:
        shapes = [(rows, TILE_K, self.stages) for rows in (MMA_ROWS, self.rows)]
        return [swizzle.tile_layout(dtype, shape) for shape in shapes]

    def partial_sums(
        self, allocator: Any, workspace: cute.Tensor | None
    ) -> InCluster | InWorkspace:
        if workspace is None:
            return InCluster(allocator, self.rows)
        return InWorkspace(allocator, self.rows, workspace)

    def launch(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        sink: Any,
        workspace: cute.Tensor | None,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        tiles, steps = cute.ceil_div(b.shape[0], MMA_ROWS), cute.ceil_div(a.shape[1], TILE_K)
        parts = cutlass.max(cutlass.min(blocks // tiles, steps // FEWEST_STEPS), 1)
        if workspace is None:  # The parts are a cluster, of a portable size.
            parts = flow.power_of_two_below(parts, 8)
        weights, inputs = self.layouts(a.element_type)
        maps = tma.load_map(a, inputs), tma.load_map(b, weights)
        self.kernel(*maps, sink, workspace, steps, a.element_type).launch(
            grid=(parts, tiles, 1),
            block=(WARPGROUP + WARP, 1, 1),
            cluster=(parts, 1, 1) if workspace is None else None,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        a: cpasync.TmaInfo,
        b: cpasync.TmaInfo,
        sink: Any,
        workspace: cute.Tensor | None,
        all_steps: Int32,
        dtype: cutlass.Constexpr,
    ) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == WARPGROUP // WARP:
            cpasync.prefetch_descriptor(a.atom)
            cpasync.prefetch_descriptor(b.atom)
        (part, tile, _), parts = cute.arch.block_idx(), cute.arch.grid_dim()[0]
        first = all_steps * part // parts
        steps = all_steps * (part + 1) // parts - first
        allocator = cutlass.memory.SmemAllocator()
        weights, inputs = (swizzle.allocate(allocator, dtype, x) for x in self.layouts(dtype))
        ring = tma.make_pipeline(allocator, [weights, inputs], WARPGROUP)
        sums = self.partial_sums(allocator, workspace)
        finish, stand_by, open_sink = sums.finish, sums.stand_by, sink.open
        close_sink = sink.close

        if warp == WARPGROUP // WARP:
            self.load(ring, a, b, inputs, weights, tile * MMA_ROWS, first, steps)
            stand_by()
        else:
            pdl.wait()
            pdl.release()
            write = open_sink()
            total = make_accumulator(make_mma(dtype, self.rows), MMA_ROWS, self.rows)
            multiply(ring, draining(self.stages), weights, inputs, total, steps)
            finish(total, write)
            close_sink()

    @cute.jit
    def load(
        self,
        ring: pipeline.PipelineTmaAsync,
        a: cpasync.TmaInfo,
        b: cpasync.TmaInfo,
        inputs: cute.Tensor,
        weights: cute.Tensor,
        column: Int32,
        first: Int32,
        steps: Int32,
    ) -> None:
        state, early = filling(self.stages), 0
        if const_expr(self.early_weight):
            early, ahead = cutlass.min(steps, self.stages), state.clone()
            for step in cutlass.range(early, unroll=1):
                ring.producer_acquire(ahead)
                full = ring.producer_get_barrier(ahead)
                tma.load(b, (column, (first + step) * TILE_K), weights[None, None, step], full)
                ahead.advance()
        else:
            with cute.arch.elect_one():
                for step in cutlass.range(cutlass.min(steps, PREFETCHED_STEPS), unroll=1):
                    address = Int64(tma.descriptor_address(b).toint())
                    boxes.prefetch(address, ((first + step) * TILE_K, column))
        pdl.wait()
        for step in cutlass.range(steps, unroll=1):
            full, stage = ring.producer_get_barrier(state), (None, None, state.index)
            if step >= early:
                ring.producer_acquire(state)
                tma.load(b, (column, (first + step) * TILE_K), weights[stage], full)
            tma.load(a, (0, (first + step) * TILE_K), inputs[stage], full)
            state.advance()


@cute.jit
def write_pair(
    out: cute.Tensor, bias: cute.Tensor | None, pair: cute.TensorSSA, row: Int32, in_tile: Int32
) -> None:
    column = cute.arch.block_idx()[1] * MMA_ROWS + in_tile
    if row < out.shape[0] and column < out.shape[1]:
        at = (None, column // 2)
        if const_expr(bias is not None):
            pair = pair + cute.zipped_divide(bias, cute.make_layout(2))[at].load().to(Float32)
        cute.zipped_divide(out[row, None], cute.make_layout(2))[at].store(pair.to(out.element_type))


class Output(NamedTuple):
    out: cute.Tensor
    bias: cute.Tensor | None

    def open(self) -> Write:
        return partial(write_pair, self.out, self.bias)

    def close(self) -> None:
        """Plain stores need nothing more."""


class SplitK(SkinnyBase):
    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        workspace: cute.Tensor,
        bias: cute.Tensor | None,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        self.launch(a, b, Output(out, bias), workspace, blocks, stream)
