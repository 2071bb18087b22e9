"""The persistent GEMM, dense or grouped: one warpgroup loads, and two multiply half a tile each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import cutlass
import schedules
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute, pipeline
from cutlass.cute.nvgpu import cpasync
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
from schedules import Work

from builder.device import fragments, gather, packing, pdl, ragged, swizzle, tma

CONSUMERS = 2
PIECE = (MMA_ROWS, 64)  # what a warpgroup stores at a time
PIECE_BUFFERS = 2
STAGES_BYTES = 192 << 10
PRODUCER_REGISTERS, CONSUMER_REGISTERS = 56, 224


class Tiled:
    def __init__(self, tile: tuple[int, int], cluster: tuple[int, int]) -> None:
        self.tile, self.cluster = tile, cluster
        self.tiling = schedules.Tiling(tile, cluster)
        self.stages = STAGES_BYTES // (2 * TILE_K * sum(tile))
        self.rows_each = tile[0] // CONSUMERS

    def layouts(self, dtype: Any) -> list[cute.ComposedLayout]:
        shapes = [(rows, TILE_K, self.stages) for rows in self.tile]
        pieces = (*PIECE, CONSUMERS * PIECE_BUFFERS)
        return [swizzle.tile_layout(dtype, shape) for shape in (*shapes, pieces)]

    def launch(self, kernel: Any, clusters: Int32, stream: CUstream) -> None:
        kernel.launch(
            grid=(*self.cluster, clusters),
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
        bias: cute.Tensor | None,
        offsets: cute.Tensor | None,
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
        grouped = const_expr(offsets is not None)
        if const_expr(grouped):
            following = partial(schedules.next_grouped, self.tiling, offsets, m, n)
        else:
            following = partial(schedules.next_dense, self.tiling, m, n)
        pdl.wait()
        pdl.release()

        if warp < WARPGROUP // WARP:
            cute.arch.setmaxregister_decrease(PRODUCER_REGISTERS)
            if const_expr(gathers):
                self.gather_and_load(following, ring, steps, a, indices, b, left, right, warp)
            elif warp == 0:
                self.load(following, ring, steps, a, b, left, right, grouped)
        else:
            cute.arch.setmaxregister_increase(CONSUMER_REGISTERS)
            self.compute(following, ring, steps, left, right, pieces, out, bias, warp, grouped, gathers)

    def load_weights(
        self, b: cpasync.TmaInfo, work: Work, step: Int32, stage: cute.Tensor, full: cute.Pointer
    ) -> None:
        corner = (work.column, step * TILE_K, work.group)[: cute.rank(b.tma_tensor)]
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
        grouped: cutlass.Constexpr,
    ) -> None:
        state, work = filling(self.stages), following(schedules.before_first())
        sharing = tma.multicast_along(1, self.cluster)
        while work.exists:
            for step in cutlass.range(steps, unroll=1):
                ring.producer_acquire(state)
                full, stage = ring.producer_get_barrier(state), (None, None, state.index)
                tma.load(a, corner_of(work, 0, step * TILE_K, grouped), left[stage], full, sharing)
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
                gather.rows(a, picked, step * TILE_K, left[stage], thread, WARPGROUP)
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
        bias: cute.Tensor | None,
        warp: Int32,
        grouped: cutlass.Constexpr,
        gathers: cutlass.Constexpr,
    ) -> None:
        half = warp // (WARPGROUP // WARP) - 1
        own_rows = cute.local_tile(left, (self.rows_each, TILE_K), (half, 0, None))
        own_pieces = cute.local_tile(pieces, (*PIECE, PIECE_BUFFERS), (0, 0, half))
        mma = make_mma(left.element_type, self.tile[1])
        total = make_accumulator(mma, self.rows_each, self.tile[1])
        state, work = draining(self.stages), following(schedules.before_first())
        while work.exists:
            addends = None if const_expr(bias is None) else read_bias(bias, work.column, self.tile[1])
            upcoming = following(work)
            state = multiply(ring, state, own_rows, right, total, steps, gathers)
            if const_expr(bias is not None):
                add_bias(total, addends, bias.element_type)
            place = partial(corner_of, work._replace(row=work.row + half * self.rows_each))
            store(total, own_pieces, out, place, work.column, warp, grouped)
            work = upcoming
        cute.arch.cp_async_bulk_wait_group(0)


def corner_of(work: Work, row: int, column: Int32, grouped: bool) -> tuple[Any, ...]:
    row = work.row + row
    return ragged.corner(work.start, work.stop, row, column) if grouped else (row, column)


@cute.jit
def read_bias(bias: cute.Tensor, column: Int32, columns: cutlass.Constexpr) -> cute.Tensor:
    """Of each eight columns, the two whose totals this thread holds, as one word."""
    pairs, held = cute.recast_tensor(bias, Int32), cute.make_rmem_tensor(columns // 8, Int32)
    for octet in cutlass.range_constexpr(columns // 8):
        pair = column // 2 + 4 * octet + cute.arch.lane_idx() % 4
        held[octet] = pairs[cutlass.min(pair, cute.size(pairs) - 1)]
    return held


def add_bias(total: cute.Tensor, words: cute.Tensor, dtype: Any) -> None:
    addends = packing.unpack(words.load(), dtype)
    for index in range(cute.size(total)):
        octet = index // 4 % cute.size(words)
        total[index] += addends[2 * octet + index % 2]


@cute.jit
def store(
    total: cute.Tensor,
    buffers: cute.Tensor,
    out: cpasync.TmaInfo,
    place: Callable[..., tuple[Any, ...]],
    column: Int32,
    warp: Int32,
    grouped: cutlass.Constexpr,
) -> None:
    """Piece by piece through shared memory, so that one is written while the last one leaves."""
    mma = make_mma(buffers.element_type, PIECE[1])
    piece = make_accumulator(mma, *PIECE)
    across = cute.size(total, [0]) // cute.size(piece)
    thread, barrier = cute.arch.thread_idx()[0] % WARPGROUP, warp // (WARPGROUP // WARP)
    for index in cutlass.range_constexpr(cute.size(total) // cute.size(piece)):
        for element in cutlass.range_constexpr(cute.size(piece)):
            piece[element] = total[index * cute.size(piece) + element]
        buffer = buffers[None, None, index % PIECE_BUFFERS]
        cute.arch.cp_async_bulk_wait_group(PIECE_BUFFERS - 1, read=True)
        cute.arch.barrier(barrier_id=barrier, number_of_threads=WARPGROUP)
        fragments.store(mma, "c", thread, piece, buffer)
        cute.arch.fence_view_async_shared()
        cute.arch.barrier(barrier_id=barrier, number_of_threads=WARPGROUP)
        if warp % (WARPGROUP // WARP) == 0:
            corner = place(index // across * PIECE[0], column + index % across * PIECE[1], grouped)
            tma.store(out, corner, buffer)


class Dense(Tiled):
    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        bias: cute.Tensor | None,
        blocks: Int32,
        stream: CUstream,
    ) -> None:
        left, right, pieces = self.layouts(a.element_type)
        m, n = out.shape
        kernel = self.kernel(
            tma.load_map(a, left, self.cluster[1]),
            tma.load_map(b, right, self.cluster[0]),
            tma.store_map(out, pieces),
            bias,
            None,
            None,
            (Int32(m), Int32(n), Int32(a.shape[1])),
            a.element_type,
        )
        tiles = self.tiling.count(0, m) * self.tiling.count(1, n)
        self.launch(kernel, cutlass.min(tiles, blocks), stream)


class Grouped(Tiled):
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
            tma.load_map(ragged.view(a), left, self.cluster[1]) if const_expr(indices is None) else a,
            tma.load_map(groups_last, right, self.cluster[0]),
            tma.store_map(ragged.view(out), pieces),
            None,
            offsets,
            indices,
            (Int32(out.shape[0]), Int32(out.shape[1]), Int32(a.shape[1])),
            a.element_type,
        )
        self.launch(kernel, blocks, stream)
