"""The schemas and overloads that an operator gets from its spec."""

import pytest
import torch

import runtime
from runtime.torch import register
from tests.runtime.torch.norms import HIDDEN, randn, reference
from tests.support.arrays import on_gpu
from tests.support.commands import write_files
from tests.support.docs import code_blocks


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


def test_pointers_are_refused_for_a_kernel_and_skipped_in_a_bundle(probe_bundle, namespace):
    bundle = runtime.load(probe_bundle)
    with pytest.raises(runtime.Error, match=r"pointer \(address\)"):
        register(bundle["echo_tensors"], namespace=namespace)
    with pytest.warns(RuntimeWarning, match="was not made a torch operator"):
        operators = register(bundle, namespace=namespace)
    assert {"gather", "spread-2.0"} <= operators.keys()
    assert not {"echo_tensors", "echo_groups"} & operators.keys()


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
