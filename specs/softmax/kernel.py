"""Softmax along each row."""

from cuda.bindings.driver import CUstream
from cutlass import cute

from builder.device.reductions import exp
from builder.device.rows import EXPONENTIALS, KEPT_EXPONENTIALS, Row, RowPlan, each_row


class Softmax:
    def __init__(
        self, form: str, wide_block: tuple[int, int, int] | None, keeps: bool = True
    ) -> None:
        self.plan = RowPlan(form, wide_block=wide_block, turns=4)
        self.keeps = keeps

    @cute.jit
    def __call__(self, x: cute.Tensor, out: cute.Tensor, stream: CUstream) -> None:
        self.kernel(x, out).launch(**self.plan.launch_options(x), stream=stream)

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor) -> None:
        def work(row: Row) -> None:
            peak, total = row.reduce()
            share = cute.arch.rcp_approx(total)
            # The first chunk's exponentials, if they are kept in registers, need only a new scale.
            own_peak, _ = row.first_statistic
            own_share = exp(own_peak - peak) * share
            rescale = (lambda kept: kept * own_share) if self.keeps else None
            row.rewrite(out, lambda values: exp(values - peak) * share, first=rescale)

        each_row(work, self.plan, x, KEPT_EXPONENTIALS if self.keeps else EXPONENTIALS)
