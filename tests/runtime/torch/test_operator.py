"""Registering an operator, and what its calls launch, copy and refuse."""

import gc
import struct

import pytest
import torch

import runtime
from builder._bundle.contents import read_contents
from runtime._formats.index import Sharing
from runtime.torch import register
from tests.runtime.torch.norms import HIDDEN, randn
from tests.support.arrays import on_gpu
from tests.support.commands import run_script
from tests.support.crafted import declaring, write_bundle


def test_a_call_launches_with_the_variants_default_and_bumps_versions(probes, driver, namespace):
    spread = register(probes["spread-2.0"], namespace=namespace)
    x, first, second = (on_gpu(torch.zeros(12)) for _ in range(3))
    gc.collect()
    spread(x, [first, second], negate=True)
    spread(x, [first, second], negate=False)
    spread(x, [first, second], shift=-7, negate=False)
    assert [struct.unpack("i", x.params[3])[0] for x in driver.launches()] == [10, 1, -7]
    assert (x._version, first._version, second._version) == (0, 3, 3)


def test_inference_tensors_have_no_version_to_bump(kernels, driver, namespace):
    accumulate = register(kernels["accumulate"], namespace=namespace)
    with torch.inference_mode():
        accumulate(*(on_gpu(torch.zeros(4)) for _ in range(3)))
    assert len(driver.launches()) == 1


def test_a_refused_call_raises_our_error_and_bumps_nothing(kernels, namespace):
    out = randn(2, HIDDEN)
    with pytest.raises(runtime.CallError, match="rmsnorm: x: expected"):
        register(kernels["rmsnorm"], namespace=namespace)(out.clone(), out[0], out)
    assert out._version == 0


def test_an_operator_refuses_a_tracked_tensor_only_in_grad_mode(kernels, driver, namespace):
    accumulate = register(kernels["accumulate"], namespace=namespace)
    args = [on_gpu(torch.zeros(4)) for _ in range(3)]
    args[0].requires_grad_()
    with pytest.raises(runtime.CallError, match=r"x: .*requires grad"):
        accumulate(*args)
    with torch.no_grad():
        accumulate(*args)
    assert len(driver.launches()) == 1


@pytest.fixture
def copies_on_gpu(monkeypatch):
    """Inside an operator, torch gives plain tensors for a subclass's."""
    for method in (torch.Tensor.as_strided, torch.Tensor.clone):
        kept = lambda *args, method=method: on_gpu(method(*args))  # noqa: E731
        monkeypatch.setattr(type(on_gpu(torch.zeros(1))), method.__name__, kept)


def addresses(launch, count):
    return [struct.unpack_from("Q", param)[0] for param in launch.params[:count]]


@pytest.mark.usefixtures("copies_on_gpu")
@pytest.mark.parametrize("shift", [0, 4])
def test_an_input_in_an_outputs_memory_is_copied_first(probes, driver, namespace, shift):
    accumulate, whole = register(probes["accumulate"], namespace=namespace), on_gpu(torch.zeros(12))
    total, out = on_gpu(torch.zeros(8)), whole[:8]
    accumulate(whole[shift : shift + 8], total, out)
    x, *written = addresses(*driver.launches(), 3)
    assert written == [total.data_ptr(), out.data_ptr()]
    assert not whole.data_ptr() <= x < whole.data_ptr() + 48
    with pytest.raises(runtime.CallError, match=r"out is written.*with total"):
        accumulate(total, whole[4:], out)


@pytest.mark.usefixtures("copies_on_gpu")
def test_an_operator_works_in_place_only_where_the_spec_vouches_for_it(
    shipped_bundle, driver, namespace, tmp_path
):
    parts = [part for part in read_contents(shipped_bundle).parts if part.kernel == "rmsnorm"]
    x, weight = on_gpu(randn(2, HIDDEN)), on_gpu(randn(HIDDEN))
    sharings = {
        "declared": parts[0].interface.sharing,
        "silent": None,
        "any": Sharing({}, ("out",)),
    }
    for name, sharing in sharings.items():
        changed = (declaring(part, sharing) for part in parts)
        kernel = runtime.load(write_bundle(tmp_path / name, *changed))["rmsnorm"]
        register(kernel, namespace=namespace, name=name)(x, weight, x)
        source, _, out = addresses(*driver.launches(), 3)
        assert (source == out, out) == (name == "declared", x.data_ptr())


def test_a_name_takes_the_same_kernel_again_but_no_other(kernels, probe_bundle, namespace):
    first = register(kernels["gather"], namespace=namespace)
    assert register(runtime.load(probe_bundle)["gather"], namespace=namespace) is first
    for other in (kernels["accumulate"], kernels["gather"].select(delay=0)):
        with pytest.raises(runtime.Error, match=r"is taken by .* another namespace="):
            register(other, namespace=namespace, name="gather")


@pytest.mark.parametrize(
    "options",
    [{"namespace": "a.b"}, {"namespace": "prim"}, {"name": "1x"}, {"name": "name"}, {"name": 3}],
)
def test_bad_names_are_refused(kernels, options):
    with pytest.raises(runtime.Error, match="name"):
        register(kernels["gather"], **options)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_stays_an_operator_to_the_rest_of_torch(kernels, namespace):
    operator = register(kernels["gather"], namespace=namespace)
    table = {operator: 1, operator.default: 2}
    assert table[register(kernels["gather"], namespace=namespace)] + table[operator.default] == 3
    assert torch.jit._builtins._find_builtin(operator.op) == f"{namespace}::gather"


def test_the_rest_of_the_runtime_imports_no_torch():
    script = "import sys, runtime.tuning, runtime._commands; print('torch' in sys.modules)"
    assert run_script(script).stdout == "False\n"
