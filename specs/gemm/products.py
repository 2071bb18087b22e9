"""WGMMA, and the loop of the GEMMs with fixed tiles: a warpgroup multiplies stages as they come."""

from typing import Any

import cutlass
from cutlass import Float32, Int32, const_expr, cute, pipeline
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils.hopper_helpers import make_trivial_tiled_mma

WARP = 32
WARPGROUP = 128
MMA_ROWS = 64
TILE_K = 64  # one 128-byte swizzle


def make_mma(dtype: Any, columns: int) -> cute.TiledMma:
    major = OperandMajorMode.K
    tile = (MMA_ROWS, columns)
    return make_trivial_tiled_mma(dtype, dtype, major, major, Float32, (1, 1, 1), tile)


def make_accumulator(mma: cute.TiledMma, rows: int, columns: int) -> cute.Tensor:
    return cute.make_rmem_tensor(mma.partition_shape_C((rows, columns)), Float32)


def filling(stages: int) -> pipeline.PipelineState:
    return pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, stages)


def draining(stages: int) -> pipeline.PipelineState:
    return pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, stages)


@cute.jit
def multiply(
    ring: pipeline.PipelineTmaAsync,
    state: pipeline.PipelineState,
    left: cute.Tensor,
    right: cute.Tensor,
    total: cute.Tensor,
    steps: Int32,
    copied_by_threads: cutlass.Constexpr = False,
) -> pipeline.PipelineState:
    """`total = left @ right.T` over the next `steps` stages, of which there is at least one."""
    mma = make_mma(left.element_type, cute.size(right, [0]))
    left_parts = mma.make_fragment_A(mma.get_slice(0).partition_A(left))
    right_parts = mma.make_fragment_B(mma.get_slice(0).partition_B(right))
    finished = state.clone()
    for step in cutlass.range(steps, unroll=1):
        ring.consumer_wait(state)
        if const_expr(copied_by_threads):
            cute.arch.fence_view_async_shared()
        warpgroup.fence()
        for part in cutlass.range_constexpr(cute.size(left_parts, [2])):
            mma.set(warpgroup.Field.ACCUMULATE, part > 0 or step > 0)
            at = (None, None, part, state.index)
            cute.gemm(mma, total, left_parts[at], right_parts[at], total)
        warpgroup.commit_group()
        state.advance()
        warpgroup.wait_group(1)  # One stage's products stay in flight.
        if step > 0:
            ring.consumer_release(finished)
            finished.advance()
    warpgroup.wait_group(0)
    ring.consumer_release(finished)
    return state
