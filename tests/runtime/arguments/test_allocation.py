"""Outputs that a call leaves out are allocated and returned."""

import json
import random
import struct

import pytest
import torch
import yaml

import runtime
from runtime._dispatch.coverage import needed_by_calls
from runtime._formats.store import open_store
from tests.support.arrays import DLPackOnly, on_gpu, raw
from tests.support.commands import run_builder, run_runtime
from tests.support.crafted import Crafter
from tests.support.uncompiled import uncompiled_bundle

pytestmark = pytest.mark.usefixtures("allocator", "driver")
X = "x: {input: f32, shape: [m, n], align: 4}"


def zeros(*shape, dtype=torch.float32):
    return on_gpu(torch.zeros(shape, dtype=dtype))


def halves(*shape):
    return zeros(*shape, dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def build(probe_bundle, tmp_path_factory):
    crafter = Crafter(probe_bundle)

    def bundle_of(args, more=""):
        spec = {"dims": {"m": {"leading": True}, "n": {}, "k": {}, "pitch": {"multiple_of": 1}}}
        spec |= yaml.safe_load(f"{{args: {{{X}, {args}}}, {more}}}")
        return uncompiled_bundle(crafter, tmp_path_factory.mktemp("k") / "k", spec)

    return bundle_of


@pytest.fixture
def make(build, evaluator):
    return lambda *spec: runtime.load(build(*spec), evaluator=evaluator)["k"]


def described(result):
    if isinstance(result, (tuple, list)):
        return type(result)(map(described, result))
    return result if result is None else (result.dtype, tuple(result.shape), result.stride())


@pytest.mark.parametrize("lead", [(), (3,), (2, 3), (2, 0)])
def test_the_kernel_writes_the_tensors_that_are_returned(shipped, driver, python_calls, lead):
    x, weight, rmsnorm = halves(*lead, 4096), halves(4096), shipped["rmsnorm"]
    for turn in range(5):
        python_calls.clear()
        alone, both = rmsnorm(x, weight), rmsnorm(x, weight, residual=x)
        total = rmsnorm(x, weight, alone, x)
        assert turn < 2 or shipped.evaluator == "python" or not python_calls
        assert type(both) is tuple and {described(t) for t in (alone, *both, total)} == {
            described(x)
        }
        assert (both[0]._version, both[1]._version, total._version) == (0, 0, 0)
        made = driver.launches()
        given = rmsnorm(x, weight, alone), rmsnorm(x, weight, both[0], x, both[1])
        assert (*given, rmsnorm(x, weight, alone, x, total)) == (None, None, None)
        assert driver.launches() == made and len(made) == 3 * bool(x.numel())


@pytest.mark.parametrize(
    ("out", "expected"),
    [
        ("{output: i64, shape: [m]}", (torch.int64, (2, 3), (3, 1))),
        ("{output: f16, shape: [n, 7]}", (torch.float16, (6, 7), (7, 1))),
        ("{output: bool, shape: []}", (torch.bool, (), ())),
        ("{output: f32, shape: [m, n // 2 + 1]}", (torch.float32, (2, 3, 4), (12, 4, 1))),
        ("{output: i32, shape: [m + 1]}", (torch.int32, (7,), (1,))),
        ("{output: f32, shape: [m, n], strides: [_, 1]}", (torch.float32, (2, 3, 6), (24, 8, 1))),
        ("{output: f32, shape: [n, 2], strides: [1, _]}", (torch.float32, (6, 2), (1, 8))),
        ("{output: u8, shape: [m, 5], strides: [64, 2]}", (torch.uint8, (2, 3, 5), (192, 64, 2))),
        ("{output: fp4, shape: [m, 8]}", (torch.float4_e2m1fn_x2, (2, 3, 4), (12, 4, 1))),
        ("{output: u8, shape: [n], count: 2}", [(torch.uint8, (6,), (1,))] * 2),
    ],
)
def test_an_output_is_as_the_spec_says(make, driver, out, expected):
    kernel = make(f"out: {out}")
    assert [described(kernel(zeros(2, 3, 6))) for _ in range(3)] == [expected] * 3
    assert len(driver.launches()) == 3


@pytest.mark.parametrize("extent", ["k", "k * 2"])
def test_a_scalar_may_give_an_extent(make, extent):
    kernel = make(
        f"out: {{output: f32, shape: [m, {extent}]}}, k: {{scalar: i32}}",
        *(["dims: {m: {}, n: {}}"] * (extent != "k")),
    )
    for k in (3, 3, 5, 3, 5):
        assert kernel(zeros(2, 6), k=k).shape == (2, eval(extent))


def test_a_shape_that_does_not_follow_is_said_so(make, driver):
    kernel = make("out: {output: f32, shape: [m, k]}")
    with pytest.raises(runtime.CallError, match=r"out cannot be allocated.*shape does not follow"):
        kernel(zeros(2, 6))
    assert not kernel.supports(zeros(2, 6)) and driver.launches() == []


@pytest.mark.parametrize(
    "form",
    [
        "{output: kind, shape: [m]}",
        "{output: f32 if kind == f32 else i64, shape: [m]}",
        "{output: f32, shape: [m, top]}",
        "{output: f32, shape: [m, 2 * top]}",
    ],
)
@pytest.mark.parametrize("where", ["true", "kind == f32 and top == 2"])
def test_what_to_compute_is_never_guessed(make, form, where):
    matrix = f"matrix: {{kind: [f32, i32], top: [2, 4]}}, where: {where}"
    axis, other = ("kind", {"top": 2}) if "kind" in form else ("top", {"kind": "f32"})
    kernel, x = make(f"out: {form}", matrix).select(**other), zeros(5, 6)
    with pytest.raises(runtime.CallError, match=rf"does not follow.*select\({axis}="):
        kernel(x)
    chosen = kernel.select(kind="f32", top=2)(x)
    with_default = make(f"out: {form}", matrix + ", defaults: {kind: f32, top: 2}")
    assert described(with_default(x)) == described(chosen) and chosen.dtype == torch.float32


def test_variants_that_disagree_are_named(make):
    kernel = make("out: {output: f32, shape: [m, top * 2]}", "tune: {top: [2, 4]}")
    with pytest.raises(runtime.CallError, match=r"out as f32 \[5, 4\], out as f32 \[5, 8\]"):
        kernel(zeros(5, 6))


def test_an_extra_output_comes_only_to_those_who_ask(make):
    args = "out: {output: f32, shape: [m]}, lse: {output: i32, shape: [m], if: more}"
    kernel, x = make(args, "matrix: {more: [false, true]}"), zeros(5, 6)
    for _ in range(3):
        assert kernel(x).dtype == kernel(x, lse=zeros(5, dtype=torch.int32)).dtype == torch.float32
        assert kernel(x, zeros(5)) is None
        assert [t.dtype for t in kernel.select(more=True)(x)] == [torch.float32, torch.int32]
    with pytest.raises(runtime.CallError, match="lse: expected a i32 tensor"):
        make(args, "matrix: {more: [false, true]}, where: more")(x)


def test_a_miss_blames_the_input_and_allocates_nothing(shipped, allocator):
    for x, words in (
        (zeros(2, 4096), "x.dtype: expected"),
        (halves(2, 100), r"x.shape\[1\]: expected"),
        (halves(2, 4097)[:, 1:], "x: expected an address aligned"),
    ):
        with pytest.raises(runtime.CallError, match=words) as caught:
            shipped["rmsnorm"](x, halves(4096))
        assert "out" not in str(caught.value).replace("leaves it out", "")
    assert allocator == []


def test_an_inout_is_never_allocated_and_an_option_turns_it_off(shipped, probes):
    with pytest.raises(runtime.CallError, match="the inout total is missing"):
        probes["accumulate"](zeros(8))
    x, weight = halves(2, 4096), halves(4096)
    for _ in range(3):
        shipped["rmsnorm"](x, weight, x, x)
        with pytest.raises(runtime.CallError, match="residual_out: expected a bf16 tensor"):
            shipped["rmsnorm"](x, weight, x, x, options={"allocate": False})


def test_only_a_framework_with_a_stream_allocates(make):
    kernel = make("out: {output: f32, shape: [m]}")
    for x, owner in (
        (raw("f32", 2, 6), "no framework"),
        (DLPackOnly(torch.ones(2, 6).numpy()), "tests"),
    ):
        with pytest.raises(runtime.CallError, match=f"torch or CuPy, and these are from {owner}"):
            kernel(x, stream=3)


@pytest.mark.parametrize("options", [None, {"order_streams": False}])
def test_it_is_allocated_on_the_launchs_stream(make, driver, allocator, options):
    kernel = make("out: {output: f32, shape: [m]}")
    for _ in range(4):
        kernel(zeros(2, 6), stream=77, options=options)
    assert allocator == [launch.stream for launch in driver.launches()] == [77] * 4


def test_running_out_of_memory_is_torchs_own_error(make, driver, monkeypatch):
    kernel = make("out: {output: f32, shape: [m]}")
    kernel(zeros(2, 6)), kernel(zeros(2, 6)), driver.calls()

    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty_strided", fail)
    with pytest.raises(torch.OutOfMemoryError):
        kernel(zeros(2, 6))
    assert driver.launches() == []


def test_both_evaluators_allocate_alike(build, driver):
    args = (
        "r: {input: kind, shape: [m, n], if: fused, align: 4}, "
        "out: {output: f32, shape: [m, n], strides: [pitch, 1], align: 4}, "
        "sum: {output: kind, shape: [m, n // 3 + 1], if: fused, align: 4}"
    )
    more = "matrix: {kind: [f16, i32], fused: [false, true]}, tune: {width: [4, 0]}, "
    folder = build(
        args,
        more + "defaults: {kind: f16}, when: m < 20 + width",
    )
    kernels = [runtime.load(folder, evaluator=x)["k"] for x in ("python", "native")]
    pick, results = random.Random(0), []

    def outcome(kernel, given):
        try:
            supported, result = kernel.supports(**given), described(kernel(**given))
        except runtime.CallError:
            return kernel.supports(**given), "refused"
        return supported, result, [struct.unpack("I", x.params[1]) for x in driver.launches()]

    for _ in range(400):
        shape = [
            *(pick.choice((0, 1, 2, 2, 3, 7)) for _ in range(pick.randrange(4))),
            pick.randint(1, 8),
        ]
        given = {"x": zeros(*shape, dtype=pick.choice([torch.float32] * 9 + [torch.int8]))}
        if pick.random() < 0.5:
            given["r"] = zeros(*shape, dtype=pick.choice((torch.float16, torch.int32, torch.int8)))
        if pick.random() < 0.3:
            given["out"] = zeros(*shape)
        results.append(outcome(kernels[0], given))
        assert [outcome(kernels[1], given) for _ in range(2)] == [results[-1]] * 2, given
    refused = results.count((False, "refused"))
    assert 50 < refused < 250 and sum(found[0] for found in results) == len(results) - refused


def test_an_earlier_calls_padding_decides_no_later_answer(make):
    padded = "y: {input: f32, shape: [m, n], strides: [pitch, 1]}"
    kernel = make(f"{padded}, out: {{output: f32, shape: [m, n], strides: [pitch, 1]}}")
    x = zeros(3, 8)
    for pitch in (16, 8, 16, 12):
        assert not kernel.supports(x, zeros(3, 16)[:, ::2], zeros(3, 8))
        assert kernel.supports(x, y := zeros(3, pitch)[:, :8])
        assert kernel(x, y).stride() == (pitch, 1)


def test_a_subset_keeps_the_variant_that_needs_no_more_outputs(build, tmp_path):
    args = "out: {output: f32, shape: [m]}, lse: {output: f32, shape: [m], if: more}"
    folder = build(args, "matrix: {more: [false, true]}, defaults: {more: true}")
    call = {"x": {"dtype": "f32", "shape": [2, 6]}, "out": {"dtype": "f32", "shape": [2]}}
    (calls := tmp_path / "calls").write_text(json.dumps({"kernel": "k", "args": call}))
    store = open_store(folder)
    assert list(needed_by_calls([calls], store, store, {"k"}, print).values()) == [{0}]


def test_the_commands_take_calls_in_the_short_form(shipped_bundle, tmp_path):
    x, weight = {"dtype": "bf16", "shape": [2, 3, 1, 4096]}, {"dtype": "bf16", "shape": [4096]}
    calls = tmp_path / "calls.jsonl"
    calls.write_text(json.dumps({"kernel": "rmsnorm", "args": {"x": x, "weight": weight}}))
    covers = ("covers", shipped_bundle, calls, "--device", "sm_90")
    assert "9 of 9 calls" in run_runtime(*covers, "--size", "m=1..9").stdout
    run_builder(
        "pack", shipped_bundle, "--format", "tar", "--calls", calls, "--out", tmp_path / "b.tar"
    )
