"""Kernels that only move data, each through a few functions of builder.device."""

import cutlass
from cutlass import Int32, Int64, const_expr, cute

from builder.device import blackwell, bulk, copies, ragged, swizzle, tma

THREADS = 128
TILE = (32, 64)


@cute.jit
def open_barrier(allocator):
    barrier = allocator.allocate_array(Int64, 1)
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(barrier, 1)
        cute.arch.mbarrier_init_fence()
    cute.arch.barrier()
    return barrier


@cute.kernel
def vector_kernel(src, dst, asynchronous: cutlass.Constexpr):
    thread, block, tile = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], (THREADS * 8,)
    load = copies.tiled_1d(src.element_type, THREADS, 4, asynchronous)
    store = copies.tiled_1d(dst.element_type, THREADS, 4)
    shared = cutlass.memory.SmemAllocator().allocate_tensor(
        src.element_type, cute.make_layout(tile), 16
    )
    mine = load.get_slice(thread)
    mask = copies.inside(mine, tile, (src.shape[0] - block * tile[0],))
    source = mine.partition_S(cute.local_tile(src, tile, (block,)))
    cute.copy(load, source, mine.partition_D(shared), pred=mask)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    target = store.get_slice(thread).partition_D(cute.local_tile(dst, tile, (block,)))
    copies.convert(store, copies.to_registers(mine.partition_D(shared)), target, pred=mask)


@cute.jit
def convert_vector(src, dst, asynchronous: cutlass.Constexpr, stream):
    blocks = cute.ceil_div(src.shape[0], THREADS * 8)
    vector_kernel(src, dst, asynchronous).launch(grid=blocks, block=THREADS, stream=stream)


@cute.kernel
def pad_kernel(src, dst, by_tma, by_threads):
    thread, dtype = cute.arch.thread_idx()[0], src.element_type
    layout = swizzle.tile_layout(dtype, dst.shape)
    shared = swizzle.allocate(cutlass.memory.SmemAllocator(), dtype, layout)
    load = copies.tiled_2d(dtype, THREADS, 2, asynchronous=True)
    mine = load.get_slice(thread)
    source = mine.partition_S(cute.local_tile(src, dst.shape, (0, 0)))
    mask = copies.inside(mine, dst.shape, src.shape)
    cute.copy(load, source, swizzle.partition_target(mine, shared), pred=mask)
    cute.arch.cp_async_commit_group()
    cute.arch.cp_async_wait_group(0)
    cute.arch.fence_view_async_shared()
    cute.arch.barrier()
    if thread < 32:
        tma.store(by_tma, (0, 0), shared)
        bulk.finish()
    store = copies.tiled_2d(by_threads.element_type, THREADS, 4, 2)
    mine = store.get_slice(thread)
    held = copies.to_registers(swizzle.partition_source(mine, shared))
    copies.convert(store, held, mine.partition_D(by_threads))


@cute.jit
def pad_tile(src, dst, wide, stream):
    """Threads swizzle a tile, and both TMA and other threads must find it as they left it."""
    by_tma = tma.store_map(dst, swizzle.tile_layout(dst.element_type, dst.shape))
    pad_kernel(src, dst, by_tma, wide).launch(grid=1, block=THREADS, stream=stream)


@cute.kernel
def bulk_kernel(src, dst, total):
    allocator, row = cutlass.memory.SmemAllocator(), cute.arch.block_idx()[0]
    shared = allocator.allocate_tensor(src.element_type, total.layout, 16)
    barrier = open_barrier(allocator)
    bulk.load(src[row, None], shared, barrier)
    cute.arch.mbarrier_wait(barrier, 0)
    bulk.store(shared, dst[row, None])
    bulk.add(shared, total)
    bulk.finish()


@cute.jit
def copy_and_add_rows(src, dst, total, stream):
    bulk_kernel(src, dst, total).launch(grid=src.shape[0], block=1, stream=stream)


@cute.kernel
def run_kernel(source, whole, target, start: Int32, stop: Int32, dtype: cutlass.Constexpr):
    allocator, (down, across, _) = cutlass.memory.SmemAllocator(), cute.arch.block_idx()
    shared = swizzle.allocate(allocator, dtype, swizzle.tile_layout(dtype, TILE))
    barrier = open_barrier(allocator)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, cute.size(shared) * dtype.width // 8)
    place = (down * TILE[0], across * TILE[1])
    corner = ragged.corner(start, stop, *place)
    tma.load(source, corner, shared, barrier, descriptor=tma.descriptor_address(source))
    cute.arch.mbarrier_wait(barrier, 0)
    tma.store(whole, place, shared)
    tma.store(target, corner, shared)
    bulk.finish()


@cute.jit
def add_run(src, padded, total, start: Int32, stop: Int32, stream):
    """`padded` gets src[start:stop] and then zeros, and the run is added to that of `total`."""
    layout = swizzle.tile_layout(src.element_type, TILE)
    run_kernel(
        tma.load_map(ragged.view(src), layout),
        tma.store_map(padded, layout),
        tma.store_map(ragged.view(total), layout, add=True),
        start,
        stop,
        src.element_type,
    ).launch(grid=(*cute.ceil_div(padded.shape, TILE), 1), block=32, stream=stream)


@cute.kernel
def gather4_kernel(source, indices, target, dtype: cutlass.Constexpr):
    allocator = cutlass.memory.SmemAllocator()
    shared = swizzle.allocate(allocator, dtype, swizzle.tile_layout(dtype, TILE))
    barrier = open_barrier(allocator)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, cute.size(shared) * dtype.width // 8)
    blackwell.gather_rows(source, indices, (0, 0), shared, barrier)
    cute.arch.mbarrier_wait(barrier, 0)
    tma.store(target, (0, 0), shared)
    bulk.finish()


@cute.jit
def gather4(src, indices, dst, stream):
    layout = swizzle.tile_layout(src.element_type, TILE)
    gather4_kernel(
        blackwell.gather_map(src, indices, layout),
        indices,
        tma.store_map(dst, layout),
        src.element_type,
    ).launch(grid=1, block=32, stream=stream)


@cute.kernel
def tensor_memory_kernel(dst):
    thread, columns = cute.arch.thread_idx()[0], const_expr(dst.shape[1])
    address = cutlass.memory.SmemAllocator().allocate_array(Int32, 1)
    if thread < 32:
        cute.arch.alloc_tmem(columns, address)
        cute.arch.relinquish_tmem_alloc_permit()
    cute.arch.barrier()
    memory = cute.arch.retrieve_tmem_ptr(dst.element_type, 16, address)
    tile = cute.make_tensor(memory, cute.make_layout(dst.shape, stride=(1 << 16, 1)))
    cute.autovec_copy(blackwell.load_tensor_memory(tile, thread), dst[thread, None])
    cute.arch.barrier()
    if thread < 32:
        cute.arch.dealloc_tmem(memory, columns)


@cute.jit
def read_tensor_memory(dst, stream):
    tensor_memory_kernel(dst).launch(grid=1, block=THREADS, stream=stream)
