"""LayerNorm, with an optional bias and an optional residual."""

from functools import partial

from cuda.bindings.driver import CUstream
from cutlass import Float32, cute

from builder.device.rows import MEAN_AND_SPREAD, Row, RowPlan, each_row


def normalise(
    mean: Float32,
    inverse_deviation: Float32,
    values: cute.TensorSSA,
    weight: cute.TensorSSA,
    bias: cute.TensorSSA | None = None,
) -> cute.TensorSSA:
    scaled = (values - mean) * inverse_deviation * weight
    return scaled if bias is None else scaled + bias


class LayerNorm:
    def __init__(
        self,
        early_weight: bool,
        form: str,
        wide_block: tuple[int, int, int] | None = None,
        turns: int = 1,
        packed_chunks: int | None = None,
        fewest_lanes: int = 4,
    ) -> None:
        self.plan = RowPlan(
            form,
            wide_block=wide_block,
            turns=turns,
            packed_chunks=packed_chunks,
            fewest_lanes=fewest_lanes,
        )
        self.early_weight = early_weight

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        weight: cute.Tensor,
        out: cute.Tensor,
        bias: cute.Tensor | None,
        residual: cute.Tensor | None,
        residual_out: cute.Tensor | None,
        eps: Float32,
        stream: CUstream,
    ) -> None:
        self.kernel(x, weight, out, bias, residual, residual_out, eps).launch(
            **self.plan.launch_options(x, weight, bias, residual=residual), stream=stream
        )

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        weight: cute.Tensor,
        out: cute.Tensor,
        bias: cute.Tensor | None,
        residual: cute.Tensor | None,
        residual_out: cute.Tensor | None,
        eps: Float32,
    ) -> None:
        def work(row: Row) -> None:
            per_element = 1 / Float32(x.shape[1])
            _, mean, spread = row.reduce(residual, residual_out, self.early_weight)
            row.rewrite(out, partial(normalise, mean, cute.math.rsqrt(spread * per_element + eps)))

        each_row(work, self.plan, x, MEAN_AND_SPREAD, weight, bias)
