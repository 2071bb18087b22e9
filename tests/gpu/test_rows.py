"""The row kernels against float64. Inputs lie among NaNs, so that a stray read shows too."""

import itertools
import math

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu import rows  # noqa: E402
from tests.gpu.support import DTYPES, integers, poisoned, random, variants_of  # noqa: E402

each_kernel = pytest.mark.parametrize("name", rows.NAMES)
# Either side of each change of geometry, up to the most that a cluster holds.
ALIGNED_WIDTHS = [8, 24, 136, 1000, 1032, 4096, 4104, 8192, 8200, 100_000, 524_288, 1_048_576]
ODD_WIDTHS = [1, 3, 8, 23, 60, 255, 1001, 4099, 50_257, 262_145, 600_001]


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


@each_kernel
def test_every_variant_matches_float64(bundle, name):
    for params, kernel in variants_of(bundle[name]):
        widths = ALIGNED_WIDTHS if params["form"] in ("narrow", "wide") else ODD_WIDTHS
        for width in rows.widths_for(params, widths):
            more = (67, 131) if width in (1000, 1001, 8200, 100_000) else ()
            for count in rows.counts_for(params, (3, 17, *more)):
                rows.check_guarded(kernel, params, count, width)


def extras(name, dtype):
    """Every optional argument."""
    return {"dtype": dtype, "fused": True, "with_lse": True, "biased": name == "layernorm"}


@each_kernel
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gap", [0, 3])
def test_every_short_width_in_many_rows(bundle, name, dtype, gap):
    for width in [*range(1, 73), *range(73, 1100, 31), 96, 128, 520, 527, 529]:
        params = extras(name, dtype) | {"fused": width % 3 == 0}
        rows.check_guarded(bundle[name], params, rows.MANY, width, gap=gap)


@pytest.mark.parametrize("name", ["rmsnorm", "layernorm"])
@pytest.mark.parametrize("dtypes", [("bf16", "bf16"), ("f16", "f32"), ("f32", "f32")])
@pytest.mark.parametrize(
    ("form", "width"),
    [
        ("odd", 61),
        ("odd", 2047),
        ("unaligned", 20_000),
        ("unaligned", 600_001),
        ("one_block", 9001),
    ],
)
def test_each_tensor_may_have_an_alignment_of_its_own(bundle, name, dtypes, form, width):
    params = extras(name, dtypes[0]) | {"weight_dtype": dtypes[1]}
    kernel, sizes = bundle[name].select(form=form), (9, width, DTYPES[dtypes[0]])
    for offset in range(8):
        x, residual = rows.placed_random(*sizes, offset), rows.placed_random(*sizes, 5, gap=2)
        out, total = rows.Placed(*sizes, gap=1), rows.Placed(*sizes, 3, gap=offset)
        rows.check_norm(kernel, params, x, out.view, total.view, residual, 3 * offset % 8)
        out.assert_intact()
        total.assert_intact()
        rows.check_norm(kernel, params, x, x, residual, residual, offset)


@each_kernel
def test_any_width_and_alignment_is_taken_without_selecting(bundle, name):
    params = {"fused": False, "with_lse": False}
    for width, offset in [(4096, 0), (4096, 1), (4000, 0), (4001, 0)]:
        x, out = (random(5 * width + offset)[offset:].view(5, width) for _ in range(2))
        rows.check(bundle[name], params, x, out, None)


@pytest.mark.parametrize("name", rows.NAMES)
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_many_rows_between_the_packed_and_the_odd_form(bundle, name, dtype):
    widths = 261, 264, 384, 520, 521, 522, 636, 767, 1022, 1032, 1049, 1272, 2073
    for width, extras in itertools.product(widths, (False, True)):
        params = {"fused": extras, "with_lse": extras, "biased": extras and name == "layernorm"}
        x, out, total = (random(rows.MANY, width, dtype=DTYPES[dtype]) for _ in range(3))
        rows.check(bundle[name], params, x, out, total)


@pytest.mark.parametrize("name", rows.NAMES[:3])
@pytest.mark.parametrize("width", [13, 60, 1000, 1001, 2051, 50_257, 100_000, 2_500_008])
def test_an_output_may_be_an_input(bundle, name, width):
    count = rows.MANY if width <= 1000 else 3
    x = random(count, width)
    rows.check(bundle[name], {"fused": False}, x, x, None)
    if name != "softmax":
        rows.check(bundle[name], {"fused": True}, x, poisoned(count, width), x)
        rows.check(bundle[name], {"fused": True}, x, x, poisoned(count, width))
        weight, residual, out = random(width), random(count, width), poisoned(count, width)
        apart = [poisoned(count, width) for _ in range(2)]  # aligned alike, so in the same form
        bundle[name](x, weight, apart[0], residual=residual, residual_out=apart[1])
        bundle[name](x, weight, out, residual=residual, residual_out=residual)
        assert torch.equal(out, apart[0]) and torch.equal(residual, apart[1])


