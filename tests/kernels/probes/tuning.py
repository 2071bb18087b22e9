"""Kernels whose variants differ widely in speed, and some of which are wrong on purpose."""

import cutlass
from cutlass import Float32, Int32, const_expr, cute

THREADS = 128


@cute.jit
def dawdle(nanoseconds: cutlass.Constexpr):
    if const_expr(nanoseconds > 0):
        start = cute.arch.globaltimer()
        while cute.arch.globaltimer() - start < nanoseconds:
            pass


@cute.kernel
def accumulate_kernel(x, total, out, scale: Float32, manner: cutlass.Constexpr):
    dawdle({"slow": 60000, "quick": 15000}.get(manner, 0))
    for index in range(cute.arch.thread_idx()[0], x.shape[0], THREADS):
        value = total[index] + scale * x[index]
        total[index] = value
        if const_expr(manner == "wrong"):
            value += 1.0
        out[index] = value


@cute.jit
def accumulate(x, total, out, scale: Float32, manner: cutlass.Constexpr, stream):
    """total += scale * x, and out = total. The wrong manner is the fastest."""
    accumulate_kernel(x, total, out, scale, manner).launch(grid=1, block=THREADS, stream=stream)


@cute.kernel
def gather_kernel(table, indices, out, delay: cutlass.Constexpr):
    dawdle(delay)
    for index in range(cute.arch.thread_idx()[0], indices.shape[0], THREADS):
        out[index] = table[indices[index]]


@cute.jit
def gather(table, indices, out, delay: cutlass.Constexpr, stream):
    gather_kernel(table, indices, out, delay).launch(grid=1, block=THREADS, stream=stream)


@cute.kernel
def spread_kernel(x, first, second, shift: Int32, negate: cutlass.Constexpr):
    for index in range(cute.arch.thread_idx()[0], x.shape[0], THREADS):
        value = x[index] + shift.to(Float32)
        if const_expr(negate):
            value = -value
        first[index] = value
        second[index] = 2 * value


@cute.jit
def spread(x, outs, shift: Int32, negate: cutlass.Constexpr, stream):
    """outs = [x + shift, 2 * (x + shift)], negated or not."""
    spread_kernel(x, outs[0], outs[1], shift, negate).launch(grid=1, block=THREADS, stream=stream)
