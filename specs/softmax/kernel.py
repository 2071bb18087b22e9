"""Softmax along each row."""

from cuda.bindings.driver import CUstream
from cutlass import cute

from builder.device.reductions import exp
from builder.device.rows import EXPONENTIALS, Row, RowPlan


class Softmax:
    def __init__(self, form: str, wide_block: tuple[int, int, int] | None) -> None:
        self.plan = RowPlan(form, wide_block=wide_block)

    @cute.jit
    def __call__(self, x: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
        self.kernel(x, out).launch(**self.plan.launch_options(x), stream=stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor) -> None:
        row = Row(self.plan, x, EXPONENTIALS)
        peak, total = row.reduce()
        share = cute.arch.rcp_approx(total)
        # The first chunk's exponentials are still in registers, and need only a new scale.
        own_peak, _ = row.first_statistic
        own_share = exp(own_peak - peak) * share
        row.rewrite(
            out,
            lambda values: exp(values - peak) * share,
            first=lambda values: exp(values - own_peak) * own_share,
        )
