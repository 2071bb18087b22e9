"""The GEMVs against float64. Inputs lie among NaNs, so that a stray read shows too."""

from random import Random

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu import gemvs  # noqa: E402
from tests.gpu.support import (  # noqa: E402
    assert_within,
    captured,
    poisoned,
    random,
    rmsnorm_reference,
    variants_of,
)

# One group and many, chunks that end early, blocks that take whole SMs, and the limits on K.
SIZES = [(1, 8, 64), (2, 72, 192), (3, 2120, 1088), (4, 40_008, 576), (1, 4096, 4096)]
SIZES += [(4, 2056, 12_288), (1, 1064, 2**15), (2, 16, 24_576)]


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


@pytest.mark.parametrize("name", gemvs.NAMES)
def test_every_variant_matches_float64(bundle, name):
    for params, kernel in variants_of(bundle[name]):
        for index, sizes in enumerate(SIZES):
            gemvs.check(kernel, params, *sizes, in_place=index % 2 == 1)


def test_seeded_sizes_match_float64(bundle):
    draw = Random(0)
    variants = [variant for name in gemvs.NAMES for variant in variants_of(bundle[name])]
    for _ in range(200):
        (params, kernel), m = draw.choice(variants), draw.randint(1, 4)
        n, k = 8 * int(2 ** draw.uniform(0, 11)), 64 * int(2 ** draw.uniform(0, 7.5))
        gemvs.check(kernel, params, m, n, k, in_place=draw.random() < 0.5)


def test_a_row_of_nan_spoils_no_other(bundle):
    a, b, weight = random(4, 1088), random(72, 1088), random(1088)
    clean = bundle["gemv"](a, b, norm_weight=weight)
    a[2, 1087] = torch.nan
    spoiled = bundle["gemv"](a, b, norm_weight=weight)
    assert spoiled[2].isnan().all() and torch.equal(spoiled[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize("size", [2.0**-14, 60_000])
def test_the_norm_takes_f16_rows_of_any_size(bundle, size):
    a, b = (size * random(1, 64).sign().float()).half(), torch.eye(64, device="cuda").half()
    weight = 100 * random(64, dtype=torch.float16)
    out = bundle["gemv"](a, b, norm_weight=weight, eps=0)
    assert_within(out, rmsnorm_reference(a, weight, 0), 100)


def test_leading_axes_and_rows_that_repeat(bundle):
    row, b = random(1, 576), random(72, 576)
    for a in (row.expand(3, 576), row[0], random(2, 2, 576)):
        assert_within(bundle["gemv"](a, b), a.double() @ b.double().T, 1152)


def test_a_chain_in_place_gives_the_bits_of_separate_calls(bundle):
    start, up, down, weight = random(3, 2048), random(4096, 2048), random(2048, 2048), random(2048)
    up, down = up / 64, down / 64
    swiglu, gemv = (bundle[name].select(early_weight=True) for name in ("gemv_swiglu", "gemv"))
    apart, chained, gated = start.clone(), start.clone(), poisoned(3, 2048)

    def layers(x, **more):
        for _ in range(40):
            swiglu(x, up, gated, weight, **more)
            gemv(gated, down, x, x, **more)

    layers(apart, options={"pdl": False})
    graph = captured(lambda: layers(chained))
    for _ in range(20):
        chained.copy_(start)
        graph.replay()
        assert torch.equal(chained, apart) and not torch.equal(chained, start)


def test_weights_of_more_than_2_to_the_31_elements(bundle):
    n, k = (1 << 19) + 16, 4096
    a, b = random(1, k), torch.empty(n, k, device="cuda", dtype=torch.bfloat16).normal_(0, 1 / 64)
    exact = (a.double() @ b[-8:].double().T, a.double() @ b[n // 2 - 8 : n // 2].double().T)
    assert_within(bundle["gemv"](a, b)[:, -8:], exact[0], 128)
    gated = torch.nn.functional.silu(exact[1]) * exact[0]
    assert_within(bundle["gemv_swiglu"](a, b)[:, -8:], gated, 1024)
