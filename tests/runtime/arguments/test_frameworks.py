"""Arrays and streams from torch, DLPack, the array interface and raw addresses."""

import struct

import numpy
import pytest
import torch
from cuda.bindings import driver as cuda

import runtime
from runtime._formats.signature import Dim, TensorRule
from tests.support.arrays import ArrayInterface, DLPackOnly, on_gpu, raw
from tests.support.calls import arguments, twice
from tests.support.crafted import Crafter, signature, write_bundle
from tests.support.recording_driver import FRAMEWORK_STREAM


@pytest.mark.parametrize("layout_known", [True, False])
def test_torch_tensors_bring_their_current_stream(shipped, driver, layout_known):
    whole = torch.zeros(9, 64)
    src, dst = (on_gpu(t, layout_known) for t in (whole[1:, 16:48], torch.zeros(8, 32)))
    launches = twice(driver, shipped["tile_copy"], src, dst)
    same = [runtime.Tensor(t.data_ptr(), t.dtype, t.shape, t.stride()) for t in (src, dst)]
    assert launches == twice(driver, shipped["tile_copy"], *same, stream=FRAMEWORK_STREAM)
    assert launches == twice(driver, shipped["tile_copy"], same[0], dst)
    with pytest.raises(runtime.CallError, match=r"src: .*lazily negated"):
        shipped["tile_copy"](src._neg_view(), dst)


def test_torchs_own_getters_take_over_from_dlpack_and_read_the_same(shipped_bundle, driver):
    tile_copy = runtime.load(shipped_bundle)["tile_copy"]
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for rows in (3, 1, 70):
            whole = on_gpu(torch.zeros(2 * rows, 128, dtype=dtype))
            pair = whole[::2, 8:40], whole[1::2, 64:96]
            same = [runtime.Tensor(t.data_ptr(), dtype, t.shape, t.stride()) for t in pair]
            expected = twice(driver, tile_copy, *same, stream=FRAMEWORK_STREAM)
            twice(driver, tile_copy, *pair)
            exports = driver["borrow_count"]
            assert twice(driver, tile_copy, *pair) == expected and driver["borrow_count"] == exports


def test_packed_fp4_counts_elements_and_lists_are_taken(probes, driver):
    packed = on_gpu(torch.zeros(11, 16, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    others = raw("i64", 32), raw("fp8", 5, 7, 22), raw("bf16", 11, 6, 7, strides=(400, 1, 13))
    rest = {"wide": raw("u8", 2, 3, strides=(16, 1)), "address": 8, "stream": 0}
    same = runtime.Tensor(packed.data_ptr(), "fp4", (11, 32))
    echo = probes["echo_tensors"]
    assert twice(driver, echo, *others, packed=packed, **rest) == twice(
        driver, echo, *others, packed=same, **rest
    )

    groups, parts = probes["echo_groups"].select(mode="PLAIN"), [raw("f32", 13) for _ in range(3)]
    rest = {"out": raw("i64", 32), "first": numpy.int64(1), "second": 8, "table": raw("i32", 6)}
    assert groups.explain(parts=parts, **rest, device="sm_90").variant.params["world"] == 3
    assert twice(driver, groups, parts=parts, **rest, stream=0) == twice(
        driver, groups, parts=tuple(parts), **rest | {"first": 1}, stream=0
    )
    with pytest.raises(runtime.CallError, match=r"parts\[\d\]: expected"):
        groups(parts=parts[:2], **rest, stream=0)
    with pytest.raises(runtime.CallError, match="parts: expected a list of at most 3"):
        groups(parts=parts * 2, **rest, stream=0)


@pytest.mark.parametrize("versioned", [False, True])
def test_dlpack_is_read_with_its_byte_offset(probes, driver, versioned):
    array, dst = numpy.zeros(8, numpy.int32), raw("i32", 8)
    src = DLPackOnly(array, byte_offset=64, versioned=versioned)
    (launch,) = twice(driver, probes["late_copy"], src, dst, stream=0)
    assert launch.params[0] == struct.pack("<Qi4x", array.ctypes.data, 8)


def test_read_only_arrays_are_inputs_only(probes, driver):
    array = numpy.zeros(8, numpy.int32)
    array.flags.writeable = False
    for frozen in (DLPackOnly(array), ArrayInterface(4096, "<i4", (8,), (4,), read_only=True)):
        assert len(twice(driver, probes["late_copy"], frozen, raw("i32", 8), stream=0)) == 1
        with pytest.raises(runtime.CallError, match="dst: expected writable memory"):
            probes["late_copy"](raw("i32", 8), frozen, stream=0)


class WithProtocol:
    def __cuda_stream__(self):
        return 0, 77


@pytest.mark.parametrize(
    "stream",
    [
        77,
        cuda.CUstream(77),
        WithProtocol(),
        type("Stream", (), {"cuda_stream": 77})(),
        type("Stream", (), {"ptr": 77})(),
    ],
    ids=["integer", "cuda-python", "protocol", "like torch", "like CuPy"],
)
def test_streams(shipped, driver, stream):
    assert twice(driver, shipped["rmsnorm"], **arguments(stream=stream))[0].stream == 77


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((16, "bf61", (2,)), "Did you mean 'bf16'"),
        ((16, "f32", (-1,)), "shape: expected integers"),
        ((16, "f32", 4), "shape: expected integers"),
        ((-1, "f32", (4,)), "address: expected integers"),
        ((16, "f32", (4,), (1, 1)), "one stride for each"),
    ],
)
def test_a_bad_raw_tensor(given, words):
    with pytest.raises(runtime.CallError, match=words):
        runtime.Tensor(*given)


