"""RMSNorm, with an optional residual."""

from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from builder.device.rows import SQUARES, Row, RowPlan, as_rows, each_row


class RMSNorm:
    def __init__(
        self,
        threads: int,
        early_weight: bool,
        form: str,
        wide_block: tuple[int, int, int] | None = None,
        fewest_lanes: int = 4,
    ) -> None:
        self.plan = RowPlan(
            form, threads, wide_block=wide_block, turns=4, fewest_lanes=fewest_lanes
        )
        self.early_weight = early_weight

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
        x, out = as_rows(x), as_rows(out)
        self.kernel(x, weight, out, residual, residual_out, eps).launch(
            **self.plan.launch_options(x, weight, residual=residual), stream=stream
        )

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
        def work(row: Row) -> None:
            per_element = 1 / Float32(x.shape[1])
            (squares,) = row.reduce(residual, residual_out, self.early_weight)
            inverse_rms = cute.math.rsqrt(squares * per_element + eps)
            row.rewrite(out, lambda values, scale: values * inverse_rms * scale)

        each_row(work, self.plan, x, SQUARES, weight)
