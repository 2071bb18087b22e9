"""Calls that would give wrong numbers are refused, and their neighbours give the right ones."""

import pytest

import runtime

torch = pytest.importorskip("torch")

from runtime.torch import register  # noqa: E402
from tests.gpu.support import assert_rounded_from, poisoned, random, rmsnorm_reference  # noqa: E402

HIDDEN = 2048


@pytest.fixture(scope="module")
def operators(shipped_bundle):
    bundle = runtime.load(shipped_bundle)
    return {name: register(bundle[name], namespace="safe_calls") for name in ("gemm", "rmsnorm")}


@pytest.fixture(params=["direct", "operator", "compiled"])
def rmsnorm(request, shipped, operators):
    torch._dynamo.reset()
    if request.param == "compiled":
        operator = operators["rmsnorm"]
        return torch.compile(lambda *args: operator(*args), fullgraph=True, backend="aot_eager")
    return shipped["rmsnorm"] if request.param == "direct" else operators["rmsnorm"]


def test_overlapping_arguments_are_refused_and_left_as_they_were(shipped):
    a, b, rows, weight = random(512, 512), random(512, 512), random(9, HIDDEN), random(HIDDEN)
    before, fresh = (a.clone(), rows.clone()), random(8, HIDDEN)
    shipped["gemm"](a, b, poisoned(512, 512))
    shipped["rmsnorm"](rows[:-1], weight, fresh)
    for name, args in (
        ("gemm", (a, b, a)),
        ("gemm", (b, a, a)),
        ("rmsnorm", (rows[:-1], weight, rows[1:])),
        ("rmsnorm", (fresh, weight, rows[1:], fresh, rows[1:])),
    ):
        with pytest.raises(runtime.CallError, match="share no memory"):
            shipped[name](*args)
    assert torch.equal(a, before[0]) and torch.equal(rows, before[1])


def test_a_norm_works_in_place_and_between_the_halves_of_a_buffer(rmsnorm):
    whole, weight = random(64, 2 * HIDDEN), random(HIDDEN)
    left, right = whole[:, :HIDDEN], whole[:, HIDDEN:]
    exact = rmsnorm_reference(left, weight)
    rmsnorm(left, weight, right)
    rmsnorm(left, weight, left)
    assert_rounded_from(right, exact)
    assert torch.equal(left, right)


def test_a_clone_that_inductor_drops_does_not_spoil_a_gemm(operators):
    gemm = operators["gemm"]

    def layer(x, weight):
        gemm(x.clone(), weight, x)

    torch._dynamo.reset()
    x, weight, expected = random(4096, 4096), random(4096, 4096), poisoned(4096, 4096)
    gemm(x, weight, expected)
    torch.compile(layer, fullgraph=True)(x, weight)
    assert torch.equal(x, expected)


def test_backward_is_right_or_refused(rmsnorm):
    x, weight, saved = random(4, HIDDEN), random(HIDDEN), random(4, HIDDEN)
    tracked = torch.ones_like(saved, requires_grad=True)
    rmsnorm(x, weight, saved)
    (tracked * saved).sum().backward()
    assert_rounded_from(tracked.grad, rmsnorm_reference(x, weight))

    loss = (tracked * saved).sum()
    rmsnorm(-x, weight, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    for args in ((tracked, weight, saved), (x, weight, tracked * 2)):
        with pytest.raises(Exception, match="requires grad while grad mode is on"):
            rmsnorm(*args)


def test_an_autograd_function_supplies_the_gradient(rmsnorm):
    class Norm(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            rmsnorm(x, torch.ones_like(weight), normalised := torch.empty_like(x))
            context.save_for_backward(normalised)
            return normalised * weight

        @staticmethod
        def backward(context, gradient):
            return None, (gradient * context.saved_tensors[0]).sum(0)

    x, weight = random(1, HIDDEN), random(HIDDEN).requires_grad_()
    Norm.apply(x, weight).sum().backward()
    assert_rounded_from(weight.grad, rmsnorm_reference(x[0], torch.ones_like(weight)))


@pytest.mark.parametrize("size", [0, 64])
def test_storage_that_is_freed_or_short_is_refused_until_it_is_back(shipped, size):
    x, weight, out = random(4, HIDDEN), random(HIDDEN), poisoned(8, HIDDEN)[4:]
    shipped["rmsnorm"](x, weight, out)
    storage, whole = out.untyped_storage(), out.untyped_storage().nbytes()
    storage.resize_(size)
    with pytest.raises(runtime.CallError, match=f"out: expected {whole} bytes of storage"):
        shipped["rmsnorm"](x, weight, out)
    storage.resize_(whole)
    shipped["rmsnorm"](x, weight, out)
    assert_rounded_from(out, rmsnorm_reference(x, weight))


def test_this_torchs_layout_is_found():
    from runtime._arguments.torch_layout import find_layout

    assert find_layout(torch).tensor_offset
