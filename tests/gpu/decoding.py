"""Calls of the decode kernels, checked against float64. The sanitizer runs them too."""

import itertools
import sys

import torch

import runtime
from tests.gpu.support import DTYPES, integers, poisoned, random
from tests.support import decoding as exact

LAYOUTS = ["apart", "together", "head_major"]
LEAST, MOST = -(2**31), 2**31 - 1


def make_cache(lengths, kv_heads, size, dtype, page_size=16, layout="apart", entries=None):
    """Shuffled pages. Every slot that no row uses is NaN, and every such entry is out of range."""
    needs = [-(-length // page_size) for length in lengths]
    pages = sum(needs) + 1
    table, free = torch.full((len(lengths), entries or max(*needs, 1)), MOST), torch.randperm(pages)
    both = torch.full((pages, 2, page_size, kv_heads, size), torch.nan, dtype=dtype)
    for row, (length, need) in enumerate(zip(lengths, needs, strict=True)):
        table[row, :need], free, at = free[:need], free[need:], torch.arange(length)
        filling = torch.randn(length, 2, kv_heads, size).to(dtype)
        both[table[row, at // page_size], :, at % page_size] = filling
    if layout == "head_major":
        both = both.transpose(2, 3).contiguous().transpose(2, 3)
    k, v = (x.contiguous() if layout == "apart" else x for x in both.cuda().unbind(1))
    return k, v, table.int().cuda(), integers(*lengths)


def spoiled_cache(kv_heads, size, dtype):
    """Row 0 is sound, rows 1 to 3 are empty, and the others have a bad length or page."""
    k, v, table, lengths = make_cache([160] * 11, kv_heads, size, dtype)
    lengths[1:6] = integers(0, -1, LEAST, 161, MOST)
    table[6, 9], table[7, 9], table[8, 9], table[9, 9] = -1, len(k), MOST, LEAST
    table[10, 0] = len(k)
    return k, v, table, lengths


def assert_near(actual, expected, slack):
    """NaN in the same places, and elsewhere one rounding and `slack` away."""
    actual, expected = actual.cpu(), expected.cpu()
    assert torch.equal(actual.isnan(), expected.isnan())
    info = torch.finfo(actual.dtype)
    allowed = 0.501 * info.eps * expected.abs() + slack + info.smallest_normal * info.eps
    excess = ((actual.double() - expected).abs() / allowed).nan_to_num(0).max().item()
    assert excess <= 1, f"the error is {excess:.3g} times what is allowed"


def assert_attended(out, q, cache, **scale):
    q, cache = q.cpu(), [tensor.cpu() for tensor in cache]
    # The weights are rounded to the dtype for the tensor cores.
    terms = exact.attention(q, *cache, **scale, of=torch.abs)
    assert_near(out, exact.attention(q, *cache, **scale), 0.51 * torch.finfo(q.dtype).eps * terms)


def check_attention(kernel, cache, group, splits=0, spread=2, **scale):
    _, _, kv_heads, size = cache[0].shape
    q = spread * random(len(cache[3]), kv_heads * group, size, dtype=cache[0].dtype)
    out = torch.full_like(q, 777)
    kernel(q, *cache, out, splits=splits, **scale)
    assert_attended(out, q, cache, **scale)
    return q, out


def rope_arguments(cache, heads, normed, positions=200):
    (_, _, kv_heads, size), dtype = cache[0].shape, cache[0].dtype
    angles = 100 * random(positions, size // 2, dtype=torch.float32)
    qkv = random(len(cache[3]), heads + 2 * kv_heads, size, dtype=dtype)
    names = ["q_weight", "k_weight"] if normed else []
    norms = {name: random(size, dtype=dtype) for name in names}
    return [qkv, torch.cat([angles.cos(), angles.sin()], 1), *cache], norms


def check_rope(kernel, cache, heads, normed, positions=200):
    given, norms = rope_arguments(cache, heads, normed, positions)
    expected = exact.rope_and_cache(
        *(x.cpu() for x in given), *(x.cpu() for x in norms.values()), eps=0.01
    )
    q = torch.full_like(given[0][:, :heads], 777)
    kernel(*given, q, **norms, eps=0.01)
    for actual, wanted in zip((q, *cache[:2]), expected, strict=True):
        assert_near(actual, wanted, 2.0**-17)


def check_embedding(kernel, width, dtype):
    table, tokens = random(50, width, dtype=dtype), integers(0, 49, 7, 7, 50, -1, MOST, LEAST)
    kernel(tokens, table, out := poisoned(8, width, dtype=dtype))
    assert torch.equal(out[:4], table[[0, 49, 7, 7]]) and (out[4:] == 0).all()


def assert_drawn(tokens, logits, temperatures, seeds, lengths):
    scores, tokens = exact.noisy_scores(logits, temperatures, seeds, lengths), tokens.cpu().long()
    assert tokens.min() >= 0 and tokens.max() < logits.shape[1]
    short = scores.amax(1) - scores.gather(1, tokens[:, None])[:, 0]
    assert (short <= 1e-4 * temperatures.cpu()).all(), short


def check_sample(kernel, rows, width, dtype):
    logits, lengths = 3 * random(rows, width, dtype=dtype), integers(*range(5, 5 + rows))
    temperatures = torch.tensor([[0.7, 0, 1.5][row % 3] for row in range(rows)], device="cuda")
    seeds = torch.randint(-(2**63), 2**63 - 1, (rows,), device="cuda")
    tokens = kernel(logits, temperatures, seeds, lengths)
    assert_drawn(tokens, logits, temperatures, seeds, lengths)


def decode_kernels(bundle):
    """Small calls on tensors of exact size, with every kind of index that is out of range."""
    for name, size in (("bf16", 64), ("f16", 128)):
        dtype = DTYPES[name]
        check_embedding(bundle["embedding"], 2056, dtype)
        for normed, positions in ((False, 200), (True, 100)):
            check_rope(
                bundle["rope_and_cache"], spoiled_cache(1, size, dtype), 3, normed, positions
            )
        for group, splits in ((3, 1), (9, 2), (4, 8)):
            check_attention(bundle["paged_attention"], spoiled_cache(1, size, dtype), group, splits)
        # With many clusters of 16, synccheck overflows its own table of barriers and faults.
        cache = make_cache([1100], 1, size, dtype, 48, "head_major")
        check_attention(bundle["paged_attention"], cache, 7, 16)
    for width, dtype in itertools.product((1, 70_001), (torch.float32, torch.bfloat16)):
        check_sample(bundle["sample"], 3, width, dtype)


if __name__ == "__main__":
    decode_kernels(runtime.load(sys.argv[1]))
    torch.cuda.synchronize()
