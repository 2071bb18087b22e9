"""A torch tensor's storage and its place in autograd, on each path that reads one."""

import ctypes

import pytest
import torch
from torch._subclasses import FakeTensorMode

import runtime
from runtime._arguments import torch_layout
from runtime._cuda.router import Router
from tests.support.arrays import on_gpu, raw
from tests.support.calls import twice


@pytest.fixture(params=[True, False], ids=["layout known", "layout unknown"])
def zeros(request):
    return lambda *shape, dtype=None: on_gpu(torch.zeros(shape, dtype=dtype), request.param)


@pytest.fixture
def accumulate(probes, driver, zeros):
    """Takes x, total (inout) and out. The native launcher has a route for it."""
    twice(driver, probes["accumulate"], zeros(8), zeros(8), zeros(8))
    return probes["accumulate"]


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.inference_mode, torch._C._AutoDispatchBelowADInplaceOrView]
)
def test_this_torchs_layout_is_found_in_any_ordinary_mode(mode):
    with mode():
        layout = torch_layout.find_layout.__wrapped__(torch)
    assert layout == torch_layout.find_layout(torch) and layout.tensor_offset
    tensor = torch.zeros(3).add_(1).add_(1)
    counter = ctypes.c_uint64.from_address(tensor._cdata + layout.counter_offset).value
    assert ctypes.c_uint32.from_address(counter + layout.version_offset).value == 2


def test_an_experiment_on_fake_tensors_is_not_trusted():
    with FakeTensorMode():
        assert torch_layout.find_layout.__wrapped__(torch) == torch_layout.UNKNOWN


def test_written_tensors_and_their_bases_get_a_new_version(accumulate, zeros):
    x, total, base = zeros(8), zeros(8), zeros(16)
    for _ in range(3):
        accumulate(x, total, base[8:])
    assert accumulate.supports(x, total, base[8:])
    with pytest.raises(runtime.CallError):
        accumulate(x, total, base)
    assert (x._version, total._version, base._version) == (0, 3, 3)


def test_a_tensor_behind_a_pointer_counts_as_written(probes, driver, zeros):
    others = raw("i64", 32), raw("fp8", 5, 7, 22), raw("bf16", 11, 6, 7, strides=(400, 1, 13))
    rest = {"packed": raw("fp4", 11, 32), "wide": raw("u8", 2, 3, strides=(16, 1))}
    pointed_to = zeros(4)
    twice(driver, probes["echo_tensors"], *others, **rest, address=pointed_to)
    assert pointed_to._version == 2


def test_backward_notices_that_a_saved_tensor_was_overwritten(accumulate, zeros):
    weight, saved = zeros(8).requires_grad_(), zeros(8)
    loss = (weight * saved).sum()
    accumulate(zeros(8), zeros(8), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("derive", [lambda t: t, lambda t: t * 2, lambda t: t[:]])
def test_a_tracked_tensor_is_refused_only_in_grad_mode(accumulate, driver, zeros, position, derive):
    args = [zeros(8) for _ in range(3)]
    args[position] = derive(zeros(8).requires_grad_())
    assert not accumulate.supports(*args)
    name = ("x", "total", "out")[position]
    for attempt in (accumulate, accumulate.explain):
        with pytest.raises(
            runtime.CallError, match=rf"{name}: .*no_grad.*inference_mode.*Function"
        ):
            attempt(*args)
    assert driver.launches() == []
    assert len(twice(driver, accumulate, *args, options={"check_gradients": False})) == 1
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert len(twice(driver, accumulate, *args)) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_never_dropped(accumulate, driver, zeros):
    with torch.autograd.forward_ad.dual_level(), torch.no_grad():
        assert twice(driver, accumulate, zeros(16)[8:], zeros(8), zeros(8))
        dual = torch.autograd.forward_ad.make_dual(zeros(8), zeros(8))
        with pytest.raises(runtime.CallError, match=r"x: .*has a tangent"):
            accumulate(dual, zeros(8), zeros(8))


def test_an_autograd_function_may_call_a_kernel(accumulate, driver, zeros):
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            accumulate(x, zeros(8), out := zeros(8))
            return out

        @staticmethod
        def backward(context, gradient):
            return 2 * gradient

    x = zeros(8).requires_grad_()
    Doubled.apply(x).sum().backward()
    assert len(driver.launches()) == 1 and x.grad.tolist() == [2] * 8


def test_views_parameters_and_inference_tensors_stay_in_c(probe_bundle, driver, zeros, monkeypatch):
    accumulate = runtime.load(probe_bundle, evaluator="native")["accumulate"]
    twice(driver, accumulate, zeros(8), zeros(8), zeros(8))
    monkeypatch.delattr(Router, "_call_in_python")
    accumulate(zeros(8).detach(), zeros(16)[8:], zeros(8))
    with torch.inference_mode():
        accumulate(zeros(8).clone(), zeros(8).clone(), zeros(8).clone())
    with torch.no_grad():
        accumulate(zeros(8).requires_grad_(), zeros(8), zeros(8))
    assert len(driver.launches()) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("position", range(2))
@pytest.mark.parametrize("start", [0, 16])
def test_storage_must_reach_a_views_last_byte(shipped, driver, zeros, dtype, position, start):
    pair = [zeros(8, 64, dtype=dtype)[:5, start : start + 32] for _ in range(2)]
    storage, needed = pair[position].untyped_storage(), (4 * 64 + start + 32) * dtype.itemsize
    storage.resize_(needed)
    assert len(twice(driver, shipped["tile_copy"], *pair)) == 1
    for size, words in ((needed - 1, f"has shrunk to {needed - 1}"), (0, "has been freed")):
        storage.resize_(size)
        assert not shipped["tile_copy"].supports(*pair)
        with pytest.raises(runtime.CallError, match=f"expected {needed} bytes of storage.*{words}"):
            shipped["tile_copy"](*pair)
    assert driver.launches() == []


def test_an_empty_tensor_needs_no_storage(accumulate, zeros):
    empty = zeros(16)[8:8]
    empty.untyped_storage().resize_(0)
    assert accumulate.supports(empty, zeros(0), zeros(0))
