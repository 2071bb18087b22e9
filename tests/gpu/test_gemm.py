"""The GEMMs against float64. Inputs lie among NaNs, so that a stray read shows too."""

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu.gemms import check_dense, check_grouped, workspace_for  # noqa: E402
from tests.gpu.support import (  # noqa: E402
    Guarded,
    assert_within,
    captured,
    integers,
    poisoned,
    random,
    variants_of,
)

# Between them these give each cluster size of the skinny form, with even and uneven parts of K.
SKINNY = [(8, 8), (72, 200), (200, 328), (896, 3584), (1000, 1096), (4104, 840), (20_000, 2048)]
TILED = [(1, 8, 8), (129, 264, 72), (300, 1000, 1096), (1025, 1544, 520), (4500, 2568, 136)]


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


def test_every_skinny_variant_matches_float64(bundle):
    variants = [pair for pair in variants_of(bundle["gemm"]) if pair[0]["tile"][1] == 64]
    assert variants
    for params, kernel in variants + variants_of(bundle["gemm_split_k"]):
        most = params.get("rows") or params["tile"][0]
        for index, (n, k) in enumerate(SKINNY):
            if most < 128 or n < 8000:
                check_dense(kernel, params, (1, most - 3, most)[index % 3], n, k)


def test_every_tiled_variant_matches_float64(bundle):
    variants = [pair for pair in variants_of(bundle["gemm"]) if pair[0]["tile"][1] > 64]
    assert variants
    for params, kernel in variants:
        for m, n, k in TILED[:-1] if tuple(params["tile"]) == (128, 128) else TILED:
            if m > params["tile"][0] or params["cluster"][0] == 1:
                check_dense(kernel, params, m, n, k)


@pytest.mark.parametrize("m", [1, 16, 17, 33, 65, 128, 129, 4096])
def test_any_m_is_taken_without_selecting(bundle, m):
    check_dense(bundle["gemm"], {"dtype": "bf16", "biased": True}, m, 4096, 4096)


def test_every_grouped_variant_matches_float64(bundle):
    sparse = [0] * 70 + [3, 0, 130] + [0] * 40 + [1] * 33
    for params, kernel in variants_of(bundle["grouped_gemm"]):
        check_grouped(kernel, params, [0, 1, 127, 128, 0, 0, 129, 700, 0], 520, 200)
        check_grouped(kernel, params, sparse, 264, 72, spare=0)
        check_grouped(kernel, params, [2500, 4100], 2056, 648)
        check_grouped(kernel, params, [0, 0], 8, 8)


def test_offsets_that_make_no_sense_stay_inside_the_output(bundle):
    a, b, out = random(300, 64), random(5, 64, 64), Guarded(300, 64)
    bundle["grouped_gemm"](a, b, out.view, integers(-7, 100, 2**31 - 1, -(2**31), -1))
    exact = torch.cat([a[:100].double() @ b[1].double().T, a[100:].double() @ b[2].double().T])
    assert_within(out.view, exact, 64)
    out.assert_intact()


@pytest.mark.parametrize("shape", [(16, 896, 3584), (1500, 3000, 1024)])
def test_gemm_gives_the_same_bits_each_time(bundle, shape):
    m, n, k = shape
    a, b, first, outs = random(m, k), random(n, k), poisoned(m, n), poisoned(50, m, n)
    bundle["gemm"](a, b, first)
    captured(lambda: [bundle["gemm"](a, b, out) for out in outs]).replay()
    assert (outs == first).all()


def test_split_k_reuses_its_workspace_in_a_graph(bundle):
    a, b, outs = random(50, 9, 7168), random(256, 7168), poisoned(50, 9, 256)
    workspace = workspace_for(256)
    calls = list(zip(a, outs, strict=True))
    graph = captured(lambda: [bundle["gemm_split_k"](x, b, out, workspace) for x, out in calls])
    for _ in range(3):
        a.normal_()
        graph.replay()
        assert_within(outs, a.double() @ b.double().T, 7168)


def test_past_2_to_the_31_elements(bundle):
    m, n = (1 << 19) + 77, 4096
    big = torch.empty(m, n, device="cuda", dtype=torch.bfloat16).normal_()
    weights, narrow, last = random(2, 64, n), poisoned(m, 64), slice(-200, None)
    exact = big[last].double() @ weights[1].double().T
    bundle["gemm"](big, weights[1], narrow)
    assert_within(narrow[last], exact, n)
    for indices in (None, torch.arange(m, device="cuda", dtype=torch.int32)):
        bundle["grouped_gemm"](big, weights, narrow.zero_(), integers(m - 200, m), indices)
        assert_within(narrow[last], exact, n)
    wide = poisoned(8, m + 3)[:, : m - 5]
    bundle["gemm"](weights[1, :8], big[:-5], wide)
    assert_within(wide[:, -195:], exact[:-5, :8].T, n)
    transposed = weights.mT.contiguous()
    exact = narrow[last].double() @ transposed[1].double().T
    bundle["gemm"](narrow, transposed[1], big)
    assert_within(big[last], exact, 64 * 64)
    bundle["grouped_gemm"](narrow, transposed, big.zero_(), integers(m - 200, m))
    assert_within(big[last], exact, 64 * 64)
