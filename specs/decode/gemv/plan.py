"""How a call is divided among blocks, and where a block keeps things.

The blocks take *groups* of eight rows of the weights in turn. A group arrives in *chunks* of its
columns, and each warp multiplies a span of each chunk.
"""

from typing import Any, NamedTuple

from cutlass import Int32

from access import WARP
from builder.device.flow import ceil_div, choose, least
from flexible.geometry import HALF_SM, WHOLE_SM

GROUP, CHUNK = 8, 1024
WARPS = 8  # that multiply. One more loads the weights.
THREADS = WARPS * WARP
ATOM = 64  # the swizzle's columns
STAGE_BYTES = 2 * GROUP * CHUNK
FEWEST_STAGES, MOST_STAGES = 4, WHOLE_SM // STAGE_BYTES
WARP_SUMS_BYTES = 8 * WARP

# Shared memory starts with two barriers for each stage.
WAITED = 16 * MOST_STAGES  # a barrier
SQUARES = 256  # a sum for each warp
SUMS = 384  # each warp's, for two groups
ROWS = SUMS + 2 * WARPS * WARP_SUMS_BYTES


class Plan(NamedTuple):
    chunks: Int32  # of a group
    turns: Int32  # groups for each block
    longer_blocks: Int32  # that have one more
    pitch: Int32  # of the rows, in bytes
    ring: Int32  # where the stages start
    stages: Int32

    @property
    def shared_bytes(self) -> Int32:
        return self.ring + self.stages * STAGE_BYTES


def make_plan(rows: Any, n: Any, k: Any, sms: Int32) -> tuple[Plan, Int32]:
    """The plan and its blocks, for `rows` in shared memory and weights of [n, k].

    The blocks fill the GPU. Fewer would crowd onto the SMs that came free first, and one SM can
    read only a little more than its share. With two on each, the next kernel starts by halves.
    """
    groups, chunks, pitch = n // GROUP, ceil_div(k, CHUNK), 2 * k + 16  # in different banks
    ring = ceil_div(ROWS + rows * pitch, 1024) * 1024  # for the swizzle
    in_pairs = ring + FEWEST_STAGES * STAGE_BYTES <= HALF_SM
    blocks = least(choose(in_pairs, 2 * sms, sms), groups)
    fitting = (choose(in_pairs, HALF_SM, WHOLE_SM) - ring) // STAGE_BYTES
    stages = least(fitting, ceil_div(groups, blocks) * chunks)
    fields = chunks, groups // blocks, groups % blocks, pitch, ring, stages
    return Plan(*map(Int32, fields)), blocks
