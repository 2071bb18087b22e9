"""The GEMMs against float64. Inputs lie among NaNs, so that a stray read shows too."""

from random import Random

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu.gemms import (  # noqa: E402
    FOLDED,
    check_dense,
    check_forced,
    check_forced_tiles,
    check_grouped,
    workspace_for,
)
from tests.gpu.support import (  # noqa: E402
    Guarded,
    assert_within,
    captured,
    integers,
    poisoned,
    random,
    variants_of,
)

# These split K in several ways, into even and uneven parts.
SKINNY = [(8, 8), (72, 200), (200, 328), (896, 3584), (1000, 1096), (4104, 840), (20_000, 2048)]
FEW_ROWS = [1, 13, 16, 29, 33, 64, 17]
TILED = [(1, 8, 8), (129, 264, 72), (300, 1000, 1096), (1025, 1544, 520), (4500, 2568, 136)]


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


def test_every_split_k_variant_matches_float64(bundle):
    for params, kernel in variants_of(bundle["gemm_split_k"]):
        for index, (n, k) in enumerate(SKINNY):
            check_dense(kernel, params, (1, params["rows"] - 3, params["rows"])[index % 3], n, k)


@pytest.mark.parametrize("name", ["gemm", "gemm_swiglu"])
def test_every_variant_matches_float64(bundle, name):
    for params, kernel in variants_of(bundle[name]):
        for sizes in TILED + [(m, *sizes) for m, sizes in zip(FEW_ROWS, SKINNY, strict=True)]:
            check_dense(kernel, params, *sizes)
        for m, n, k in FOLDED if params.get("tile") is None else []:
            check_dense(kernel, params, m, n // 2 if name == "gemm_swiglu" else n, k)


@pytest.mark.parametrize("result", ["rounded", "biased", "unrounded", "gated"])
def test_tiles_of_every_width_and_cluster_match_float64(prebuilt, result):
    ran = check_forced_tiles(runtime.load(prebuilt("forced_gemm"))["forced_gemm"], result, 160)
    assert {tile["slabs"] for tile in ran} == set(range(1, 17))
    assert {tile["slabs"] for tile in ran if tile["folds"] == 2} == {4, 5, 6, 7, 8}
    assert {tile["parts"] for tile in ran} == {1, 2, 3, 4, 8}


@pytest.mark.parametrize(("high", "wide"), [(1, 1), (2, 1), (1, 4)])
def test_any_number_of_clusters_covers_the_result(prebuilt, high, wide):
    forced = runtime.load(prebuilt("forced_gemm"))["forced_gemm"]
    tile = {"groups": 1, "slabs": 1, "swapped": 1, "high": high, "wide": wide, "folds": 1}
    for most in range(1, 132 // (high * wide) + 1):
        check_forced(forced, "rounded", 200, 776, 72, Guarded, **tile, parts=1, most_clusters=most)


@pytest.mark.parametrize("holds", [0, 1])
def test_the_next_kernel_starts_early_unless_the_tile_holds_the_gpu(prebuilt, holds):
    """The second call reads its weights before its wait, and the first writes them halfway."""
    forced = runtime.load(prebuilt("forced_gemm"))["forced_gemm"]
    tile = {"groups": 1, "slabs": 4, "swapped": 1, "high": 1, "wide": 1, "parts": 1, "folds": 1}
    first, second = (forced.select(result=result) for result in ("rounded", "biased"))
    long, a, bias = random(128, 1 << 18), random(64, 64), random(64)
    weights, out = poisoned(128, 64), poisoned(64, 64)

    def work():
        first(long, long[:64], weights, **tile, holds=holds, most_clusters=1)
        second(a, weights[:64], out, **tile, bias=bias)

    work()
    graph = captured(work)
    weights.fill_(float("nan"))
    graph.replay()
    assert bool(out.isfinite().all()) == bool(holds)


def test_the_cost_models_tile_is_right_at_seeded_sizes(bundle):
    draw = Random(0).uniform
    for _ in range(200):
        m, n, k = int(2 ** draw(0, 12)), 8 * int(2 ** draw(0, 11)), 8 * int(2 ** draw(0, 10))
        check_dense(bundle["gemm"], {"dtype": "bf16", "biased": m % 2 == 1}, m, n, k)


@pytest.mark.parametrize("name", ["gemm", "gemm_swiglu"])
def test_few_rows_with_large_early_weights_are_right_at_seeded_sizes(bundle, name):
    draw, variants = Random(name), variants_of(bundle[name], early_weight=True)
    variants = [variant for variant in variants if variant[0].get("tile") is None]
    for _ in range(60):
        (params, kernel), n = draw.choice(variants), 8 * int(2 ** draw.uniform(4, 13))
        k = 8 * int(draw.uniform(6, 12) * 2**17 / n + 1)
        check_dense(kernel, params, draw.randint(1, 64), n, k)


def test_a_result_has_the_same_bits_wherever_it_is_in_the_call(bundle):
    """Tiles overlap at the edges, so two blocks that differed would race."""
    in_f32 = bundle["gemm"].select(f32_out=True)
    for m, n, k in [(177, 264, 7168), (321, 1288, 8192), (23, 200, 3584), (1001, 1000, 512)]:
        out = in_f32(random(1, k).repeat(m, 1), random(1, k).repeat(n, 1))
        assert out.dtype == torch.float32 and (out == out[0, 0]).all()


def test_rows_may_repeat_or_have_any_stride_when_alone(bundle):
    row, b = random(1, 520), random(72, 520)
    for a in (row.expand(40, 520), row.as_strided((1, 520), (3, 1)), row[0]):
        assert_within(bundle["gemm"](a, b), a.double() @ b.double().T, 1040)


def test_swiglu_takes_large_gates_and_passes_nan_on(bundle):
    gates = torch.tensor([-1e30, -200, -20, 0, 20, 200, 1e30, float("nan")], device="cuda")
    a, b = torch.eye(1, 8, device="cuda"), torch.zeros(16, 8, device="cuda")
    b[:8, 0], b[8:, 0] = gates, 0.5
    a, b = a.bfloat16(), b.bfloat16()
    exact = (torch.nn.functional.silu(b[:8, 0].double()) / 2).bfloat16()
    torch.testing.assert_close(bundle["gemm_swiglu"](a, b)[0], exact, equal_nan=True)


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


@pytest.mark.parametrize("shape", [(16, 896, 3584), (177, 264, 7168), (1500, 3000, 1024)])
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
