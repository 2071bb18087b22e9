"""Data and checks for the GPU tests."""

import torch

GUARD = 64  # elements on each side of an output, which must stay as they were
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, device="cuda", dtype=torch.float32).to(dtype)


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, float("nan"), device="cuda", dtype=dtype)


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, device="cuda", dtype=dtype)


def all_patterns():
    return torch.arange(1 << 16, device="cuda").to(torch.int16).view(torch.bfloat16)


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


def assert_within(actual, exact, scale, note=""):
    """One rounding from the float64 result, and 2**-20 of `scale` for the float32 arithmetic."""
    info = torch.finfo(actual.dtype)
    slack = max(info.smallest_normal * info.eps, 2.0**-126)
    allowed = 0.501 * info.eps * exact.abs() + 2.0**-20 * scale + slack
    excess = ((actual.double() - exact).abs() / allowed).nan_to_num(float("inf")).max().item()
    assert excess <= 1, f"the error is {excess:.3g} times what is allowed: {note}"


def variants_of(kernel, **axes):
    """Each Hopper variant with these axes: its axis values, and the kernel narrowed to it."""
    found = [v.params for v in kernel.select(**axes).variants if v.target == "sm_90a"]
    assert found, f"{kernel.name} has no variant with {axes}"
    return [(params, kernel.select(**params)) for params in found]


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph
