"""One call of each GEMM, checked against float64."""

import itertools

import torch

from tests.gpu.support import DTYPES, Guarded, assert_within, integers, random


class Exact:
    """As `Guarded`, but with nothing round it: there, compute-sanitizer is the guard."""

    def __init__(self, rows, columns, dtype):
        self.view = torch.full((rows, columns), float("nan"), device="cuda", dtype=dtype)

    def assert_intact(self):
        assert self.view.is_contiguous()


def _filled(rows, columns, dtype, kind):
    return kind(rows, columns, dtype).view.copy_(random(rows, columns, dtype=dtype))


def workspace_for(n, rows=64):
    return torch.zeros(-(-n // 64) * (64 * rows + 4), device="cuda")


def check_dense(kernel, params, m, n, k, kind=Guarded):
    dtype = DTYPES[params["dtype"]]
    a, b, out = _filled(m, k, dtype, kind), _filled(n, k, dtype, kind), kind(m, n, dtype)
    given = {"bias": 8 * random(n, dtype=dtype)} if params["biased"] else {}
    if kernel.name == "gemm_split_k":
        given["workspace"] = workspace_for(n, params["rows"])
    kernel(a, b, out.view, **given)
    exact = a.double() @ b.double().T + (given["bias"].double() if params["biased"] else 0)
    assert_within(out.view, exact, 2 * a.double().abs() @ b.double().abs().T + 8, (params, m, n, k))
    out.assert_intact()
    assert "workspace" not in given or not given["workspace"].any()


def check_grouped(kernel, params, lengths, n, k, spare=5, kind=Guarded):
    """`spare` rows after the last group must stay as they were."""
    dtype, ends = DTYPES[params["dtype"]], list(itertools.accumulate(lengths))
    m, b = ends[-1] + spare, random(len(lengths), n, k, dtype=dtype)
    a = picked = _filled(77 if params["gathered"] else m, k, dtype, kind)
    out, given = kind(m, n, dtype), {}
    if params["gathered"]:
        given["indices"] = indices = torch.randint(-2, 79, (m,), device="cuda", dtype=torch.int32)
        picked = a[indices.clamp(0, 76)] * ((indices >= 0) & (indices < 77))[:, None]
    kernel(a, b, out.view, integers(*ends), **given)
    for weights, start, stop in zip(b.double(), [0, *ends], ends, strict=False):
        if stop > start:
            part = picked[start:stop].double()
            scale = 2 * part.abs() @ weights.abs().T
            assert_within(out.view[start:stop], part @ weights.T, scale, (params, start, stop))
    assert out.view[ends[-1] :].isnan().all()
    out.assert_intact()
