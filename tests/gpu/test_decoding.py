"""The kernels of specs/decode, against float64."""

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu.decoding import (  # noqa: E402
    LAYOUTS,
    assert_attended,
    assert_drawn,
    assert_near,
    check_attention,
    check_embedding,
    check_rope,
    check_sample,
    make_cache,
    rope_arguments,
    spoiled_cache,
)
from tests.gpu.support import DTYPES, captured, integers, poisoned, random  # noqa: E402
from tests.support import decoding as exact  # noqa: E402
from tests.support.docs import code_blocks  # noqa: E402

BF16, INF = torch.bfloat16, float("inf")
LENGTHS = [1, 2, 15, 16, 17, 63, 64, 65, 128, 129, 1000, 2049, 4500]
both_dtypes = pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=["bf16", "f16"])
both_sizes = pytest.mark.parametrize("size", [64, 128])


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


@pytest.fixture(scope="module")
def probes(probe_bundle):
    return runtime.load(probe_bundle)


def floats(*values):
    return torch.tensor(values, device="cuda", dtype=torch.float32)


@both_dtypes
@pytest.mark.parametrize("width", [8, 576, 2048, 5128])
def test_embedding(bundle, width, dtype):
    check_embedding(bundle["embedding"], width, dtype)


@both_dtypes
@both_sizes
@pytest.mark.parametrize("normed", [False, True])
def test_rope_and_cache(bundle, dtype, size, normed):
    shapes = [(32, 8, 16), (9, 3, 1), (1, 1, 48)]
    for layout, (heads, kv_heads, page_size) in zip(LAYOUTS, shapes, strict=True):
        cache = make_cache([1, 16, 17, 200, 97], kv_heads, size, dtype, page_size, layout)
        check_rope(bundle["rope_and_cache"], cache, heads, normed)
    for positions in (200, 159):
        check_rope(bundle["rope_and_cache"], spoiled_cache(2, size, dtype), 4, normed, positions)


@both_dtypes
@both_sizes
@pytest.mark.parametrize("splits", [0, 1, 2, 4, 8, 16])
def test_attention_at_any_length(bundle, dtype, size, splits):
    cache = make_cache(LENGTHS, 2, size, dtype)
    q, out = check_attention(bundle["paged_attention"], cache, 4, splits)
    assert torch.equal(bundle["paged_attention"](q, *cache, splits=splits), out)


@both_sizes
@pytest.mark.parametrize("group", [1, 2, 3, 5, 6, 7, 8, 12, 16, 71])
def test_attention_with_any_group(bundle, size, group):
    cache = make_cache([40, 333, 1500], 3, size, BF16)
    for splits in (1, 2, 4, 16):
        check_attention(bundle["paged_attention"], cache, group, splits)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [16, 48, 256])
def test_attention_in_any_layout(bundle, layout, page_size):
    cache = make_cache([5, 256, 700], 4, 128, BF16, page_size, layout, entries=100)
    check_attention(bundle["paged_attention"], cache, 2)


@both_dtypes
@pytest.mark.parametrize(("spread", "scale"), [(30, 0.125), (1, 0.0), (1, -0.3)])
def test_attention_with_steep_or_flat_scores(bundle, dtype, spread, scale):
    cache = make_cache([3, 900], 2, 64, dtype)
    check_attention(bundle["paged_attention"], cache, 4, spread=spread, scale=scale)


@both_sizes
@pytest.mark.parametrize("splits", [1, 2, 16])
def test_attention_gives_nan_for_a_bad_length_or_page(bundle, size, splits):
    _, out = check_attention(bundle["paged_attention"], spoiled_cache(2, size, BF16), 4, splits)
    assert out[0].isfinite().all() and (out[1:4] == 0).all() and out[4:].isnan().all()


@pytest.mark.parametrize("max_cluster", [1, 8])
def test_attention_and_sampling_where_clusters_are_small(shipped_bundle, monkeypatch, max_cluster):
    monkeypatch.setenv("CUBINET_MAX_CLUSTER", str(max_cluster))
    bundle = runtime.load(shipped_bundle)
    check_attention(bundle["paged_attention"], make_cache([3000], 2, 64, BF16), 4)
    check_sample(bundle["sample"], 1, 151_936, torch.float32)


def test_a_prompt_is_a_batch_of_its_tokens(bundle):
    k, v, table, _ = make_cache([150], 2, 64, BF16)
    cache = k.fill_(torch.nan), v.fill_(torch.nan), table.expand(150, -1), integers(*range(1, 151))
    given, _ = rope_arguments(cache, 8, normed=False)
    q = bundle["rope_and_cache"](*given)
    out = bundle["paged_attention"](q, *cache)
    assert out.isfinite().all()
    assert_attended(out, q, cache)


