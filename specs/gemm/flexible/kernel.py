"""The host function, which chooses a tile and launches it, and the kernel's entry."""

from functools import partial
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, GridConstant, Int32, cute
from cutlass.experimental.cuda.tensor_map import TensorMap

import boxes
from builder.device.flow import choose, either
from products import TILE_K, WARP, WARPGROUP

from . import chained, cost, results, shapes, warps
from .block import Block, Job, share_out
from .geometry import (
    FOLDED_SLABS,
    HALF_SM,
    MOST_GROUPS,
    MOST_SLABS,
    WHOLE_SM,
    Memory,
    Tile,
    lay_out,
)
from .ring import LOADERS

SLABS_IN_HALF_SM = {False: 2, True: 4}  # at most, by `early_weight`


class Flexible:
    """With a `tile` and a `cluster`, only the parts of K are left to the cost model."""

    def __init__(
        self,
        early_weight: bool,
        gated: bool = False,
        tile: tuple[int, int] | None = None,
        cluster: tuple[int, int] = (1, 1),
    ) -> None:
        self.early_weight, self.gated = early_weight, gated
        self.may_be_chained = early_weight and not tile
        self.slabs: int | None = None
        self.shapes: list[shapes.Shape] = []
        self.possible_slabs = {1: range(1, MOST_SLABS + 1), 2: FOLDED_SLABS}
        if tile:
            self.slabs, self.shapes = shapes.shapes_of(tile, cluster)
            self.possible_slabs = {1: range(self.slabs, self.slabs + 1)}

    def result(self, dtype: Any) -> results.Rounded:
        if self.gated:
            return results.Gated(dtype)
        return results.Unrounded(dtype) if dtype is Float32 else results.Rounded(dtype)

    def choose(self, problem: cost.Problem, dtype: Any) -> cost.Choice:
        if self.shapes:
            return cost.best_of(problem, self.shapes)
        return either(
            self.may_be_chained and chained.applies(problem),
            partial(chained.choose_tile, problem),
            partial(cost.choose_tile, problem, self.result(dtype).always_swapped),
            cost.no_choice(),
        )

    @cute.jit
    def __call__(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        bias: cute.Tensor | None,
        resident: tuple[Int32, ...],
        stream: CUstream,
    ) -> None:
        problem = cost.pose(a.shape[0], b.shape[0], b.shape[1], resident, self.slabs)
        tile, clusters = self.choose(problem, out.element_type)
        room = self.room(tile, out.shape[0], b.shape[0], clusters)
        if cutlass.const_expr(self.may_be_chained):
            room = choose(chained.applies(problem), chained.room(problem), room)
        self.launch(a, b, out, bias, tile, clusters, room, stream)

    def room(self, tile: Tile, m: Any, n: Any, resident: Int32) -> Int32:
        """Half an SM lets the next kernel start beside this one, and fetch its weights early.
        Blocks with several tiles would end late if two of them shared an SM."""
        down, across = tile.cover(Int32(m), Int32(n))
        small = (tile.groups == 1) & (tile.slabs <= SLABS_IN_HALF_SM[self.early_weight])
        return choose(small & (tile.holds == 0) & (down * across <= resident), HALF_SM, WHOLE_SM)

    def weights_map(self, b: cute.Tensor, rows: Int32) -> TensorMap:
        if not self.gated:
            return boxes.make_map(b, (TILE_K, rows))
        half = b.shape[0] // 2
        return boxes.make_map(b, (TILE_K, 8, 2, rows // 16), [(8, 1), (2, half), (half // 8, 8)])

    def launch(
        self,
        a: cute.Tensor,
        b: cute.Tensor,
        out: cute.Tensor,
        bias: cute.Tensor | None,
        tile: Tile,
        resident: Int32,
        room: Int32,
        stream: CUstream,
    ) -> None:
        m, n, k = map(Int32, (a.shape[0], *b.shape))
        job, clusters = share_out(tile, m, n, k, resident)
        several_tiles, result = job.down * job.across > clusters, self.result(out.element_type)
        memory = lay_out(tile, job.steps + 1, several_tiles, result.slab_bytes, room)
        inputs = boxes.make_map(a, (TILE_K, job.fetched_rows))
        weights = self.weights_map(b, job.fetched_columns)
        outs = result.make_maps(out, tile.swapped != 0)
        self.kernel(inputs, weights, *outs, bias, job, tile, memory, a.element_type, result).launch(
            grid=(tile.sharers, tile.parts, clusters),
            block=(tile.groups * WARPGROUP + LOADERS * WARP, 1, 1),
            cluster=(tile.sharers, tile.parts, 1),
            max_number_threads=(MOST_GROUPS * WARPGROUP + LOADERS * WARP, 1, 1),
            min_blocks_per_mp=1,
            smem=memory.size,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        a: GridConstant[TensorMap],
        b: GridConstant[TensorMap],
        wide_out: GridConstant[TensorMap],
        narrow_out: GridConstant[TensorMap],
        bias: cute.Tensor | None,
        job: Job,
        tile: Tile,
        memory: Memory,
        dtype: cutlass.Constexpr,
        result: cutlass.Constexpr,
    ) -> None:
        block = Block(job, tile, memory)
        operands = boxes.address_of(a), boxes.address_of(b)
        outs = boxes.address_of(wide_out), boxes.address_of(narrow_out)
        compute = partial(warps.compute, block, dtype, result, outs, bias, self.possible_slabs)
        warps.run_block(block, operands, self.early_weight, self.gated, compute)
