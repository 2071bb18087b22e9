"""Tiles moved by TMA, and the pipeline that brings them in. They need sm_90.

A host function makes the maps and passes them to its kernel. There, a whole warp calls `load` or
`store`, and one of its threads issues the copy.
"""

from typing import Any, TypeAlias

from cutlass import Int16, Int32, Int64, cute, pipeline
from cutlass.cute.nvgpu import cpasync

from runtime._jit.dsl import tma_descriptor_address

from ._tracing import WARP

__all__ = [
    "descriptor_address",
    "load",
    "load_map",
    "make_pipeline",
    "multicast_along",
    "store",
    "store_map",
]

Map: TypeAlias = cpasync.TmaInfo


def _map(op: Any, tensor: cute.Tensor, layout: Any, sharers: int = 1) -> Map:
    tile = tuple(cute.size(layout, [axis]) for axis in range(2))
    atom, coordinates = cpasync.make_tiled_tma_atom(op, tensor, layout, tile, sharers)
    return Map(atom, coordinates)


def load_map(tensor: cute.Tensor, layout: Any, sharers: int = 1) -> Map:
    """For tiles of the tensor's first two axes. `sharers` blocks each fetch a part for all."""
    if sharers > 1:
        return _map(cpasync.CopyBulkTensorTileG2SMulticastOp(), tensor, layout, sharers)
    return _map(cpasync.CopyBulkTensorTileG2SOp(), tensor, layout)


def store_map(tensor: cute.Tensor, layout: Any, add: bool = False) -> Map:
    """With `add`, a store adds to what is there."""
    op = cpasync.CopyReduceBulkTensorTileS2GOp() if add else cpasync.CopyBulkTensorTileS2GOp()
    return _map(op, tensor, layout)


def _tile_at(tensor_map: Map, corner: tuple[Any, ...], shared: cute.Tensor) -> cute.Tensor:
    """The tile as large as `shared` that starts at `corner`, which has an index for each axis."""
    whole = cute.domain_offset(corner, tensor_map.tma_tensor)
    shape = tuple(cute.size(shared, [axis]) for axis in range(2))
    return cute.make_tensor(whole.iterator, cute.make_layout(shape, stride=whole.stride[:2]))


def multicast_along(axis: int, cluster: tuple[int, int]) -> tuple[Int32, int, Int16] | None:
    """The `sharing` of `load`, for a tile that all blocks along this axis of the cluster need."""
    if cluster[axis] == 1:
        return None
    layout, place = cute.make_layout(cluster), cute.arch.block_in_cluster_idx()[:2]
    return place[axis], cluster[axis], cute.make_layout_image_mask(layout, place, mode=axis)


def _ends(
    tensor_map: Map, corner: tuple[Any, ...], shared: cute.Tensor, part: Any = 0, parts: int = 1
) -> tuple[cute.Tensor, ...]:
    tile = _tile_at(tensor_map, corner, shared)
    flat = (cute.group_modes(end, 0, 2) for end in (shared, tile))
    return tuple(cpasync.tma_partition(tensor_map.atom, part, cute.make_layout(parts), *flat))


def load(
    tensor_map: Map,
    corner: tuple[Any, ...],
    shared: cute.Tensor,
    barrier: cute.Pointer,
    sharing: tuple[Int32, int, Int16] | None = None,
    descriptor: cute.Pointer | None = None,
) -> None:
    """Fills `shared`, with zeros outside the tensor, and counts all its bytes on the mbarrier."""
    part, parts, mask = sharing or (0, 1, None)
    target, source = _ends(tensor_map, corner, shared, part, parts)
    how = {"tma_bar_ptr": barrier, "mcast_mask": mask, "tma_desc_ptr": descriptor}
    cute.copy(tensor_map.atom, source, target, **{k: v for k, v in how.items() if v is not None})


def store(tensor_map: Map, corner: tuple[Any, ...], shared: cute.Tensor) -> None:
    """Leaves out what is outside the tensor, in units of 16 bytes, and commits a bulk group."""
    cute.copy(tensor_map.atom, *_ends(tensor_map, corner, shared))
    cute.arch.cp_async_bulk_commit_group()


def descriptor_address(tensor_map: Map) -> cute.Pointer:
    """Where the map's 128-byte descriptor is, as a generic address."""
    return tma_descriptor_address(tensor_map.atom)


def make_pipeline(
    allocator: Any,
    loaded: list[cute.Tensor],
    consumers: int,
    cluster: tuple[int, int] = (1, 1),
    copiers: int = 0,
) -> pipeline.PipelineTmaAsync:
    """The DSL's pipeline for (rows, columns, stages) tiles that TMA fills. All threads call it.

    `consumers` threads release each stage, and `copiers` more threads arrive when it is full.
    """
    if consumers % WARP:
        raise ValueError(f"consumers must be whole warps, but got {consumers} threads")
    stages = cute.size(loaded[0], [2])
    return pipeline.PipelineTmaAsync.create(
        num_stages=stages,
        producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, 1 + copiers),
        consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, consumers),
        tx_count=sum(cute.size(tile) * tile.element_type.width // 8 for tile in loaded) // stages,
        barrier_storage=allocator.allocate_array(Int64, 2 * stages),
        cta_layout_vmnk=cute.make_layout((1, *cluster, 1)),
        enable_multicast_signaling=True,
    )
