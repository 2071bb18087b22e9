"""Data and checks for the GPU tests."""

import torch

GUARD = 64  # elements on each side of an output, which must stay as they were


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=torch.float32).to(dtype)


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, float("nan"), device="cuda", dtype=dtype)


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, device="cuda", dtype=dtype)


class Guarded:
    """A poisoned matrix inside a larger poisoned one."""

    def __init__(self, rows, columns, dtype=torch.bfloat16):
        self._whole = poisoned(rows + 2, columns + 2 * GUARD, dtype=dtype)
        self.view = self._whole[1:-1, GUARD:-GUARD]

    def assert_intact(self):
        written = (~self._whole.isnan()).sum().item()
        assert written == (~self.view.isnan()).sum().item(), "a write went outside the output"


def rmsnorm_reference(x, weight, eps=1e-6):
    x = x.double()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight.double()


def assert_rounded_from(actual, exact):
    """Within one rounding of the float64 result, and a little for float32 arithmetic."""
    info = torch.finfo(actual.dtype)
    slack = info.smallest_normal * info.eps
    torch.testing.assert_close(actual.double(), exact, rtol=0.51 * info.eps, atol=slack)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph
