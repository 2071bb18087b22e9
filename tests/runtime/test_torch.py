"""Operators as far as a CPU goes: schemas, launches into the recording driver, and tracing."""

import gc
import itertools
import struct

import pytest
import torch
import yaml
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import runtime
from builder._bundle.contents import read_contents
from runtime._formats.index import Sharing
from runtime.torch import register
from runtime.torch._operator import Operator
from tests.support.arrays import on_gpu
from tests.support.commands import run_script, write_files
from tests.support.crafted import Crafter, declaring, write_bundle
from tests.support.docs import code_blocks
from tests.support.uncompiled import uncompiled_bundle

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

    def functional(x, weight, out=None, residual=None, residual_out=None, eps=None, **axes):
        out, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
        body(x, weight, out, residual, total, eps, **axes)
        return out if total is None else (out, total)

    def attach(namespace):
        operator = register(kernels["rmsnorm"], namespace=namespace)
        libraries.append(torch.library.Library(namespace, "IMPL"))
        libraries[-1].impl("rmsnorm", body, "CPU")
        for overload in ("functional", "functional_residual_out"):
            libraries[-1].impl(f"rmsnorm.{overload}", functional, "CPU")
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
    assert str(operator.default._schema) == f"{namespace}::{schema} -> ()"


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
    assert str(operator.default._schema) == (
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
    assert [argument.name for argument in operator.default._schema.arguments] == [
        "x",
        "outs",
        "shift",
    ]
    assert operator is getattr(torch.ops, namespace).minus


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


@pytest.fixture
def uncompiled(probe_bundle, tmp_path):
    def make(args, more=""):
        dims = "{m: {leading: true}, n: {}, pitch: {}}"
        x = "{input: f32, shape: [m, n], strides: [pitch, 1]}"
        text = f"{{dims: {dims}, args: {{x: {x}, {args}}}, {more}}}"
        folder = uncompiled_bundle(Crafter(probe_bundle), tmp_path / "k", yaml.safe_load(text))
        return runtime.load(folder)["k"]

    return make


@pytest.mark.usefixtures("allocator")
@pytest.mark.parametrize(
    "call", ["k(x, ends=x[0])", "k(x, None, x[0])", "k(x, out=None, ends=x[0])"]
)
def test_an_output_may_be_left_out_before_a_required_argument(uncompiled, driver, namespace, call):
    kernel = uncompiled("out: {output: i32, shape: [m]}, ends: {input: f32, shape: [n]}")
    k = register(kernel, namespace=namespace)
    function = eval(f"lambda x: {call}", {"k": k})
    assert [function(on_gpu(torch.zeros(3, 8))).shape for _ in range(3)] == [(3,)] * 3
    traced = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert traced(torch.zeros(3, 8, device="meta")).dtype == torch.int32
    with pytest.raises(runtime.CallError, match="out: expected a tensor, got None"):
        k.default(torch.zeros(3, 8, device="meta"), None, torch.zeros(8, device="meta"))


@pytest.mark.usefixtures("allocator")
def test_a_default_decides_what_the_functional_form_returns(uncompiled, driver, namespace):
    args = "out: {output: f32, shape: [m]}, lse: {output: i32, shape: [m], if: more}"
    kernel = uncompiled(args, "matrix: {more: [false, true]}, defaults: {more: true}")
    operator = register(kernel, namespace=namespace)
    for x in (*[on_gpu(torch.zeros(3, 8))] * 3, torch.zeros(3, 8, device="meta")):
        assert [t.dtype for t in operator(x)] == [torch.float32, torch.int32]


def test_a_stride_that_a_result_copies_gets_a_guard(uncompiled, namespace):
    kernel = uncompiled("out: {output: f32, shape: [m, n], strides: [pitch, 1]}")
    operator = register(kernel, namespace=namespace)
    graph = make_fx(lambda x: operator(x), tracing_mode="symbolic")(torch.zeros(3, 16)[:, :8]).graph
    assert str(next(iter(graph.nodes)).meta["val"].stride()) == "(16, 1)"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_it_stays_an_operator_to_the_rest_of_torch(kernels, namespace):
    operator = register(kernels["gather"], namespace=namespace)
    table = {operator: 1, operator.default: 2}
    assert table[register(kernels["gather"], namespace=namespace)] + table[operator.default] == 3
    assert torch.jit._builtins._find_builtin(operator.op) == f"{namespace}::gather"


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


def test_the_example_in_the_docs_compiles(on_cpu, shipped_bundle, tmp_path, monkeypatch):
    (tmp_path / "artifacts").symlink_to(shipped_bundle)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    on_cpu("cubinet")
    example = {}
    exec(code_blocks("docs/guides/torch.md", "python")[0], example)
    x, weight = randn(3, HIDDEN), randn(HIDDEN)
    assert torch.equal(example["norm"](x, weight), reference(x, weight, 1e-5))
    overloads = [getattr(example["rmsnorm"], name) for name in example["rmsnorm"].overloads()]
    schemas = code_blocks("docs/guides/torch.md", "text")[0].strip().splitlines()
    assert [str(overload._schema) for overload in overloads] == schemas
    assert all(torch.Tag.needs_exact_strides in overload.tags for overload in overloads)


def test_the_rest_of_the_runtime_imports_no_torch():
    script = "import sys, runtime.tuning, runtime._commands; print('torch' in sys.modules)"
    assert run_script(script).stdout == "False\n"
