"""Host functions with each thing that a plan must express."""

import cutlass
from cutlass import Float32, Int32, cute
from cutlass.experimental.cuda import tensor_map


@cute.kernel
def add_at(out, index: Int32, amount: Int32):
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.atomic_add(out.iterator + index, amount)


@cute.kernel
def put_floats(out, a: Float32, b: Float32, c: Float32, whole: Int32):
    out[0], out[1], out[2], out[3] = a, b, c, whole.to(Float32)


@cute.jit
def control(out, n: Int32, divisor: Int32, stream):
    """out = [ceil(log2(n)), a branch's result, 0 + 1 + ... over (n % 4) launches, n > 100]."""
    log = Int32(0)
    while (cutlass.Int64(1) << log) < n:
        log += 1
    add_at(out, 0, log).launch(grid=1, block=32, stream=stream)
    chosen = Int32(-1)
    if n % 2 == 0:
        chosen = n // divisor
    add_at(out, 1, chosen).launch(grid=1, block=32, stream=stream)
    for step in range(n % 4):
        add_at(out, 2, step + 1).launch(grid=1, block=32, stream=stream)
    if n > 100:
        add_at(out, 3, 1).launch(grid=1, block=32, stream=stream)


@cute.jit
def floats(out, x: Float32, n: Int32):
    """It takes no stream, so the DSL launches on the null one."""
    ratio = -(x + 1.5) / n.to(Float32)
    put_floats(out, ratio, cute.math.log2(x), cute.math.sqrt(x), (x * 3).to(Int32)).launch(
        grid=1, block=1
    )


@cute.kernel
def put_geometry(out):
    if cute.arch.thread_idx()[0] + cute.arch.block_idx()[0] + cute.arch.block_idx()[1] == 0:
        out[0], out[1], _ = cute.arch.grid_dim()
        out[2] = cute.arch.block_dim()[0]
        out[3] = cute.arch.block_in_cluster_dim()[0]
        out[4] = cute.arch.dynamic_smem_size()


@cute.jit
def geometry(out, x: Int32, y: Int32, threads: Int32, cluster: Int32, shared: Int32, stream):
    put_geometry(out).launch(
        grid=(x, y, 1), block=(threads, 1, 1), cluster=(cluster, 1, 1), smem=shared, stream=stream
    )


@cute.jit
def cooperative(out, blocks: Int32, stream):
    add_at(out, 0, 1).launch(
        grid=blocks, block=64, smem=20000, cooperative=True, min_blocks_per_mp=4, stream=stream
    )


@cute.jit
def asserting(out, n: Int32, stream):
    add_at(out, 0, 1).launch(grid=1, block=32, stream=stream)
    cute.testing.assert_(n != 13, "n is unlucky")
    add_at(out, 0, n).launch(grid=1, block=32, stream=stream)


@cute.kernel
def load_box(descriptor: cutlass.GridConstant[tensor_map.TensorMap], out, row: Int32):
    allocator = cutlass.memory.SmemAllocator()
    box = allocator.allocate_tensor(Float32, cute.make_layout(8 * 16), byte_alignment=128)
    arrived = allocator.allocate_array(cutlass.Int64, 1)
    cute.arch.mbarrier_init(arrived, 1)
    cute.arch.mbarrier_init_fence()
    cute.arch.mbarrier_arrive_and_expect_tx(arrived, 8 * 16 * 4)
    cutlass._mlir.dialects.llvm.inline_asm(
        None,
        [
            Int32(box.iterator.toint()).ir_value(),
            cutlass.Int64(descriptor.get_ptr().toint()).ir_value(),
            row.ir_value(),
            Int32(arrived.toint()).ir_value(),
        ],
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[$0], [$1, {0, $2}], [$3];",
        "r,l,r,r",
        has_side_effects=True,
    )
    cute.arch.mbarrier_wait(arrived, 0)
    for index in range(8 * 16):
        out[index // 16, index % 16] = box[index]


@cute.jit
def encoded_tma(src, out, row: Int32, stream):
    """out = src[row : row + 8, :16], through a descriptor that the driver encodes."""
    descriptor = tensor_map.create_tensor_map_tiled_from_view(src, (8, 16), stride_order=(1, 0))
    load_box(descriptor, out, row).launch(grid=1, block=1, stream=stream)


@cute.jit
def long_grid(out, rows, more: cutlass.Int64, stream):
    """Both grids are cut down from 64 bits."""
    add_at(out, 0, 1).launch(grid=cute.ceil_div(rows.shape[0], 4), block=32, stream=stream)
    add_at(out, 0, 1).launch(grid=more + 1, block=32, stream=stream)
