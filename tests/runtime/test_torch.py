"""Operators as far as a CPU goes: schemas, launches into the recording driver, and tracing."""

import gc
import itertools
import struct

import pytest
import torch
from torch._subclasses import FakeTensorMode

import runtime
from builder._bundle.contents import read_contents
from runtime._formats.index import Sharing
from runtime.torch import register
from tests.support.arrays import on_gpu
from tests.support.commands import run_script, write_files
from tests.support.crafted import declaring, write_bundle
from tests.support.docs import code_blocks

HIDDEN = 2048
_numbers = itertools.count()


@pytest.fixture
def namespace():
    return f"cpu_tests_{next(_numbers)}"


@pytest.fixture
def kernels(shipped_bundle, probe_bundle):
    return {**runtime.load(probe_bundle), "rmsnorm": runtime.load(shipped_bundle)["rmsnorm"]}


def randn(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16)


def reference(x, weight, eps=1e-6):
    return torch.nn.functional.rms_norm(x.float(), (HIDDEN,), weight.float(), eps).to(x.dtype)


@pytest.fixture
def on_cpu(kernels):
    """Gives rmsnorm's operator a CPU body that takes only what the real kernel would."""
    libraries = []

    def body(x, weight, out, residual=None, residual_out=None, eps=None, **axes):
        described = [
            None if t is None else runtime.Tensor(t.data_ptr(), t.dtype, t.shape, t.stride())
            for t in (x, weight, out, residual, residual_out)
        ]
        kernels["rmsnorm"].select(**axes).explain(*described, eps, device="sm_90")
        if residual is not None:
            x = residual_out.copy_(x + residual)
        out.copy_(reference(x, weight, eps or 1e-6))

    def attach(namespace):
        operator = register(kernels["rmsnorm"], namespace=namespace)
        libraries.append(torch.library.Library(namespace, "IMPL"))
        libraries[-1].impl("rmsnorm", body, "CPU")
        return operator

    torch._dynamo.reset()
    yield attach
    for library in libraries:
        library._destroy()


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        (
            "accumulate",
            "accumulate(Tensor x, Tensor(a1!) total, Tensor(a2!) out, Scalar? scale=None)",
        ),
        (
            "spread-2.0",
            "spread_2_0(Tensor x, Tensor(a1!)[] outs, Scalar? shift=None, *, bool negate)",
        ),
        ("floats", "floats(Tensor(a0!) out, Scalar x, Scalar n)"),
    ],
)
def test_the_schema_comes_from_the_spec(kernels, namespace, name, schema):
    operator = register(kernels[name], namespace=namespace)
    assert str(operator._schema) == f"{namespace}::{schema} -> ()"


def test_an_optional_list_first_and_a_list_as_an_axis(build_once, driver, tmp_path, namespace):
    spec = """
        name: lambda
        entry: kernel.py:host
        targets: sm_90a
        matrix: {more: [false, true], tile: [[1, 2], [3, 4]]}
        defaults: {tile: [3, 4]}
        where: more or tile == [3, 4]
        args:
          extras: {output: f32, shape: [4], count: 2, if: more}
          out: {output: f32, shape: [4]}
          tile: {const: tile}
    """
    kernel = """
        import cutlass
        from cutlass import cute

        @cute.kernel
        def fill(out):
            out[0] = 1.0

        @cute.jit
        def host(extras, out, tile: cutlass.Constexpr):
            fill(out).launch(grid=tile[0], block=1)
    """
    files = write_files(tmp_path, {"spec.yaml": spec, "kernel.py": kernel})
    operator = register(runtime.load(build_once("lambda", files)), namespace=namespace)["lambda"]
    assert str(operator._schema) == (
        f"{namespace}::kernel_lambda(Tensor(a0!)[]? extras, Tensor(a1!) out, *, int[]? tile=None)"
        " -> ()"
    )
    out, first, second = (on_gpu(torch.zeros(4)) for _ in range(3))
    operator(None, out, tile=None)
    operator([first, second], out, tile=(1, 2))
    assert [launch.grid[0] for launch in driver.launches()] == [3, 1]


def test_a_selected_axis_is_no_argument(kernels, namespace):
    operator = register(
        kernels["spread-2.0"].select(negate=True), namespace=namespace, name="minus"
    )
    assert [argument.name for argument in operator._schema.arguments] == ["x", "outs", "shift"]
    assert operator is getattr(torch.ops, namespace).minus.default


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


def test_pointers_are_refused_for_a_kernel_and_skipped_in_a_bundle(probe_bundle, namespace):
    bundle = runtime.load(probe_bundle)
    with pytest.raises(runtime.Error, match=r"pointer \(address\)"):
        register(bundle["echo_tensors"], namespace=namespace)
    with pytest.warns(RuntimeWarning, match="was not made a torch operator"):
        operators = register(bundle, namespace=namespace)
    assert {"gather", "spread-2.0"} <= operators.keys()
    assert not {"echo_tensors", "echo_groups"} & operators.keys()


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


def test_fake_tensors_launch_nothing(kernels, driver, namespace):
    rmsnorm = register(kernels["rmsnorm"], namespace=namespace)
    with FakeTensorMode():
        assert rmsnorm(randn(3, HIDDEN), randn(HIDDEN), randn(3, HIDDEN)) is None
    assert driver.calls() == []


def test_opcheck_passes(on_cpu, namespace):
    args = (randn(4, HIDDEN), randn(HIDDEN), *(randn(4, HIDDEN) for _ in range(3)), 1e-5)
    results = torch.library.opcheck(on_cpu(namespace), args, {"early_weight": True})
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


def test_the_example_in_the_docs_compiles(on_cpu, shipped_bundle, tmp_path, monkeypatch):
    (tmp_path / "artifacts").symlink_to(shipped_bundle)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    on_cpu("cubinet")
    example = {}
    exec(code_blocks("docs/guides/torch.md", "python")[0], example)
    x, weight = randn(3, HIDDEN), randn(HIDDEN)
    assert torch.equal(example["norm"](x, weight), reference(x, weight, 1e-5))
    assert str(example["rmsnorm"]._schema) == code_blocks("docs/guides/torch.md", "text")[0].strip()
    assert torch.Tag.needs_exact_strides in example["rmsnorm"].tags


def test_the_rest_of_the_runtime_imports_no_torch():
    script = "import sys, runtime.tuning, runtime._commands; print('torch' in sys.modules)"
    assert run_script(script).stdout == "False\n"
