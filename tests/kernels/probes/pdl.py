"""A producer that lets its successor start early and writes late, and consumers of its result."""

import cutlass
from cutlass import Int64, const_expr, cute

THREADS = 256


@cute.jit
def pause(nanoseconds: Int64):
    start = cute.arch.globaltimer()
    while cute.arch.globaltimer() - start < nanoseconds:
        pass


@cute.jit
def copy_all(src, dst):
    for index in range(cute.arch.thread_idx()[0], src.shape[0], THREADS):
        dst[index] = src[index]


@cute.kernel
def late_kernel(src, dst, nanoseconds: Int64):
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    pause(nanoseconds)
    copy_all(src, dst)


@cute.jit
def late_copy(src, dst, nanoseconds: Int64, stream):
    late_kernel(src, dst, nanoseconds).launch(grid=1, block=THREADS, stream=stream, use_pdl=True)


@cute.kernel
def prompt_kernel(src, dst, waits: cutlass.Constexpr):
    if const_expr(waits):
        cute.arch.griddepcontrol_wait()
    copy_all(src, dst)


@cute.jit
def prompt_copy(src, dst, waits: cutlass.Constexpr, stream):
    prompt_kernel(src, dst, waits).launch(grid=1, block=THREADS, stream=stream, use_pdl=True)


@cute.kernel
def spin_kernel(flag, seen, nanoseconds: Int64):
    start, value = cute.arch.globaltimer(), cutlass.Int32(0)
    while value == 0 and cute.arch.globaltimer() - start < nanoseconds:
        value = cute.arch.atomic_add(flag.iterator, cutlass.Int32(0))
    seen[0] = value


@cute.jit
def spin(flag, seen, nanoseconds: Int64, stream):
    """Waits for another kernel to set `flag`, but no longer than it is told."""
    spin_kernel(flag, seen, nanoseconds).launch(grid=1, block=1, stream=stream)
