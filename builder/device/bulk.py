"""Copies of contiguous memory by the copy engine, with no descriptor. They need sm_90.

One thread calls each. Both ends start on 16 bytes, and have a fixed size that is a multiple of 16.
"""

from cutlass import BFloat16, Float16, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from ._tracing import VECTOR_BYTES

__all__ = ["add", "finish", "load", "store"]

_ADDITIONS = {Float32: "f32", Float16: "noftz.f16", BFloat16: "noftz.bf16"}


def _size(source: cute.Tensor, target: cute.Tensor) -> int:
    orders = [str(cute.coalesce(cute.right_inverse(end.layout))) for end in (source, target)]
    dense = all(cute.size(cute.right_inverse(x.layout)) == cute.size(x) for x in (source, target))
    if not dense or orders[0] != orders[1]:
        raise ValueError(
            "a bulk copy needs both ends contiguous and in one order, but their layouts are "
            f"{source.layout} and {target.layout}. Use tma for a tile of a larger matrix"
        )
    sizes = [cute.size(end) * end.element_type.width // 8 for end in (source, target)]
    if sizes[0] != sizes[1] or sizes[0] % VECTOR_BYTES:
        raise ValueError(f"a bulk copy needs one size that is a multiple of 16 bytes, not {sizes}")
    return int(sizes[0])


def _copy(op: object, source: cute.Tensor, target: cute.Tensor, **how: object) -> None:
    atom = cute.make_copy_atom(op, source.element_type, num_bits_per_copy=8 * _size(source, target))
    flat = cute.make_layout((cute.size(source), 1))
    cute.copy(atom, *(cute.make_tensor(end.iterator, flat) for end in (source, target)), **how)


def load(source: cute.Tensor, shared: cute.Tensor, barrier: cute.Pointer) -> None:
    """Arrives on the mbarrier, whose phase then ends only when the data is there."""
    cute.arch.mbarrier_arrive_and_expect_tx(barrier, _size(source, shared))
    _copy(cpasync.CopyBulkG2SOp(), source, shared, mbar_ptr=barrier)


def store(shared: cute.Tensor, target: cute.Tensor) -> None:
    """Threads that wrote `shared` first call `cute.arch.fence_view_async_shared` and a barrier."""
    _copy(cpasync.CopyBulkS2GOp(), shared, target)


def add(shared: cute.Tensor, target: cute.Tensor) -> None:
    """As `store`, but adds each f32, f16 or bf16 element to the target, atomically."""
    kind = _ADDITIONS.get(target.element_type)
    if kind is None or shared.element_type is not target.element_type:
        raise TypeError(
            f"a bulk addition needs f32, f16 or bf16 at both ends, but got {shared.element_type} "
            f"and {target.element_type}"
        )
    cute.arch.inline_ptx(
        f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.{kind} "
        "[{$r0}], [{$r1}], {$r2};",
        read_only_args=[
            Int64(target.iterator.toint()),
            Int32(shared.iterator.toint()),
            Int32(_size(shared, target)),
        ],
    )


def finish() -> None:
    """Waits until this thread's stores and additions, TMA's too, have reached global memory."""
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0)