def test_tensors_of_more_than_2_to_the_31_elements(bundle):
    pages = 2**31 // (2 * 16 * 128) + 3
    whole = torch.empty(pages, 2, 16, 1, 128, dtype=BF16, device="cuda")
    whole[-2:] = random(2, 2, 16, 1, 128)
    cache = *whole.unbind(1), integers(pages - 1, pages - 2)[None], integers(30)
    given, _ = rope_arguments(cache, 4, normed=False)
    bundle["rope_and_cache"](*given)
    assert torch.equal(whole[-2, 1, 13, 0], given[0][0, -1])
    q, near = random(1, 4, 128), (*whole[-2:].unbind(1), integers(1, 0)[None], integers(30))
    assert_attended(bundle["paged_attention"](q, *cache), q, near)
    table = whole.view(pages, -1)
    assert torch.equal(bundle["embedding"](integers(pages - 1), table), table[-1:])


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize(
    ("rows", "width"), [(1, 1), (3, 7), (300, 1000), (5, 50_257), (1, 151_936), (40, 128_256)]
)
def test_sample_draws_what_float64_draws(bundle, dtype, rows, width):
    check_sample(bundle["sample"], rows, width, dtype)


@pytest.mark.parametrize("varied", ["seeds", "lengths"])
def test_sample_follows_the_softmax(bundle, varied):
    draws, logits = 60_000, floats(1, 0, -INF, 2, -2, 0.5, 1, -1, 0)
    counting, fixed = torch.arange(1, draws + 1).cuda(), torch.full((draws,), 9).cuda()
    seeds, lengths = (counting, fixed) if varied == "seeds" else (fixed, counting)
    temperatures = torch.full((draws,), 0.8).cuda()
    tokens = bundle["sample"](logits.expand(draws, -1), temperatures, seeds, lengths.int())
    counts, expected = tokens.bincount(minlength=9), draws * (logits / 0.8).softmax(0)
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt()).all()


@pytest.mark.parametrize("width", [9, 100_000])
def test_sample_with_ties_and_with_nothing_to_choose(bundle, width):
    logits = torch.full((6, width), -INF, device="cuda")
    logits[0, [3, width - 1]], logits[1, width - 1] = 2.0, -1e30
    logits[2:4], logits[2:4, width - 2] = 1.0, torch.nan
    lengths, seeds = integers(1, 2, 3, 4, 0, -1), torch.arange(6).cuda()
    tokens = bundle["sample"](logits, floats(0, 1, 0, 1, 0, 1), seeds, lengths, advance=1)
    assert tokens.tolist() == [3, width - 1, -1, -1, -1, -1]
    assert lengths.tolist() == [2, 3, 4, 5, 0, -1]


def test_the_example_on_the_reference_page(shipped_bundle, tmp_path, monkeypatch):
    (tmp_path / "artifacts").symlink_to(shipped_bundle)
    monkeypatch.chdir(tmp_path)
    (example,) = code_blocks("docs/reference/decode-kernels.md", "python")
    exec(example, names := {})
    assert_attended(names["out"], names["q"], names["cache"])


def written_late(probes, tensor, stale, work):
    """Runs `work` behind a kernel that lets it start at once, and mends `tensor` 3 ms later."""
    fresh = tensor.clone()

    def chain():
        probes["late_copy"](*(x.view(-1).view(torch.int32) for x in (fresh, tensor)))
        work()

    graph = captured(chain)
    tensor.copy_(stale)
    graph.replay()


def other_than(tensor):
    """Integers stay in range, so that a kernel which trusted them would go wrong quietly."""
    return tensor.flip(0) if not tensor.is_floating_point() else torch.full_like(tensor, torch.nan)


@pytest.mark.parametrize("late", range(5))
def test_attention_trusts_nothing_from_before_the_wait(bundle, probes, late):
    given = [random(3, 8, 64), *make_cache([700, 20, 130], 2, 64, BF16)]
    out, stale = poisoned(3, 8, 64), other_than(given[late])
    written_late(probes, given[late], stale, lambda: bundle["paged_attention"](*given, out))
    assert_attended(out, given[0], given[1:])


@pytest.mark.parametrize("late", [0, 1, 4, 5, 6, 7])
def test_rope_trusts_nothing_from_before_the_wait(bundle, probes, late):
    given, norms = rope_arguments(make_cache([100, 20, 33], 2, 128, BF16), 8, normed=True)
    expected, q = exact.rope_and_cache(*given, **norms), poisoned(3, 8, 128)
    tensor = [*given, *norms.values()][late]
    stale = other_than(tensor)
    written_late(probes, tensor, stale, lambda: bundle["rope_and_cache"](*given, q, **norms))
    for actual, wanted in zip((q, *given[2:4]), expected, strict=True):
        assert_near(actual, wanted, 2.0**-17)


@pytest.mark.parametrize("late", range(4))
def test_sample_reads_nothing_before_the_wait(bundle, probes, late):
    given = [random(2, 40_000), floats(1, 2), torch.arange(2).cuda(), integers(4, 9)]
    tokens, stale = integers(-5, -5), other_than(given[late])
    written_late(probes, given[late], stale, lambda: bundle["sample"](*given, tokens))
    assert_drawn(tokens, *given)


@pytest.mark.parametrize("late", range(2))
def test_embedding_reads_nothing_before_the_wait(bundle, probes, late):
    given, out = [integers(1, 5), random(9, 64)], poisoned(2, 64)
    stale = other_than(given[late])
    written_late(probes, given[late], stale, lambda: bundle["embedding"](*given, out))
    assert torch.equal(out, given[1][[1, 5]])
