"""What kernels from libraries need beyond tensors and scalars."""

import cutlass
import cutlass.utils
from cutlass import Float32, Int32, cute
from cutlass.cute import experimental
from cutlass.experimental.cuda import tensor_map

PIXELS, CHANNELS = 64, 4


@cute.kernel
def count_clusters(out, told):
    if cute.arch.block_idx()[0] == 0:
        out[0] = cute.arch.grid_dim()[0] // 2
        out[1] = told


@cute.jit
def assumed_clusters(out, told: cutlass.Constexpr, stream):
    asked = cutlass.utils.HardwareInfo().get_max_active_clusters(2)
    count_clusters(out, told).launch(grid=2 * asked, block=1, cluster=(2, 1, 1), stream=stream)


@cute.jit
def served_clusters(out, told: Int32, stream):
    count_clusters(out, told).launch(grid=2 * told, block=1, cluster=(2, 1, 1), stream=stream)


@experimental.kernel
def store_tile(table: cute.Tensor, index: Int32, first: Float32):
    layout = cute.make_layout((32, 32), stride=(32, 1))
    pointer = cute.make_ptr(Float32, table[index], cutlass.AddressSpace.gmem, assumed_align=16)
    out = experimental.tma_update(cute.make_tensor(pointer, layout))
    tile = experimental.allocate(Float32, cutlass.AddressSpace.smem, layout, alignment=128)
    column = cute.arch.thread_idx()[0]
    for row in range(32):
        tile[row, column] = first + Float32(32 * row + column)
    cute.arch.fence_view_async_shared()
    cute.arch.sync_threads()
    experimental.tma_store(tile, out, cta_v_map=experimental.get_cta_v_map_c(out, (32, 32)))
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0)


@experimental.jit
def two_workspaces(table: cute.Tensor, first: Float32, stream):
    """Counts up from `first` through the two 32 x 32 tiles whose addresses are in the table."""
    for index in cutlass.range_constexpr(2):
        store = store_tile(table, Int32(index), first + 1024.0 * index)
        store.launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


@cute.kernel
def load_column(descriptor: cutlass.GridConstant[tensor_map.TensorMap], out, corner: Int32):
    allocator = cutlass.memory.SmemAllocator()
    column = allocator.allocate_tensor(Float32, cute.make_layout(PIXELS * CHANNELS), 128)
    barrier = allocator.allocate_array(cutlass.Int64, 1)
    cute.arch.mbarrier_init(barrier, 1)
    cute.arch.mbarrier_init_fence()
    cute.arch.mbarrier_arrive_and_expect_tx(barrier, PIXELS * CHANNELS * 4)
    operands = [
        *(Int32(column.iterator.toint()), cutlass.Int64(descriptor.get_ptr().toint()), corner),
        *(Int32(barrier.toint()), cutlass.Int16(1), cutlass.Int16(1)),
    ]
    cutlass._mlir.dialects.llvm.inline_asm(
        None,
        [operand.ir_value() for operand in operands],
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
        "[$0], [$1, {0, $2, $2, 0}], [$3], {$4, $5};",
        "r,l,r,r,h,h",
        has_side_effects=True,
    )
    cute.arch.mbarrier_wait(barrier, 0)
    for index in range(PIXELS * CHANNELS):
        out[index // CHANNELS, index % CHANNELS] = column[index]


@cute.jit
def encoded_im2col(image, out, padding: Int32, stream):
    """What a 2 x 2 filter's last tap sees, with padding above the image and to its left."""
    descriptor = tensor_map.create_tensor_map_im2col_from_view(
        image, (-padding, -padding), (-1, -1), CHANNELS, PIXELS, stride_order=(3, 2, 1, 0)
    )
    load_column(descriptor, out, -padding).launch(grid=1, block=1, stream=stream)


@cute.kernel
def copy_bytes(packed, out):
    row, byte = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    start = cute.recast_ptr(packed[row, None].iterator, dtype=cutlass.Uint8)
    out[row, byte] = cute.make_tensor(start, out.shape[1])[byte]


@cute.jit
def packed_rows(packed, out, stream):
    """Each row's bytes, from where the compiler's own arithmetic finds that row."""
    copy_bytes(packed, out).launch(grid=out.shape[0], block=out.shape[1], stream=stream)
