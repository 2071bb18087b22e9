"""quack's and FlashAttention's kernels, launched from bundles and held to torch in float64."""

import itertools
import math
import sys

import pytest

import runtime

torch = pytest.importorskip("torch")
PADDING = 8


@pytest.fixture(scope="module")
def quack(prebuilt):
    return runtime.load(prebuilt("quack"))


@pytest.fixture(scope="module")
def flash_attn(prebuilt):
    return runtime.load(prebuilt("flash_attn"))


def poisoned(*shape, dtype=torch.bfloat16):
    return torch.full(shape, math.nan, dtype=dtype, device="cuda")


def padded(*shape, dtype=torch.bfloat16):
    """A view whose rows end in NaNs, and so does not have the strides of a compact tensor."""
    return poisoned(*shape[:-1], shape[-1] + PADDING, dtype=dtype)[..., :-PADDING]


def normal(*shape, dtype=torch.bfloat16):
    return padded(*shape, dtype=dtype).normal_()


def check(actual, expected, atol=1e-2, rtol=1e-2):
    torch.testing.assert_close(actual.double(), expected, atol=atol, rtol=rtol)
    if actual._base is not None:
        assert actual._base[..., -PADDING:].isnan().all()


@pytest.mark.parametrize(("rows", "hidden"), [(1, 4096), (37, 760), (1031, 4096)])
def test_rmsnorm_forward_and_backward(quack, rows, hidden):
    x, dout = normal(rows, hidden), normal(rows, hidden)
    weight = torch.randn(hidden, device="cuda")
    exact_x, exact_weight = x.double().requires_grad_(), weight.double().requires_grad_()
    exact_rstd = (exact_x.square().mean(1) + 0.25).rsqrt()
    exact = exact_x * exact_rstd[:, None] * exact_weight
    exact.backward(dout.double())

    out, rstd = padded(rows, hidden), poisoned(rows, dtype=torch.float32)
    quack["rmsnorm"](x, weight, out, eps=0.25)
    check(out, exact.detach())
    quack["rmsnorm"](x, weight, out.fill_(math.nan), rstd, eps=0.25)
    check(out, exact.detach())
    check(rstd, exact_rstd.detach(), atol=0, rtol=1e-4)

    dx, parts = padded(rows, hidden), poisoned(264, hidden, dtype=torch.float32)
    quack["rmsnorm_backward"](x, weight, dout, rstd, dx, parts)
    check(dx, exact_x.grad)
    check(parts.sum(0), exact_weight.grad, rtol=1e-3)


@pytest.mark.parametrize(("rows", "n"), [(1, 1000), (203, 1000), (19, 32768)])
def test_softmax(quack, rows, n):
    x, out = normal(rows, n).mul_(3), padded(rows, n)
    quack["softmax"](x, out)
    check(out, x.double().softmax(1), atol=1e-12)


