"""An order of the clusters in which those of one GPC are neighbours.

One fetch from L2 serves all the SMs of a GPC that ask for it at once, so their tiles should have
operands in common. An idle Hopper of 132 SMs deals clusters out: first to the TPCs that stand
alone, then to eight GPCs in turn until each has 8 SMs busy, and then to the seven that have 8 more.
Nothing promises that, and any other deal costs only time.
"""

from typing import Any, NamedTuple

from cutlass import Int32

from builder.device.flow import choose, least

from .geometry import divide

LONE_TPCS, GPCS, FULL_GPCS = 4, 8, 7
HALF_GPC = 8  # SMs


class Deal(NamedTuple):
    """How many clusters go where."""

    lone: Int32
    first: Int32  # to the GPCs' first halves
    second: Int32


def deal_out(clusters: Int32, blocks: Int32) -> Deal:
    """`blocks` are in each cluster."""
    in_half, in_whole = divide(HALF_GPC, blocks), divide(2 * HALF_GPC, blocks)
    lone = least(clusters, LONE_TPCS * divide(2, blocks))
    first = least(clusters - lone, GPCS * in_half)
    return Deal(lone, first, least(clusters - lone - first, FULL_GPCS * (in_whole - in_half)))


def _dealt_before(gpc: Any, clusters: Int32, gpcs: int) -> Int32:
    each = divide(clusters, gpcs)
    return gpc * each + least(gpc, clusters - each * gpcs)


def rank_of(cluster: Int32, deal: Deal) -> Int32:
    """Any GPC may be the small one, so a second half lies between the two first halves that its GPC
    could have. The clusters of the lone TPCs follow, and then any that are left."""
    # Single blocks reach the lone TPCs' second SMs only after one round of the GPCs.
    delayed = (deal.lone > LONE_TPCS) & (deal.first >= GPCS) & (cluster >= LONE_TPCS)
    moved = choose(cluster < LONE_TPCS + GPCS, cluster + LONE_TPCS, cluster - GPCS)
    cluster = choose(delayed & (cluster < 2 * LONE_TPCS + GPCS), moved, cluster)

    in_first = cluster - deal.lone
    in_second = in_first - deal.first
    is_second = in_second >= 0
    turn = choose(is_second, divide(in_second, FULL_GPCS), divide(in_first, GPCS))
    gpc = choose(is_second, in_second - turn * FULL_GPCS, in_first - turn * GPCS)
    rank = _dealt_before(gpc + Int32(is_second), deal.first, GPCS) + turn
    rank += _dealt_before(gpc, deal.second, FULL_GPCS)
    rank = choose(in_first < 0, deal.first + deal.second + cluster, rank)
    return choose(in_second < deal.second, rank, cluster)
