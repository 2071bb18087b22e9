"""One call of `gemv` or `gemv_swiglu`, checked against float64."""

import torch

from tests.gpu.gemms import Exact, filled, through_swiglu
from tests.gpu.support import DTYPES, Guarded, assert_within, random, rmsnorm_reference, variants_of

NAMES = ["gemv", "gemv_swiglu"]
EPS = 0.1


def normalised(a, weight):
    """Rounded to the dtype, and how far from that f32 may land where it is near a tie."""
    exact = rmsnorm_reference(a, weight, EPS)
    low, high = ((exact * (1 + sign * 2.0**-19)).to(a.dtype).double() for sign in (-1, 1))
    return (low + high) / 2, (high - low).abs() / 2


def check(kernel, params, m, n, k, kind=Guarded, in_place=False):
    dtype, gated = DTYPES[params["dtype"]], kernel.name == "gemv_swiglu"
    a, b = filled(m, k, dtype, kind), filled(2 * n if gated else n, k, dtype, kind)
    a *= torch.tensor([1, 8, 0.25, 3], device="cuda")[:m, None]  # Each row has its own norm.
    b /= k**0.5
    out, given, addend = kind(m, n, dtype), {}, 0
    x, doubt = a.double(), 0
    if params["normed"]:
        given |= {"norm_weight": random(k, dtype=dtype), "eps": EPS}
        x, doubt = normalised(a, given["norm_weight"])
    if params.get("added"):
        residual = filled(m, n, dtype, kind)
        given["residual"] = out.view.copy_(residual) if in_place else residual
        addend = residual.double()
    kernel(a, b, out.view, **given)
    exact = x @ b.double().T + addend
    scale = (2 * x.abs() + 2**20 * doubt) @ b.double().abs().T + 8
    if gated:
        exact, scale = through_swiglu(exact, scale)
    assert_within(out.view, exact, scale, (params, m, n, k))
    out.assert_intact()


def gemv_kernels(bundle):
    """For the sanitizer. The second size has more chunks than stages, and the last many groups."""
    for name in NAMES:
        for params, kernel in variants_of(bundle[name], dtype="bf16", normed=True):
            for sizes in ((1, 8, 64), (3, 24, 15_424), (4, 20_008, 64)):
                check(kernel, params, *sizes, Exact, in_place=True)
    check(bundle["gemv"], {"dtype": "f16", "normed": False}, 2, 16, 1088, Exact)