@pytest.mark.parametrize(
    ("packed", "strides", "meant"),
    [
        ((4, 1), (1, 1), (4, 2)),
        ((8, 64, 1), (64, 1, 1), (8, 64, 2)),
        ((1, 4), (4, 1), (1, 8)),
        ((4, 3), (1, 4), (8, 3)),
        ((1, 4), (1, 1), None),
        ((4, 3), (6, 2), None),
    ],
)
def test_packed_fp4_is_read_as_meant_or_refused(
    probe_bundle, driver, evaluator, tmp_path, packed, strides, meant
):
    crafter, names = Crafter(probe_bundle), "abc"[: len(packed)]
    rule = TensorRule("x", "f4e2m1", False, 1, False, tuple(names), tuple(names.upper()))
    dims = [Dim(name, 32, 0, 999, 1) for name in names + names.upper()]
    folder = write_bundle(tmp_path, crafter.part([crafter.plan(signature([rule], dims=dims))]))
    kernel = runtime.load(folder, evaluator=evaluator)["k"]
    x = torch.zeros(512, dtype=torch.uint8).view(torch.float4_e2m1fn_x2).as_strided(packed, strides)
    if meant is None:
        kernel(runtime.Tensor(x.data_ptr(), "fp4", (2,) * len(packed)), stream=0)
        with pytest.raises(runtime.CallError, match="one axis with a stride of 1"):
            kernel(on_gpu(x))
        return
    steps = [1 if a != b else 2 * step for a, b, step in zip(packed, meant, strides, strict=True)]
    same = runtime.Tensor(x.data_ptr(), "fp4", meant, steps)
    assert twice(driver, kernel, on_gpu(x)) == twice(driver, kernel, same, stream=FRAMEWORK_STREAM)


def test_pythons_own_types_are_64_bits():
    assert [runtime.Tensor(256, kind, ()).dtype for kind in (float, int, bool)] == [
        "f64",
        "i64",
        "bool",
    ]


def test_a_list_with_a_gap_is_refused(probes, driver):
    groups, part = probes["echo_groups"].select(mode="PLAIN"), raw("f32", 13)
    rest = {"out": raw("i64", 32), "first": 1, "second": 8, "table": raw("i32", 6), "stream": 0}
    twice(driver, groups, parts=[part], **rest)
    assert not groups.supports(parts=[part, None, None], **rest)
    with pytest.raises(runtime.CallError, match=r"parts\[1\]: expected an item, got None"):
        groups(parts=[part, None, None], **rest)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: raw("i32", 8, strides=(2,)),
        lambda: raw("i32", 8, offset=1),
        lambda: torch.zeros(8, dtype=torch.int32),
        lambda: on_gpu(torch.zeros(8, dtype=torch.int32))._neg_view(),
    ],
    ids=["strided", "misaligned", "on the CPU", "negated"],
)
def test_advice_to_copy_an_output_says_to_copy_it_back(probes, driver, spoil):
    for name, other, back in (("src", "dst", False), ("dst", "src", True)):
        with pytest.raises(runtime.CallError, match="Pass ") as refusal:
            probes["late_copy"](**{name: spoil(), other: raw("i32", 8)}, stream=0)
        assert ("copy the result back" in str(refusal.value)) == back


@pytest.mark.parametrize(("dtype", "fits"), [("i8", 2**62), ("f32", 2**61 - 2), ("f64", 2**60 - 2)])
def test_a_span_whose_bytes_pass_63_bits_is_refused(
    probe_bundle, driver, evaluator, tmp_path, dtype, fits
):
    crafter, rule = Crafter(probe_bundle), TensorRule("x", dtype, False, 1, True, (2,), ("step",))
    plan = crafter.plan(signature([rule], dims=[Dim("step", 64, -(2**63) + 1, 2**63 - 1, 1)]))
    kernel = runtime.load(write_bundle(tmp_path, crafter.part([plan])), evaluator=evaluator)["k"]
    for sign in (1, -1):
        assert twice(driver, kernel, raw(dtype, 2, strides=(sign * (fits - 1),)), stream=0)
        with pytest.raises(runtime.CallError, match="x: expected a span of at most"):
            kernel(raw(dtype, 2, strides=(sign * (2 * fits - 1),)), stream=0)
