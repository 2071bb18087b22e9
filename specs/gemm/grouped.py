"""The grouped GEMM, which is persistent: one warpgroup loads, and two multiply half a tile each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, const_expr, cute, pipeline
from cutlass.cute.nvgpu import cpasync

import schedules
from builder.device import gather, pdl, ragged, swizzle, tma
from epilogue import PIECE, PIECE_BUFFERS, store
from products import (
    TILE_K,
    WARP,
    WARPGROUP,
    draining,
    filling,
    make_accumulator,
    make_mma,
    multiply,
)
from schedules import Work

CONSUMERS = 2
STAGES_BYTES = 192 << 10
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224


class Grouped:
    def __init__(self, tile: tuple[int, int], cluster: tuple[int, int]) -> None:
        self.tile, self.cluster = tile, cluster
        self.tiling = schedules.Tiling(tile, cluster)
        self.stages = STAGES_BYTES // (2 * TILE_K * sum(tile))
        self.rows_each = tile[0] // CONSUMERS

    def layouts(self, dtype: Any) -> list[cute.ComposedLayout]:
        shapes = [(rows, TILE_K, self.stages) for rows in self.tile]
        pieces = (*PIECE, CONSUMERS * PIECE_BUFFERS)
        return [swizzle.tile_layout(dtype, shape) for shape in (*shapes, pieces)]

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        offsets: cute.Tensor,
        indices: cute.Tensor | None,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        left, right, pieces = self.layouts(a.element_type)
        groups_last = cute.make_tensor(b.iterator, cute.select(b.layout, [1, 2, 0]))
        kernel = self.kernel(
            tma.load_map(a, left, self.cluster[1]) if const_expr(indices is None) else a,
            tma.load_map(groups_last, right, self.cluster[0]),
            tma.store_map(ragged.view(out), pieces),
            offsets,
            indices,
            (Int32(out.shape[0]), Int32(out.shape[1]), Int32(a.shape[1])),
            a.element_type,
        )
        kernel.launch(
            grid=(*self.cluster, blocks),
            block=((1 + CONSUMERS) * WARPGROUP, 1, 1),
            cluster=(*self.cluster, 1),
            min_blocks_per_mp=1,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        a: Any,  # a map, or with `indices` the tensor itself
        b: cpasync.TmaInfo,
        out: cpasync.TmaInfo,
        offsets: cute.Tensor,
        indices: cute.Tensor | None,
        sizes: tuple[Int32, Int32, Int32],
        dtype: cutlass.Constexpr,
    ) -> None:
        m, n, k = sizes
        steps, warp = cute.ceil_div(k, TILE_K), cute.arch.make_warp_uniform(cute.arch.warp_idx())
        gathers = const_expr(indices is not None)
        if warp == 0:
            for tensor_map in (b, out) if const_expr(gathers) else (a, b, out):
                cpasync.prefetch_descriptor(tensor_map.atom)
        allocator = cutlass.memory.SmemAllocator()
        left, right, pieces = (swizzle.allocate(allocator, dtype, x) for x in self.layouts(dtype))
        ring = tma.make_pipeline(
            allocator,
            [right] if const_expr(gathers) else [left, right],
            CONSUMERS * WARPGROUP,
            self.cluster,
            copiers=WARPGROUP if const_expr(gathers) else 0,
        )
        following = partial(schedules.next_tile, self.tiling, offsets, m, n)
        pdl.wait()
        pdl.release()

        if warp < WARPGROUP // WARP:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if const_expr(gathers):
                self.gather_and_load(following, ring, steps, a, indices, b, left, right, warp)
            elif warp == 0:
                self.load(following, ring, steps, a, b, left, right)
        else:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.compute(following, ring, steps, left, right, pieces, out, warp, gathers)

    def load_weights(
        self, b: cpasync.TmaInfo, work: Work, step: Int32, stage: cute.Tensor, full: cute.Pointer
    ) -> None:
        corner = (work.column, step * TILE_K, work.group)
        tma.load(b, corner, stage, full, tma.multicast_along(0, self.cluster))

    @cute.jit
    def load(
        self,
        following: Callable[[Work], Work],
        ring: pipeline.PipelineTmaAsync,
        steps: Int32,
        a: cpasync.TmaInfo,
        b: cpasync.TmaInfo,
        left: cute.Tensor,
        right: cute.Tensor,
    ) -> None:
        state, work = filling(self.stages), following(schedules.before_first())
        sharing = tma.multicast_along(1, self.cluster)
        while work.exists:
            for step in cutlass.range(steps, unroll=1):
                ring.producer_acquire(state)
                full, stage = ring.producer_get_barrier(state), (None, None, state.index)
                # Not ragged: TMA makes up zeros slowly, and rows past the group are not stored.
                tma.load(a, (work.start + work.row, step * TILE_K), left[stage], full, sharing)
                self.load_weights(b, work, step, right[stage], full)
                state.advance()
            work = following(work)
        ring.producer_tail(state)  # Peers release stages here until then.

    @cute.jit
    def gather_and_load(
        self,
        following: Callable[[Work], Work],
        ring: pipeline.PipelineTmaAsync,
        steps: Int32,
        a: cute.Tensor,
        indices: cute.Tensor,
        b: cpasync.TmaInfo,
        left: cute.Tensor,
        right: cute.Tensor,
        warp: Int32,
    ) -> None:
        state, work = filling(self.stages), following(schedules.before_first())
        thread = cute.arch.thread_idx()[0]
        while work.exists:
            first, shape = work.start + work.row, left[None, None, 0]
            picked = gather.read_indices(indices, first, work.stop, shape, thread, WARPGROUP)
            for step in cutlass.range(steps, unroll=1):
                full, stage = ring.producer_get_barrier(state), (None, None, state.index)
                if warp == 0:
                    ring.producer_acquire(state)
                    self.load_weights(b, work, step, right[stage], full)
                else:
                    ring.sync_object_empty.wait(state.index, state.phase)
                gather.rows(
                    a, picked, step * TILE_K, left[stage], thread, WARPGROUP, work.stop - first
                )
                cute.arch.cp_async_mbarrier_arrive_noinc(full)
                state.advance()
            work = following(work)
        ring.producer_tail(state)

    @cute.jit
    def compute(
        self,
        following: Callable[[Work], Work],
        ring: pipeline.PipelineTmaAsync,
        steps: Int32,
        left: cute.Tensor,
        right: cute.Tensor,
        pieces: cute.Tensor,
        out: cpasync.TmaInfo,
        warp: Int32,
        gathers: cutlass.Constexpr,
    ) -> None:
        half = warp // (WARPGROUP // WARP) - 1
        own_rows = cute.local_tile(left, (self.rows_each, TILE_K), (half, 0, None))
        own_pieces = cute.local_tile(pieces, (*PIECE, PIECE_BUFFERS), (0, 0, half))
        mma = make_mma(left.element_type, self.tile[1])
        total = make_accumulator(mma, self.rows_each, self.tile[1])
        state, work = draining(self.stages), following(schedules.before_first())
        while work.exists:
            upcoming = following(work)
            state = multiply(ring, state, own_rows, right, total, steps, gathers)
            place = partial(corner_of, work._replace(row=work.row + half * self.rows_each))
            store(total, own_pieces, out, place, warp)
            work = upcoming
        cute.arch.cp_async_bulk_wait_group(0)


def corner_of(work: Work, row: int, column: int) -> tuple[Any, ...]:
    return ragged.corner(work.start, work.stop, work.row + row, work.column + column)
