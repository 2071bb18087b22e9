"""The cross-entropy loss of each row of logits, in one pass over them."""

from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, cute

from builder.device import pdl
from builder.device.rows import EXPONENTIALS, Row, RowPlan, each_row


def store_if_given(tensor: cute.Tensor | None, index: Int32, value: Float32) -> None:
    if tensor is not None:
        tensor[index] = value


class CrossEntropy:
    def __init__(
        self, form: str, wide_block: tuple[int, int, int] | None = None, threads: int = 256
    ) -> None:
        self.plan = RowPlan(form, threads, rewrites=False, wide_block=wide_block, turns=4)

    @cute.jit
    def __call__(
        self,
        logits: cute.Tensor,
        labels: cute.Tensor,
        loss: cute.Tensor,
        lse: cute.Tensor | None,
        ignore_index: Int64,
        stream: CUstream,
    ) -> None:
        self.kernel(logits, labels, loss, lse, ignore_index).launch(
            **self.plan.launch_options(logits), stream=stream
        )

    @cute.kernel
    def kernel(
        self,
        logits: cute.Tensor,
        labels: cute.Tensor,
        loss: cute.Tensor,
        lse: cute.Tensor | None,
        ignore_index: Int64,
    ) -> None:
        def work(row: Row) -> None:
            index, elements, label = row.index, row.elements, Int64(0)
            pdl.wait()
            if row.is_leader:  # Asked for now, it arrives with the row.
                label = labels[index]
            peak, total = row.reduce()
            if row.is_leader:
                picked = Float32(float("nan"))
                if label >= 0 and label < logits.shape[1]:
                    picked = Float32(elements[Int32(label)])
                log_total = cute.math.log(total)
                own = Float32(0) if label == ignore_index else peak - picked + log_total
                store_if_given(loss, index, own)  # The DSL 4.8 cannot assign to it here.
                store_if_given(lse, index, peak + log_total)

        each_row(work, self.plan, logits, EXPONENTIALS)
