"""Host functions that ask for a GPU, do what a plan cannot, or launch in a risky way."""

import dataclasses

import cutlass
from cuda.bindings import driver, runtime
from cutlass import Constexpr, Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync
from cutlass.experimental.cuda import tensor_map


@cute.kernel
def copy(out, value: Int32):
    out[0] = value


@cute.kernel
def copy_2(out, value: Int32):
    out[1] = value


@cute.kernel
def copy_after_wait(out, value: Int32):
    cute.arch.griddepcontrol_wait()
    out[2] = value


class Stage:
    @cute.kernel
    def kernel(self, out):
        out[3] = 1


@cute.kernel
def renamed(out):
    out[3] = 2


renamed.set_name_prefix("copy")


@cute.jit
def chain(out, stream):
    copy_after_wait(out, 1).launch(grid=1, block=1, stream=stream, use_pdl=True)
    copy(out, 2).launch(grid=1, block=1, stream=stream, use_pdl=True)
    copy_2(out, 3).launch(grid=1, block=1, stream=stream, use_pdl=True)
    Stage().kernel(out).launch(grid=1, block=1, stream=stream, use_pdl=True)
    renamed(out).launch(grid=1, block=1, stream=stream, use_pdl=True)


@cute.jit
def pair(out, n: Int32, stream):
    """Only the kernel that is launched with PDL needs the wait."""
    copy(out, n * 3 + 1).launch(grid=(n + 7) // 8, block=32, stream=stream)
    if n > 1000:
        copy_after_wait(out, n).launch(grid=2, block=1, cluster=(2, 1, 1), use_pdl=True)


@cute.jit
def too_new(out):
    copy(out, 1).launch(grid=1, block=1, use_pdl=True)


@cute.jit
def carved(out, percent: Constexpr, blocks: Constexpr):
    copy(out, 1).launch(
        grid=1, block=1, smem=20000, preferred_smem_carveout=percent, min_blocks_per_mp=blocks
    )


def ask(question):
    if question == "hardware_info":
        return cutlass.utils.HardwareInfo().get_device_multiprocessor_count()
    if question == "clusters":
        return cutlass.utils.HardwareInfo().get_max_active_clusters(2)
    if question == "driver":
        driver.cuInit(0)
        key = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
        return driver.cuDeviceGetAttribute(key, driver.cuDeviceGet(0)[1])[1]
    if question == "runtime":
        key = runtime.cudaDeviceAttr.cudaDevAttrMultiProcessorCount
        return runtime.cudaDeviceGetAttribute(key, runtime.cudaGetDevice()[1])[1]
    if question == "properties":
        return runtime.cudaGetDeviceProperties(0)[1].multiProcessorCount
    if question == "guess":
        try:
            return ask("hardware_info")
        except Exception:
            return 108
    import torch

    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


@cute.jit
def asking(out, question: Constexpr):
    copy(out, 1).launch(grid=ask(question), block=1)


@dataclasses.dataclass
class Doubling:
    n: Int32
    twice: Int32 = None

    def __post_init__(self):
        if self.twice is None:
            self.twice = self.n * 2


@cute.jit
def typed(out, wide: Int64 = 0, fixed: Constexpr = 0, real: Float32 = 0, group=None):
    copy(out, 1).launch(grid=1, block=1)


@cute.jit
def quoted(out, wide: "Int64" = 0, fixed: "Constexpr" = 0):
    copy(out, 1).launch(grid=1, block=1)


@cute.jit
def inexpressible(out, n: Int32, what: Constexpr, event=driver.CUevent(0)):  # noqa: B008
    if cutlass.const_expr(what == "printf"):
        cute.printf("n is %d", n)
    if cutlass.const_expr(what == "read"):
        n = out[1]
    if cutlass.const_expr(what == "write"):
        out[1] = n
    extra = {}
    if cutlass.const_expr(what.endswith("event")):
        extra = {what: event}
    if cutlass.const_expr(what != "nothing"):
        copy(out, n).launch(grid=1, block=1, **extra)


@cute.jit
def looked_up(out, n: Int32):
    table = cute.make_rmem_tensor(4, Int32)
    for index in cutlass.range_constexpr(4):
        table[index] = 10 * (index + 1)
    table[n // 4 % 4] = 7
    copy(out, 1).launch(grid=table[n % 4], block=1)


@cute.kernel
def prefetch_inline(atom):
    cpasync.prefetch_descriptor(atom)


@cute.kernel
def keep_encoded(descriptor: cutlass.GridConstant[tensor_map.TensorMap], out):
    out[0] = Int32(descriptor.get_ptr().toint())


@cute.jit
def tma(src, out, encoded: Constexpr, skip: Constexpr = 0):
    src = cute.make_tensor(src.iterator + skip, src.layout)
    if cutlass.const_expr(encoded):
        descriptor = tensor_map.create_tensor_map_tiled_from_view(src, (8, 16), stride_order=(1, 0))
        keep_encoded(descriptor, out).launch(grid=1, block=1)
    else:
        box = cute.make_ordered_layout((8, 16), order=(1, 0))
        atom, _ = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), src, box, (8, 16))
        prefetch_inline(atom).launch(grid=1, block=1)
