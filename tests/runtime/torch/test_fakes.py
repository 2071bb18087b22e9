"""Operators under fake tensors: tracing, dynamic sizes and guards."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import runtime
from runtime.torch import register
from tests.runtime.torch.norms import HIDDEN, randn, reference
from tests.support.crafted import Crafter
from tests.support.uncompiled import uncompiled_bundle


def test_tracing_refuses_a_lost_gradient_and_takes_a_supplied_one(on_cpu, namespace):
    rmsnorm = on_cpu(namespace)

    def norm(x, weight):
        rmsnorm(x, weight, out := torch.empty_like(x))
        return out

    class Supplied(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            return norm(x, weight)

        @staticmethod
        def backward(context, gradient):
            return 3 * gradient, None

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend="aot_eager")

    x, weight = randn(2, HIDDEN).requires_grad_(), randn(HIDDEN)
    with torch.no_grad():
        assert torch.equal(compiled(norm)(x, weight), reference(x, weight))
    with pytest.raises(Exception, match=r"rmsnorm: x: .*requires grad"):
        compiled(norm)(x, weight)
    compiled(lambda *args: Supplied.apply(*args))(x, weight).sum().backward()
    assert (x.grad == 3).all()


def test_fake_tensors_launch_nothing(kernels, driver, namespace):
    rmsnorm = register(kernels["rmsnorm"], namespace=namespace)
    with FakeTensorMode():
        assert rmsnorm(randn(3, HIDDEN), randn(HIDDEN), randn(3, HIDDEN)) is None
    assert driver.calls() == []


def test_opcheck_passes(on_cpu, namespace):
    args = (randn(4, HIDDEN), randn(HIDDEN), *(randn(4, HIDDEN) for _ in range(3)), 1e-5)
    results = torch.library.opcheck(on_cpu(namespace).default, args, {"early_weight": True})
    assert set(results.values()) == {"SUCCESS"}
    functional = getattr(torch.ops, namespace).rmsnorm.functional_residual_out
    results = torch.library.opcheck(functional, (*args[:2], None, args[3]))
    assert set(results.values()) == {"SUCCESS"}


def test_tracing_keeps_the_writes_and_leaves_sizes_dynamic(on_cpu, namespace):
    rmsnorm = on_cpu(namespace)

    def layer(x, weight, residual):
        out = torch.empty_like(x)
        rmsnorm(x, weight, out, residual=residual, residual_out=residual)
        return out

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (3, 5):
            x, weight, residual = randn(rows, HIDDEN), randn(HIDDEN), randn(rows, HIDDEN)
            total = x + residual
            assert torch.equal(compiled(x, weight, residual), reference(total, weight))
            assert torch.equal(residual, total)


def test_inductor_takes_the_functional_forms_with_dynamic_sizes(
    on_cpu, namespace, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    rmsnorm = on_cpu(namespace)

    def layer(x, weight, residual):
        y, total = rmsnorm(x, weight, residual=residual, early_weight=True)
        return rmsnorm(y, weight, residual=None, eps=1e-3), total

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for lead in ((2, 3), (5, 4)):
            x, weight, residual = randn(*lead, HIDDEN), randn(HIDDEN), randn(*lead, HIDDEN)
            y, total = compiled(x, weight, residual)
            assert torch.equal(total, x + residual)
            assert torch.equal(y, reference(reference(total, weight), weight, 1e-3))


def test_a_stride_that_a_result_copies_gets_a_guard(uncompiled, namespace):
    kernel = uncompiled("out: {output: f32, shape: [m, n], strides: [pitch, 1]}")
    operator = register(kernel, namespace=namespace)
    graph = make_fx(lambda x: operator(x), tracing_mode="symbolic")(torch.zeros(3, 16)[:, :8]).graph
    assert str(next(iter(graph.nodes)).meta["val"].stride()) == "(16, 1)"


def test_a_size_that_an_output_is_derived_from_gets_a_guard(probe_bundle, namespace, tmp_path):
    shapes = {
        "x": {"input": "f32", "shape": "[m, n]"},
        "out": {"output": "i32", "shape": "[m, n // 2]"},
    }
    spec = {"dims": {"m": {"leading": True}, "n": {}}, "args": shapes}
    kernel = runtime.load(uncompiled_bundle(Crafter(probe_bundle), tmp_path / "k", spec))["k"]
    operator = register(kernel, namespace=namespace)
    traced = make_fx(lambda x: operator(x), tracing_mode="symbolic")
    *_, last, _ = traced(torch.zeros(3, 5, 8)).graph.nodes
    assert [isinstance(n, int) for n in last.meta["val"].shape] == [False, False, True]
    first = next(iter(last.graph.nodes)).meta["val"]
    assert [str(n).isdigit() for n in first.shape] == [False, False, True]
    assert (last.meta["val"].shape[2], last.meta["val"].dtype) == (4, torch.int32)
