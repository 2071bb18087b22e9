"""What can be shown of specs/decode with no GPU: launches, refusals and PTX."""

import re

import pytest

import runtime
from tests.support.arrays import raw
from tests.support.commands import ROOT, run_builder

H100 = runtime.Device("sm_90", sm_count=132)


@pytest.fixture(scope="module")
def bundle(sampled_bundle):
    return runtime.load(sampled_bundle)


def cache(rows, tokens, kv_heads=8, page_size=16, size=128):
    keys, values = (raw("bf16", 100, page_size, kv_heads, size) for _ in range(2))
    return keys, values, raw("i32", rows, tokens // page_size), raw("i32", rows)


@pytest.mark.parametrize(
    ("rows", "tokens", "heads", "grid"),
    [
        (1, 4096, 32, (16, 8, 1)),
        (1, 64, 32, (1, 8, 1)),
        (1, 4096, 128, (8, 16, 1)),
        (16, 128, 32, (1, 8, 16)),
        (16, 4096, 32, (8, 8, 16)),
        (512, 4096, 56, (1, 8, 512)),
    ],
)
def test_attention_splits_until_the_gpu_is_full(bundle, rows, tokens, heads, grid):
    q = raw("bf16", rows, heads, 128)
    (launch,) = bundle["paged_attention"].explain(q, *cache(rows, tokens), device=H100).launches
    assert launch.grid == grid and launch.pdl


@pytest.mark.parametrize("most", [1, 2, 4, 8])
def test_clusters_fit_a_slice_of_a_gpu(bundle, most):
    device = runtime.Device("sm_90", sm_count=16, max_cluster=most)
    calls = {
        "paged_attention": (raw("bf16", 1, 8, 128), *cache(1, 32768, kv_heads=1)),
        "sample": (raw("f32", 1, 151_936), raw("f32", 1), raw("i64", 1), raw("i32", 1)),
    }
    for name, given in calls.items():
        (launch,) = bundle[name].explain(*given, device=device).launches
        assert launch.grid[0] == most


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("paged_attention", (raw("bf16", 1, 12, 128), *cache(1, 64)), "heads % kv_heads == 0"),
        ("paged_attention", (raw("bf16", 1, 8, 128), *cache(1, 64, page_size=8)), "multiple of 16"),
        ("paged_attention", (raw("bf16", 1, 8, 96), *cache(1, 64, size=96)), "96"),
        ("paged_attention", (raw("bf16", 1, 8, 128), *cache(1, 2**31)), "page_size"),
        ("paged_attention", (raw("bf16", 2, 8, 128), *cache(1, 64)), "page_table"),
        ("rope_and_cache", (raw("bf16", 1, 16, 128), raw("f32", 9, 128), *cache(1, 64)), "q.shape"),
        ("embedding", (raw("i64", 4), raw("bf16", 9, 64)), "i32"),
    ],
)
def test_a_call_that_does_not_fit_is_refused(bundle, name, given, words):
    with pytest.raises(runtime.CallError, match=words):
        bundle[name].explain(*given, device=H100)


def test_nothing_is_stored_or_copied_before_the_wait(tmp_path):
    names = "embedding", "rope_and_cache", "paged_attention", "sample"
    specs = [ROOT / f"specs/decode/{name}.yaml" for name in names]
    run_builder("build", *specs, "--variant", "dtype=bf16", "--ptx", tmp_path)
    texts = [path.read_text() for path in tmp_path.rglob("*.ptx")]
    assert len(texts) == 8
    for ptx in texts:
        before, after = ptx.split("griddepcontrol.wait")
        assert "griddepcontrol.launch_dependents" in before and "st.global" in after
        assert not re.search(r"st\.global|cp\.async|ld\.global\S*\.v4", before)
        assert "ld.global.nc" not in ptx
        assert ("mma.sync" in after) == ("paged_attention" in ptx)
