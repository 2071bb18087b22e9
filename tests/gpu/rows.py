"""One call of each row kernel, checked against float64, on the tensors that it is given."""

import torch

from tests.gpu.support import DTYPES, GUARD, assert_within, poisoned, random

NAMES = ["rmsnorm", "layernorm", "softmax", "cross_entropy"]
EPS = 1e-2
MANY = 16_387  # rows: enough for the packed form, with a last block that is not full
# For each form: one chunk and several, and one block and a cluster.
FEW_WIDTHS = {"narrow": [24, 1032], "wide": [1032, 40_008, 300_008]}
FEW_WIDTHS |= {"packed": [5, 60, 255], "packed_vectors": [8, 72, 1280], "odd": [5, 255, 1049, 2047]}
FEW_WIDTHS |= dict.fromkeys(("unaligned", "one_block"), (255, 40_001))


class Placed:
    """A poisoned matrix, `offset` elements past an aligned address in a larger poisoned buffer."""

    def __init__(self, rows, width, dtype, offset=0, gap=0):
        self._whole = poisoned(rows * (width + gap) + offset + 2 * GUARD, dtype=dtype)
        self.view = self._whole[GUARD + offset : -GUARD].view(rows, -1)[:, :width]

    def assert_intact(self):
        written = (~self._whole.isnan()).sum()
        assert written == (~self.view.isnan()).sum(), "a write went outside the output"


def placed_random(rows, width, dtype, offset=0, gap=0):
    return Placed(rows, width, dtype, offset, gap).view.copy_(random(rows, width, dtype=dtype))


def check_norm(kernel, params, x, out, total, residual=None, column_offset=0):
    width, dtype = x.shape[-1], x.dtype
    column = 1, width, DTYPES.get(params.get("weight_dtype"), dtype), column_offset
    weight, given = placed_random(*column)[0], {}
    if params.get("biased"):
        given["bias"] = placed_random(*column)[0]
    if params["fused"]:
        residual = random(*x.shape, dtype=dtype) if residual is None else residual
        given |= {"residual": residual, "residual_out": total}
    exact = (x.double() + given["residual"].double()).to(dtype) if params["fused"] else x.clone()
    kernel(x, weight, out, eps=EPS, **given)
    assert not params["fused"] or torch.equal(total, exact)
    exact = exact.double()
    mean = exact.mean(-1, keepdim=True) if kernel.name == "layernorm" else 0.0
    gain = torch.rsqrt((exact - mean).square().mean(-1, keepdim=True) + EPS) * weight.double()
    bias = given.get("bias", torch.zeros_like(weight)).double()
    size = exact.abs() + (exact.abs().mean(-1, keepdim=True) if kernel.name == "layernorm" else 0)
    scale = size * gain.abs() + bias.abs()
    assert_within(out, (exact - mean) * gain + bias, scale, (params, x.shape))


def check_softmax(kernel, params, x, out, _):
    logs = x.double().log_softmax(-1)
    kernel(x, out)
    scale = logs.exp() * (1 - logs.nan_to_num(neginf=0) / 4)
    assert_within(out, logs.exp(), scale, (params, x.shape))


def check_cross_entropy(kernel, params, x, *_):
    rows, width = x.shape
    labels = torch.randint(width, (rows,), device="cuda")
    labels[0], labels[1::5] = width - 1, -100
    results = poisoned(2, rows + 2, dtype=torch.float32)
    loss, lse = results[:, 1:-1]
    kernel(x, labels, loss, **({"lse": lse} if params["with_lse"] else {}))
    total = x.double().logsumexp(-1)
    exact = torch.nn.functional.cross_entropy(x.double(), labels, reduction="none")
    assert_within(loss, exact, 1 + exact.abs(), (params, x.shape))
    if params["with_lse"]:
        assert_within(lse, total, 1 + total.abs(), (params, x.shape))
    assert (~results.isnan()).sum() == rows * (1 + params["with_lse"])


def check(kernel, params, x, out, total):
    if params.get("heads"):  # Each row stands for three heads, with a gap after them.
        x, out = (torch.stack([t, t.flip(0), -t, t], 1)[:, :3] for t in (x, out))
    checks = {"softmax": check_softmax, "cross_entropy": check_cross_entropy}
    checks.get(kernel.name, check_norm)(kernel, params, x, out, total)


def check_guarded(kernel, params, rows, width, prepare=lambda x: x, gap=2 * GUARD):
    gap = 0 if params.get("form", "").startswith("packed") else gap
    x, out, total = (Placed(rows, width, DTYPES[params["dtype"]], gap=gap) for _ in range(3))
    x.view.copy_(prepare(2 * random(rows, width, dtype=torch.float32) + 0.5))
    check(kernel, params, x.view, out.view, total.view)
    out.assert_intact()
    total.assert_intact()


def widths_for(params, general):
    """The variant's own width, or those of `general` that its form is made for."""
    if fixed := params.get("hidden", params.get("width")):
        return [fixed]
    if params["form"] == "packed_vectors":
        return FEW_WIDTHS["packed_vectors"]
    size, odd_bytes = DTYPES[params["dtype"]].itemsize, 1 << (13 if "biased" in params else 14)
    most = {"packed": 255 * size, "narrow": 1 << 14, "odd": odd_bytes, "wide": 1 << 21}
    return [width for width in general if width * size <= most.get(params["form"], 1 << 30)]


def counts_for(params, general):
    """`general`, unless the variant takes only other numbers of rows."""
    if params["form"].startswith("packed"):
        return [MANY]
    if params.get("few_rows"):
        return [8] if params["dtype"] == "f32" else [3, 16]
    return general