@pytest.mark.parametrize("width", [61, 1000, 1001, 50_257, 100_000])
def test_layernorm_survives_a_mean_that_dwarfs_the_spread(bundle, width):
    x = 1e4 + random(rows.MANY if width < 256 else 4, width, dtype=torch.float32)
    weight, out = torch.ones(width, device="cuda"), torch.empty_like(x)
    bundle["layernorm"](x, weight, out)
    exact = torch.nn.functional.layer_norm(x.double(), (width,))
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=1e-2)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize(
    "width", [60, 256, 1000, 1001, 1024, 50_257, 100_000, 128_256, 151_936, 262_144]
)
def test_softmax_of_masked_and_huge_values(bundle, masked, width):
    def prepare(x):
        x[0, : width - 3], x[1, 5:] = masked, masked
        x[2] *= 1e30
        x[3] -= 3e4
        return x

    for dtype, count in itertools.product(("bf16", "f32"), (4, rows.MANY if width < 256 else 17)):
        rows.check_guarded(bundle["softmax"], {"dtype": dtype}, count, width, prepare, gap=0)


@pytest.mark.parametrize("width", [60, 256, 1000, 1024, 2051, 50_257, 100_000, 128_256, 262_144])
@pytest.mark.parametrize("count", [4, 17])
def test_a_row_with_no_softmax_is_nan_as_in_torch(bundle, width, count):
    count += rows.MANY if width < 256 else 0
    x, out = random(count, width), torch.zeros(count, width, device="cuda", dtype=torch.bfloat16)
    x[0], x[1, -1], x[2, 7] = -math.inf, math.nan, math.inf
    bundle["softmax"](x, out)
    assert torch.equal(out.isnan(), x.softmax(-1).isnan()) and out[:3].isnan().all()


@pytest.mark.parametrize("width", [60, 256, 1024, 2051, 50_257, 100_000, 151_936])
def test_cross_entropy_of_masked_and_invalid_rows_is_as_in_torch(bundle, width):
    count = rows.MANY if width < 256 else 5
    x, loss = random(count, width), torch.zeros(count, device="cuda")
    x[0, 5:], x[1], x[2, -1], x[3, 7], x[4] = -math.inf, -math.inf, math.nan, math.inf, x[4] - 3e4
    labels = torch.ones(count, device="cuda", dtype=torch.int64)
    bundle["cross_entropy"](x, labels, loss)
    exact = torch.nn.functional.cross_entropy(x.double(), labels, reduction="none")
    torch.testing.assert_close(loss.double(), exact, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_a_label_outside_the_row_gives_nan_unless_it_is_ignored(bundle):
    labels = integers(-1, 1000, 1 << 32, 7, -100, 3, dtype=torch.int64)
    loss = torch.ones(6, device="cuda")
    bundle["cross_entropy"](random(6, 1000), labels, loss, ignore_index=7)
    assert loss.isnan().tolist() == [True, True, True, False, True, False] and loss[3] == 0


@each_kernel
@pytest.mark.parametrize("width", [60, 256, 1000, 4099, 50_257, 100_000, 262_144])
def test_past_2_to_the_31_elements(bundle, name, width):
    count = (1 << 31) // width + 19
    x = torch.empty(count, width, device="cuda", dtype=torch.bfloat16).normal_()
    if name == "cross_entropy":
        labels = torch.randint(width, (count,), device="cuda")
        rest, out = [labels], poisoned(count, dtype=torch.float32)
    else:
        rest, out = [] if name == "softmax" else [random(width)], poisoned(count, width)
    bundle[name](x, *rest, out)
    assert not out.isnan().any()
    # Other tests hold small calls to float64. These start as aligned as their rows are in `x`.
    some = rows.MANY if width <= 1000 else 131
    for part in (slice(0, some), slice((count - some) // 8 * 8, None)):
        again = torch.empty_like(out[part])
        bundle[name](x[part], *([labels[part]] if name == "cross_entropy" else rest), again)
        assert torch.equal(out[part], again)


@each_kernel
def test_the_same_call_gives_the_same_bits(bundle, name):
    x = random(300, 131_072, dtype=DTYPES["f16"])
    rest = {"softmax": [], "cross_entropy": [torch.zeros(300, device="cuda", dtype=torch.int64)]}
    like = x[:, 0].float() if name == "cross_entropy" else x
    first, again = torch.empty_like(like), torch.empty_like(like)
    bundle[name](x, *rest.get(name, [x[0]]), first)
    for _ in range(20):
        bundle[name](x, *rest.get(name, [x[0]]), again.zero_())
        assert torch.equal(first, again)
