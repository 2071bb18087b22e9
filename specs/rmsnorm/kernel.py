"""RMSNorm with an optional residual: one block for each row, which it holds in registers."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, const_expr, cute

VECTOR = 8  # 16-bit elements in one 16-byte access
WARP = 32


class RMSNorm:
    def __init__(self, hidden: int, threads: int, early_weight: bool) -> None:
        if hidden % VECTOR:
            raise ValueError(f"hidden must be a multiple of {VECTOR}, not {hidden}")
        self.hidden = hidden
        self.threads = threads
        self.early_weight = early_weight
        self.vectors = hidden // VECTOR
        self.passes = -(-self.vectors // threads)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        weight: cute.Tensor,
        out: cute.Tensor,
        residual: cute.Tensor | None,
        residual_out: cute.Tensor | None,
        eps: Float32,
        stream: CUstream,
    ) -> None:
        self.kernel(x, weight, out, residual, residual_out, eps).launch(
            grid=(x.shape[0], 1, 1), block=(self.threads, 1, 1), stream=stream, use_pdl=True
        )

    @cute.jit
    def load(self, row: cute.Tensor) -> cute.Tensor:
        """This thread's vectors of a row, with zeros past its end."""
        fragment = cute.make_rmem_tensor((VECTOR, self.passes), row.element_type)
        fragment.fill(0)
        vectors = cute.zipped_divide(row, cute.make_layout(VECTOR))
        for step in cutlass.range_constexpr(self.passes):
            index = step * self.threads + cute.arch.thread_idx()[0]
            if (step + 1) * self.threads <= self.vectors or index < self.vectors:
                cute.autovec_copy(vectors[None, index], fragment[None, step])
        return fragment

    @cute.jit
    def store(self, fragment: cute.Tensor, row: cute.Tensor) -> None:
        vectors = cute.zipped_divide(row, cute.make_layout(VECTOR))
        for step in cutlass.range_constexpr(self.passes):
            index = step * self.threads + cute.arch.thread_idx()[0]
            if (step + 1) * self.threads <= self.vectors or index < self.vectors:
                cute.autovec_copy(fragment[None, step], vectors[None, index])

    def add_residual(
        self, values: cute.Tensor, residual: cute.Tensor, residual_out: cute.Tensor, row: Int32
    ) -> None:
        addend = self.load(residual[row, None])
        total = values.load().to(Float32) + addend.load().to(Float32)
        values.store(total.to(values.element_type))
        self.store(values, residual_out[row, None])

    @cute.jit
    def block_sum(self, value: Float32) -> Float32:
        warps = self.threads // WARP
        partial = cutlass.memory.SmemAllocator().allocate_tensor(Float32, cute.make_layout(warps))
        value = cute.arch.warp_reduction_sum(value)
        thread = cute.arch.thread_idx()[0]
        if thread % WARP == 0:
            partial[thread // WARP] = value
        cute.arch.barrier()
        total = Float32(0)
        for warp in cutlass.range_constexpr(warps):
            total += partial[warp]
        return total

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        weight: cute.Tensor,
        out: cute.Tensor,
        residual: cute.Tensor | None,
        residual_out: cute.Tensor | None,
        eps: Float32,
    ) -> None:
        row = cute.arch.block_idx()[0]
        if const_expr(self.early_weight):
            scale = self.load(weight)
        cute.arch.griddepcontrol_wait()
        values = self.load(x[row, None])
        if const_expr(not self.early_weight):
            scale = self.load(weight)
        if const_expr(residual is not None):
            self.add_residual(values, residual, residual_out, row)
        cute.arch.griddepcontrol_launch_dependents()

        wide = values.load().to(Float32)
        squares = self.block_sum((wide * wide).reduce(cute.ReductionOp.ADD, 0.0, 0))
        inverse_rms = cute.math.rsqrt(squares / self.hidden + eps)
        values.store((wide * inverse_rms * scale.load().to(Float32)).to(out.element_type))
        self.store(values, out[row, None])
