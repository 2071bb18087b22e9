"""Kernels that compute, through the gathers, fragments and reductions of builder.device."""

import cutlass
from cutlass import Float32, const_expr, cute
from cutlass.cute.nvgpu import warp

from builder.device import fragments, gather, reductions, swizzle

WARP = 32


@cute.jit
def copy_elements(source, target):
    for index in range(cute.arch.thread_idx()[0], cute.size(source), WARP):
        target[index] = source[index]
    cute.arch.sync_warp()


def tile_like(allocator, shape, dtype, contiguous):
    return swizzle.allocate(allocator, dtype, swizzle.tile_layout(dtype, shape, contiguous))


@cute.kernel
def product_kernel(a, indices, b, c, picked, by_rows: cutlass.Constexpr, wide: cutlass.Constexpr):
    thread, allocator, dtype = (
        cute.arch.thread_idx()[0],
        cutlass.memory.SmemAllocator(),
        b.element_type,
    )
    major = 1 if const_expr(by_rows) else 0
    left, echo = (tile_like(allocator, picked.shape, dtype, major) for _ in range(2))
    right = tile_like(allocator, b.shape, dtype, major)
    sums = tile_like(allocator, c.shape, c.element_type, major)
    if const_expr(by_rows):
        chosen = gather.read_indices(indices, 0, indices.shape[0], left, thread, WARP)
        gather.rows(a, chosen, 8, left, thread, WARP)
    else:
        gather.columns(a, indices, 0, 8, left, thread, WARP)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    copy_elements(b, right)
    copy_elements(c, sums)

    step = (16, 16 if const_expr(wide) else 8, 16)
    mma = cute.make_tiled_mma(warp.MmaF16BF16Op(dtype, Float32, (16, 8, 16)), permutation_mnk=step)
    left_part = cute.make_rmem_tensor(mma.partition_shape_A(picked.shape), dtype)
    right_part = cute.make_rmem_tensor(mma.partition_shape_B(b.shape), dtype)
    addend = cute.make_rmem_tensor(mma.partition_shape_C(c.shape), c.element_type)
    total = cute.make_rmem_tensor_like(addend, Float32)
    fragments.load(mma, "a", thread, left, left_part)
    fragments.load(mma, "b", thread, right, right_part)
    fragments.load(mma, "c", thread, sums, addend)
    total.store(addend.load().to(Float32))
    cute.gemm(mma, total, left_part, right_part, total)
    cute.arch.sync_warp()
    fragments.store(mma, "c", thread, total, sums)
    fragments.store(mma, "a", thread, left_part, echo)
    cute.arch.sync_warp()
    copy_elements(sums, c)
    copy_elements(echo, picked)


@cute.jit
def gathered_product(
    a, indices, b, c, picked, by_rows: cutlass.Constexpr, wide: cutlass.Constexpr, stream
):
    """picked = a[indices, 8:72] or a[8:72, indices], padded with zeros; c += picked @ b.T."""
    product_kernel(a, indices, b, c, picked, by_rows, wide).launch(
        grid=1, block=WARP, stream=stream
    )


@cute.kernel
def reduce_kernel(values, out, kind: cutlass.Constexpr):
    (thread, _, _), (block, _, _) = cute.arch.thread_idx(), cute.arch.block_idx()
    blocks, threads = values.shape
    reduction, value = getattr(reductions, kind), values[block, thread]
    cluster = reductions.ClusterReducer(reduction, blocks, threads)
    one = Float32(1)
    own = {"MOMENTS": (one, value, Float32(0)), "LOG_SUM_EXP": (value, one)}.get(kind, (value,))
    in_block = reductions.over_block(reduction, own, threads)
    in_cluster = cluster.reduce(own)
    for field in cutlass.range_constexpr(len(own)):
        out[block, thread, 0, field] = in_block[field]
        out[block, thread, 1, field] = in_cluster[field]


@cute.jit
def reduce(values, out, kind: cutlass.Constexpr, stream):
    blocks, threads = values.shape
    reduce_kernel(values, out, kind).launch(
        grid=blocks, block=threads, cluster=(blocks, 1, 1), stream=stream
    )
