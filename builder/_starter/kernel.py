"""out = alpha * x. An ordinary CuTe DSL kernel: it knows nothing of Cubinet."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import cute

THREADS = 256


class Scale:
    def __init__(self, pdl: bool) -> None:
        self.pdl = pdl

    @cute.jit
    def __call__(
        self, x: cute.Tensor, out: cute.Tensor, alpha: cutlass.Float32, stream: CUstream
    ) -> None:
        self.kernel(x, out, alpha).launch(
            grid=(cute.ceil_div(x.shape[0], THREADS), 1, 1),
            block=(THREADS, 1, 1),
            stream=stream,
            use_pdl=self.pdl,
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor, alpha: cutlass.Float32) -> None:
        if cutlass.const_expr(self.pdl):
            cute.arch.griddepcontrol_wait()  # The kernel before this one may still be writing x.
        index = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
        if index < x.shape[0]:
            out[index] = (alpha * x[index].to(cutlass.Float32)).to(out.element_type)
