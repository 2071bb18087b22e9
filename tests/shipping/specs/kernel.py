"""A tiny kernel whose variants differ, for the tests of packing."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute


class Affine:
    def __init__(self, threads=128, offset=0):
        self.threads = threads
        self.offset = offset

    @cute.jit
    def __call__(self, x: cute.Tensor, out: cute.Tensor, alpha: cutlass.Float32, stream: CUstream):
        self.kernel(x, out, alpha).launch(
            grid=(cute.ceil_div(x.shape[0], self.threads), 1, 1),
            block=(self.threads, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor, alpha: cutlass.Float32):
        index = cute.arch.block_idx()[0] * self.threads + cute.arch.thread_idx()[0]
        if index < x.shape[0]:
            out[index] = (alpha * x[index].to(cutlass.Float32) + self.offset).to(out.element_type)
