"""How tuning makes up calls, reads elements and judges outputs."""

import math
import struct

import pytest
import torch

import runtime
from runtime._dispatch.evaluation import evaluate
from runtime._dispatch.gpu import DescribedGpu
from runtime._tuner.agreement import Elements, Tolerance, Vote, difference
from runtime._tuner.elements import decode, gather, memory_order, random_block, span_bytes
from runtime._tuner.sizes import calls_at, features_of
from tests.support.commands import write_files
from tests.support.stored import stored_variants

NAN, INF = math.nan, math.inf
GPU = DescribedGpu(runtime.Device("sm_90", sm_count=132))
FLOATS = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "f8e8m0": torch.float8_e8m0fnu,
}


def outputs(values, dtype="f32"):
    return {"out": Elements(dtype, struct.pack(f"{len(values)}{dtype[0]}", *values))}


@pytest.mark.parametrize("dtype", FLOATS)
def test_elements_read_as_torch_reads_them(dtype):
    content = bytes(range(256)) + random_block(dtype, 0)
    wanted = torch.frombuffer(bytearray(content), dtype=FLOATS[dtype]).double()
    found = torch.tensor(decode(dtype, content), dtype=torch.float64)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    drawn = decode(dtype, random_block(dtype, 1))
    assert all(abs(value) <= 2 for value in drawn) and len(set(drawn)) > 3


@pytest.mark.parametrize(
    ("dtype", "codes", "values"),
    [
        ("i4", [7, 8, 15, 0, 1], [7, -8, -1, 0, 1]),
        ("f6e2m3", [1, 8, 31, 63, 12], [0.125, 1, 7.5, -7.5, 1.5]),
        ("f6e3m2", [1, 12, 31, 63, 14], [0.0625, 1, 28, -28, 1.5]),
    ],
)
def test_packed_elements_are_read_lowest_bits_first(dtype, codes, values):
    tensor = runtime.Tensor(256, dtype, (5,))
    packed = sum(code << place * int(dtype[1]) for place, code in enumerate(codes))
    assert (
        decode(dtype, gather(tensor, packed.to_bytes(span_bytes(tensor), "little"), [0])) == values
    )


def test_fp4_is_read_low_nibble_first():
    tensor = runtime.Tensor(256, "f4e2m1", (2, 2), (4, 1))
    assert span_bytes(tensor) == 3
    assert decode("f4e2m1", gather(tensor, b"\x71\xff\x9a", [0, 1])) == [0.5, 6, -1, -0.5]


@pytest.mark.parametrize(
    ("shape", "strides"), [((3, 4), (4, 1)), ((3, 4), (1, 8)), ((2, 1, 3), (16, 99, 2)), ((), ())]
)
def test_gaps_between_elements_are_not_compared(shape, strides):
    memory, tensor = torch.arange(64, dtype=torch.int16), runtime.Tensor(256, "i16", shape, strides)
    span, order = memory.numpy().tobytes()[: span_bytes(tensor)], memory_order(tensor)
    wanted = memory.as_strided(shape, strides).permute(order).flatten().tolist()
    assert list(decode("i16", gather(tensor, span, order))) == wanted


@pytest.mark.parametrize(
    ("got", "wanted", "agrees"),
    [
        ([1.00001, 0.00001], [1, 0], True),
        ([1.01], [1], False),
        ([NAN, 1.00001], [NAN, 1], True),
        ([NAN, 1], [1, 1], False),
        ([1, 1], [1, NAN], False),
        ([INF, 1.00001], [INF, 1], True),
        ([5], [INF], False),
        ([-1e30, 1, 1, 2], [-1e30, 1, 1, 1], False),
        ([1] * 4999 + [2], [1] * 5000, False),
    ],
)
def test_agreement(got, wanted, agrees):
    assert (difference(outputs(got), outputs(wanted), Tolerance()) == "") == agrees


def test_integers_have_no_relative_tolerance():
    got, wanted = outputs([1000], "i32"), outputs([1001], "i32")
    assert "expected 1001, got 1000" in difference(got, wanted, Tolerance(0.5, 0))
    assert difference(got, wanted, Tolerance(0, 1)) == ""


@pytest.mark.parametrize(
    ("results", "expected", "accepted", "rejected"),
    [
        ([[9, 1], [1, 1], [1, 1]], None, "bc", "a"),
        ([[NAN, 1], [1, 1]], None, "b", "a"),
        ([[9, 1], [1, 1]], None, "", ""),
        ([[NAN, 1], [NAN, 1], [1, 1]], None, "", ""),
        ([[NAN], [NAN]], None, "", ""),
        ([[NAN, 1], [NAN, 1]], None, "ab", ""),
        ([[9], [9], [1]], [1], "c", "ab"),
        ([[9], [9]], [1], "", "ab"),
    ],
)
def test_who_is_the_reference(results, expected, accepted, rejected):
    vote = Vote(Tolerance(), expected and outputs(expected))
    for name, values in zip("abc", results, strict=False):
        vote.add(name, outputs(values))
    verdict = vote.verdict()
    assert ("".join(verdict.accepted), "".join(verdict.rejected)) == (accepted, rejected)
    assert bool(verdict.problem) == (not accepted and not rejected)


def test_derived_extents_and_free_strides_are_filled_in(build_once, tmp_path):
    spec = """
        name: derived
        entry: kernel.py:host
        targets: sm_90a
        dims: {a: {}, b: {}, pitch: {multiple_of: 4}}
        args:
          x: {input: bf16, shape: [3, a + 1, b], strides: [_, 1, pitch]}
          out: {output: f32, shape: [a]}
    """
    kernel = """
        from cutlass import cute

        @cute.kernel
        def fill(out):
            out[0] = 1.0

        @cute.jit
        def host(x, out):
            fill(out).launch(grid=1, block=1)
    """
    bundle = build_once("derived", write_files(tmp_path, {"spec.yaml": spec, "kernel.py": kernel}))
    (variant,) = stored_variants(runtime.load(bundle)["derived"])
    calls = list(calls_at(variant, {"a": [2, 7], "b": [5]}, GPU))
    assert [call["x"].shape for call in calls] == [(3, 3, 5), (3, 8, 5)]
    assert calls[0]["x"].strides == (24, 1, 4)
    assert all(evaluate(variant, call, GPU) for call in calls)


def test_integer_scalars_need_a_value_and_count_as_sizes(probe_bundle):
    (variant,) = stored_variants(runtime.load(probe_bundle)["floats"])
    with pytest.raises(runtime.CallError, match="needs a value for n"):
        next(calls_at(variant, {}, GPU))
    (call,) = calls_at(variant, {"n": [6]}, GPU)
    assert (call["x"], features_of(variant.plan.signature, call)) == (1.0, {"n.value": 6})
