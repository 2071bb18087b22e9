"""One call of each GEMM, checked against float64."""

import itertools
from random import Random

import torch
from torch.nn.functional import silu

from tests.gpu.support import DTYPES, Guarded, assert_within, integers, random

# An H100 folds the tiles of f32 and gated results here, with one for each block and with several.
FOLDED = [(777, 4608, 3584), (177, 10_752, 1096), (321, 21_504, 1096)]


class Exact:
    """As `Guarded`, but with nothing round it: there, compute-sanitizer is the guard."""

    def __init__(self, rows, columns, dtype):
        self.view = torch.full((rows, columns), float("nan"), device="cuda", dtype=dtype)

    def assert_intact(self):
        assert self.view.is_contiguous()


def filled(rows, columns, dtype, kind):
    return kind(rows, columns, dtype).view.copy_(random(rows, columns, dtype=dtype))


def workspace_for(n, rows=64):
    return torch.zeros(-(-n // 64) * (64 * rows + 4), device="cuda")


def through_swiglu(exact, scale):
    (gate, up), (gate_scale, up_scale) = exact.chunk(2, 1), scale.chunk(2, 1)
    return silu(gate) * up, 1.1 * gate_scale * up.abs() + gate.abs() * up_scale


def check_dense(kernel, params, m, n, k, kind=Guarded, **given):
    dtype, gated = DTYPES[params["dtype"]], params.get("gated", kernel.name == "gemm_swiglu")
    a, b = filled(m, k, dtype, kind), filled(2 * n if gated else n, k, dtype, kind)
    out = kind(m, n, torch.float32 if params.get("f32_out") else dtype)
    note = params, m, n, k, dict(given)
    if params.get("biased"):
        given["bias"] = 8 * random(n, dtype=dtype)
    if kernel.name == "gemm_split_k":
        given["workspace"] = workspace_for(n, params["rows"])
    if gated:
        b /= k**0.5  # so that the gate is near its bend
    kernel(a, b, out.view, **given)
    exact = a.double() @ b.double().T + (given["bias"].double() if "bias" in given else 0)
    scale = 2 * a.double().abs() @ b.double().abs().T + 8
    if gated:
        exact, scale = through_swiglu(exact, scale)
    assert_within(out.view, exact, scale, note)
    out.assert_intact()
    assert "workspace" not in given or not given["workspace"].any()


def check_forced(forced, result, m, n, k, kind, **tile):
    results = {"biased": "biased", "f32_out": "unrounded", "gated": "gated"}
    params = {axis: result == value for axis, value in results.items()} | {"dtype": "bf16"}
    check_dense(forced.select(result=result), params, m, n, k, kind, **tile)


def check_forced_tiles(forced, result, count, kind=Guarded, most=2500):
    """Seeded tiles of every kind, on sizes that do not fit them. It gives those that ran."""
    draw, ran = Random(result).choice, []
    for number in range(count):
        high, wide = draw([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)])
        swapped = 1 if result in ("unrounded", "gated") else draw([0, 1])
        slabs, k = number * 7 % 16 + 1, draw([8, 200, 1096, 1096])
        parts = min(draw([1, 1, 1, 2, 3, 4, 8]), -(-k // 64), 16 // (high * wide))
        tile = {"swapped": swapped, "slabs": slabs, "high": high, "wide": wide, "parts": parts}
        tile |= {"groups": draw([1, 2]) if parts <= 4 else 1, "folds": 1, "holds": draw([0, 1])}
        if 4 <= slabs <= 8 and number // 16 % 2 == 0:
            tile |= {"folds": 2, "groups": 2, "swapped": 1, "parts": 1}
        m, n = (
            min(draw(sizes), most) for sizes in ([1, 13, 64, 200, 777, 2500], [8, 72, 520, 1544])
        )
        check_forced(forced, result, m, n, k, kind, **tile, most_clusters=draw([3, 1024]))
        ran.append(tile)
    return ran


def check_grouped(kernel, params, lengths, n, k, spare=5, kind=Guarded):
    """`spare` rows after the last group must stay as they were."""
    dtype, ends = DTYPES[params["dtype"]], list(itertools.accumulate(lengths))
    m, b = ends[-1] + spare, random(len(lengths), n, k, dtype=dtype)
    a = picked = filled(77 if params["gathered"] else m, k, dtype, kind)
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
