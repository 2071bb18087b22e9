import pytest

import runtime

torch = pytest.importorskip("torch")
from runtime.torch import register  # noqa: E402

HIDDEN, DEVICE = 2048, "cuda"


@pytest.fixture(scope="module")
def rmsnorm(shipped_bundle):
    return register(runtime.load(shipped_bundle)["rmsnorm"], namespace="gpu_tests")


@pytest.fixture(scope="module")
def spread(probe_bundle):
    return register(runtime.load(probe_bundle)["spread-2.0"], namespace="gpu_tests")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def assert_normalised(out, x, weight):
    wanted = torch.nn.functional.rms_norm(x.float(), (HIDDEN,), weight.float(), 1e-6)
    torch.testing.assert_close(out.float(), wanted, rtol=2e-2, atol=2e-2)


def test_a_call_computes_and_counts_as_a_write(rmsnorm):
    x, weight, out = randn(5, HIDDEN), randn(HIDDEN), randn(5, HIDDEN)
    torch.ops.gpu_tests.rmsnorm(x, weight, out, early_weight=False)
    assert_normalised(out, x, weight)
    assert (x._version, out._version > 0) == (0, True)


@pytest.mark.parametrize("fused", [False, True])
def test_opcheck_passes(rmsnorm, fused):
    extra = (randn(4, HIDDEN), randn(4, HIDDEN), 1e-5) if fused else ()
    args = (randn(4, HIDDEN), randn(HIDDEN), randn(4, HIDDEN), *extra)
    assert set(torch.library.opcheck(rmsnorm.default, args).values()) == {"SUCCESS"}
    functional = rmsnorm.functional_residual_out if fused else rmsnorm.functional
    results = torch.library.opcheck(functional, (randn(2, 2, HIDDEN), args[1], None, *extra[:1]))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_code_calls_the_functional_forms(rmsnorm, mode):
    def layer(x, weight, residual):
        y, total = rmsnorm(x * 2, weight, residual=residual)
        return rmsnorm(y + 1, weight), y, total

    compiled, weight = torch.compile(layer, fullgraph=True, mode=mode), randn(HIDDEN)
    for tokens in (3, 3, 3, 5, 7, 5, 5):
        x, residual = randn(2, tokens, HIDDEN), randn(2, tokens, HIDDEN)
        torch.compiler.cudagraph_mark_step_begin()
        z, y, total = compiled(x, weight, residual)
        assert torch.equal(total, x * 2 + residual)
        assert_normalised(y, total, weight)
        assert_normalised(z, y + 1, weight)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0


def test_opcheck_passes_with_a_list_and_an_axis(spread):
    x, first, second = (randn(100, dtype=torch.float32) for _ in range(3))
    results = torch.library.opcheck(spread.default, (x, [first, second]), {"negate": True})
    assert set(results.values()) == {"SUCCESS"}


def test_compiled_code_keeps_strides_aliases_lists_and_defaults(rmsnorm, spread):
    def layer(columns, weight, residual, values):
        x = (columns + 1).t().contiguous()
        wide = x.new_zeros(x.shape[0], 2 * HIDDEN)
        rmsnorm(x, weight, wide[:, HIDDEN:], residual=residual, residual_out=residual)
        outs = [torch.empty_like(values), torch.empty_like(values)]
        spread(values, outs, negate=True)
        return wide, outs[0] + outs[1]

    compiled = torch.compile(layer, fullgraph=True)
    columns, weight, residual = randn(HIDDEN, 6), randn(HIDDEN), randn(6, HIDDEN)
    values, total = randn(100, dtype=torch.float32), (columns + 1).t() + residual
    wide, summed = compiled(columns, weight, residual, values)
    torch.testing.assert_close(residual, total)
    assert_normalised(wide[:, HIDDEN:], total, weight)
    assert not wide[:, :HIDDEN].any()
    torch.testing.assert_close(summed, -3 * (values + 10))


def test_reduce_overhead_replays_with_new_data(rmsnorm):
    def layer(x, weight):
        out = torch.empty_like(x)
        rmsnorm(x * 2, weight, out)
        return -out

    compiled, weight = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), randn(HIDDEN)
    for _ in range(5):
        x = randn(8, HIDDEN)
        torch.compiler.cudagraph_mark_step_begin()
        assert_normalised(-compiled(x, weight), x * 2, weight)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
