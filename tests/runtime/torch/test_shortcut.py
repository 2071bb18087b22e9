"""When a call may pass by torch's dispatcher."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import runtime
from runtime.torch import register
from runtime.torch._operator import Operator
from tests.runtime.torch.norms import HIDDEN, randn
from tests.support.arrays import on_gpu


@pytest.fixture
def dispatched(monkeypatch):
    """Lists the overloads that torch's dispatcher has run."""
    forms, run = [], Operator._run
    counted = lambda self, form, *a, **k: (forms.append(form.overload), run(self, form, *a, **k))[1]  # noqa: E731
    monkeypatch.setattr(Operator, "_run", counted)
    return forms


@pytest.mark.usefixtures("allocator")
def test_plain_calls_pass_by_the_dispatcher_and_mean_the_same(
    kernels, driver, dispatched, namespace
):
    rmsnorm = register(kernels["rmsnorm"], namespace=namespace)
    x, weight, out = on_gpu(randn(2, 3, HIDDEN)), on_gpu(randn(HIDDEN)), on_gpu(randn(2, 3, HIDDEN))
    for turn in range(3):
        dispatched.clear()
        assert rmsnorm(x, weight, out) is rmsnorm.default(x, weight, out, early_weight=True) is None
        assert rmsnorm(x, weight).shape == rmsnorm.functional(x, weight, eps=1).shape == x.shape
        assert [t.shape for t in rmsnorm(x, weight, residual=x)] == [x.shape] * 2
        assert out._version == 2 * turn + 2
        assert ["early_weight_True" in x.function for x in driver.launches()] == [0, 1, 0, 0, 0]
    assert dispatched == []
    for wrong, error, words in (
        (lambda: rmsnorm(x, weight, out, x), runtime.CallError, "residual_out: expected a bf16"),
        (lambda: rmsnorm.functional_residual_out(x, weight), runtime.CallError, r"\.functional\.$"),
        (lambda: rmsnorm.functional(x, weight, out), RuntimeError, "Expected a value"),
        (lambda: rmsnorm.functional(x, weight, residual=x), RuntimeError, "Expected a value"),
        (lambda: rmsnorm(x, weight, residual=x[:0]), runtime.CallError, "residual.shape"),
        (lambda: rmsnorm.default(x, weight), RuntimeError, "missing value"),
        (lambda: rmsnorm.default(x, weight, out, stream=0), RuntimeError, "stream"),
    ):
        with pytest.raises(error, match=words):
            wrong()
    assert driver.launches() == []


class Dispatches(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return None


class Functions(TorchFunctionMode):
    __torch_function__ = Dispatches.__torch_dispatch__


@pytest.mark.parametrize("mode", [Dispatches, Functions])
def test_a_mode_gets_the_call(kernels, driver, namespace, mode):
    accumulate = register(kernels["accumulate"], namespace=namespace)
    args = [on_gpu(torch.zeros(4)) for _ in range(3)]
    accumulate(*args), accumulate(*args)
    with mode():
        accumulate(*args)
    assert len(driver.launches()) == 2


@pytest.mark.parametrize(
    "observer",
    [torch.profiler.profile, lambda: torch.autocast("cpu")],
)
def test_whatever_watches_torchs_operators_sees_ours(
    kernels, driver, dispatched, namespace, observer
):
    accumulate = register(kernels["accumulate"], namespace=namespace)
    args = [on_gpu(torch.zeros(4)) for _ in range(3)]
    accumulate(*args), accumulate(*args)
    with observer():
        accumulate(*args)
    assert (dispatched, len(driver.launches())) == (["default"] * 2, 3)