@pytest.mark.parametrize("gradient", [False, True])
def test_cross_entropy(quack, gradient):
    rows, classes = 45, 32000
    logits = normal(rows, classes).mul_(2)
    labels = torch.randint(classes, (rows,), device="cuda")
    labels[3], labels[4], labels[5] = -100, 0, classes - 1
    exact_logits = logits.double().requires_grad_()
    exact = torch.nn.functional.cross_entropy(exact_logits, labels, reduction="none")
    exact.sum().backward()

    loss, lse = (poisoned(rows, dtype=torch.float32) for _ in range(2))
    dlogits = padded(rows, classes) if gradient else None
    quack["cross_entropy"](logits, labels, loss, lse, dlogits)
    check(loss, exact.detach(), atol=1e-3, rtol=1e-4)
    check(lse, logits.double().logsumexp(1), atol=1e-3, rtol=1e-4)
    if gradient:
        check(dlogits, exact_logits.grad, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("cluster_m", [1, 2])
@pytest.mark.parametrize("sizes", [(1, 1, 8, 8), (3, 333, 520, 200), (1, 2900, 2600, 328)])
def test_gemm(quack, dtype, cluster_m, sizes):
    """The last size has more tiles than the GPU has SMs, so each block takes several."""
    batch, m, n, k = sizes
    a, b = normal(batch, m, k, dtype=dtype), normal(batch, n, k, dtype=dtype)
    out = padded(batch, m, n, dtype=dtype)
    quack["gemm"].select(cluster_m=cluster_m)(a, b, out, alpha=0.5)
    check(out, 0.5 * a.double() @ b.double().mT)


def test_gemm_replays_from_a_graph(quack):
    a, b, out = normal(2, 300, 136), normal(2, 392, 136), padded(2, 300, 392)
    quack["gemm"](a, b, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        quack["gemm"](a, b, out)
    a.normal_()
    out.fill_(math.nan)
    graph.replay()
    check(out, a.double() @ b.double().mT)


def attend(q, k, v, causal, scale):
    """One sequence, as [position, head, channel]. Gives the output and the log-sum-exp."""
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = scale * torch.einsum("qhd,khd->hqk", q.double(), k)
    if causal:
        later = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
        scores.masked_fill_(later, -math.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(2), v), scores.logsumexp(2)


@pytest.mark.parametrize(
    ("head_dim", "causal", "group"),
    [(64, False, 1), (128, False, 1), (128, True, 1), (128, True, 4)],
)
@pytest.mark.parametrize("sizes", [(2, 301, 517, 3), (1, 1, 77, 1)])
def test_attention(flash_attn, head_dim, causal, group, sizes):
    batch, queries, keys, kv_heads = sizes
    q = normal(batch, queries, kv_heads * group, head_dim)
    k, v = (normal(batch, keys, kv_heads, head_dim) for _ in range(2))
    out, lse = padded(*q.shape), poisoned(batch, kv_heads * group, queries, dtype=torch.float32)
    flash_attn["attention"].select(causal=causal, group=group)(q, k, v, out, lse)
    exact = [attend(*sequence, causal, head_dim**-0.5) for sequence in zip(q, k, v, strict=True)]
    check(out, torch.stack([rows for rows, _ in exact]), atol=2e-2)
    check(lse, torch.stack([sums for _, sums in exact]), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("causal", "group"), [(False, 1), (True, 4)])
def test_attention_over_packed_sequences(flash_attn, causal, group):
    kv_heads, scale = 2, 0.07
    q_starts = [0, *itertools.accumulate((130, 1, 0, 257, 64))]
    k_starts = [0, *itertools.accumulate((130, 300, 5, 391, 65))]
    q = normal(q_starts[-1], kv_heads * group, 128)
    k, v = (normal(k_starts[-1], kv_heads, 128) for _ in range(2))
    out, lse = padded(*q.shape), poisoned(kv_heads * group, len(q), dtype=torch.float32)
    starts = [torch.tensor(s, dtype=torch.int32, device="cuda") for s in (q_starts, k_starts)]
    slots = (len(q) * group + 5 * 127) // 128 * kv_heads  # the fewest that the spec takes
    workspace = torch.full((slots, 16), -1, dtype=torch.int64, device="cuda")
    attention = flash_attn["attention_varlen"].select(causal=causal, group=group)
    attention(q, k, v, *starts, out, lse, workspace, scale=scale)
    spans = zip(itertools.pairwise(q_starts), itertools.pairwise(k_starts), strict=True)
    exact = [attend(q[a:b], k[c:d], v[c:d], causal, scale) for (a, b), (c, d) in spans]
    check(out, torch.cat([rows for rows, _ in exact]), atol=2e-2)
    check(lse, torch.cat([sums for _, sums in exact], 1), atol=2e-3, rtol=0)


def test_the_libraries_are_not_needed(quack, flash_attn):
    quack.preload()
    flash_attn.preload()
    assert not {"quack", "flash_attn", "cutlass"} & sys.modules.keys()
