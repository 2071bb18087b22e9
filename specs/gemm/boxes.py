"""TMA for boxes whose size is known only at run time, so that the driver encodes their maps.

Shared memory is named by its 32-bit addresses. One thread calls each copy.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Int16, Int32, Int64, cute
from cutlass.experimental.cuda.tensor_map import (
    TensorMap,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

# The cache policies that `createpolicy` gives for evict_normal and evict_first.
KEEP, READ_ONCE = 0x1000000000000000, 0x12F0000000000000
_SWIZZLES = {32: TensorMapSwizzle.s32b, 64: TensorMapSwizzle.s64b, 128: TensorMapSwizzle.s128b}


def pitch_of(matrix: cute.Tensor) -> Int64:
    """In units of 16 bytes, as a map has its strides."""
    return Int64(matrix.stride[0]) // (128 // matrix.element_type.width)


def encode(
    matrix: cute.Tensor, box: Sequence[Any], columns: Any, outer_axes: Sequence[tuple[Any, Any]]
) -> TensorMap:
    """`box` starts with the columns. The other axes are (extent, stride) pairs."""
    dtype = matrix.element_type
    return create_tensor_map_tiled(
        matrix.iterator.toint(),
        dtype,
        [columns, *(extent for extent, _ in outer_axes)],
        [stride for _, stride in outer_axes],
        box,
        swizzle=_SWIZZLES.get(box[0] * dtype.width // 8),
        l2_promotion=TensorMapL2Promotion.l2_128b,
    )


def make_map(
    matrix: cute.Tensor,
    box: Sequence[Any],
    outer_axes: Sequence[tuple[Any, Any]] | None = None,
) -> TensorMap:
    """`outer_axes` divides the rows, as (extent, step) pairs."""
    axes, pitch = outer_axes or [(matrix.shape[0], 1)], pitch_of(matrix)
    return encode(matrix, box, matrix.shape[1], [(extent, pitch * step) for extent, step in axes])


def address_of(tensor_map: TensorMap) -> Int64:
    return Int64(tensor_map.get_ptr().toint())


def _issue(code: str, tensor_map: Int64, corner: Sequence[Any], **operands: Any) -> None:
    values = [*operands.values(), tensor_map, *map(Int32, corner)]
    names = [f"{{$r{index}}}" for index in range(len(values))]
    descriptor, *coordinates = names[len(operands) :]
    text = code.format(
        rank=f"{len(corner)}d",
        box=f"[{descriptor}, {{ {', '.join(coordinates)} }}]",
        **dict(zip(operands, names, strict=False)),
    )
    cute.arch.inline_ptx(text, read_only_args=values)


def load(
    tensor_map: Int64,
    corner: Sequence[Any],
    shared: Int32,
    barrier: Int32,
    policy: Int64,
    blocks: Int16 | None,
) -> None:
    """With a mask of `blocks`, into each of those."""
    operands = {"shared": shared, "barrier": barrier, "policy": policy}
    kind, mask = "", ""
    if blocks is not None:
        kind, mask, operands["blocks"] = ".multicast::cluster", "{blocks}, ", blocks
    code = (
        "cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
        f"{kind}.L2::cache_hint [{{shared}}], {{box}}, [{{barrier}}], {mask}{{policy}};"
    )
    _issue(code, tensor_map, corner, **operands)


def prefetch(tensor_map: Int64, corner: Sequence[Any]) -> None:
    """Into L2, which every write passes through, so it is safe while another kernel writes."""
    _issue("cp.async.bulk.prefetch.tensor.{rank}.L2.global {box};", tensor_map, corner)


def store(tensor_map: Int64, corner: Sequence[Any], shared: Int32) -> None:
    code = "cp.async.bulk.tensor.{rank}.global.shared::cta.bulk_group {box}, [{shared}];"
    _issue(code, tensor_map, corner, shared=shared)


def prefetch_maps(*tensor_maps: Int64) -> None:
    for tensor_map in tensor_maps:
        cute.arch.inline_ptx("prefetch.tensormap [{$r0}];", read_only_args=[tensor_map])
