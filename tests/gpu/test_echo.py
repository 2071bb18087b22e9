"""The GPU receives every kind of argument unchanged, and runs what each host function asked for."""

import math
import struct

import pytest

import runtime
from tests.support.stored import stored_variants

torch = pytest.importorskip("torch")

from tests.gpu.support import captured, integers, poisoned, random  # noqa: E402

UNWRITTEN, NONE = -7, -1


def words(count=32):
    return torch.full((count,), UNWRITTEN, device="cuda", dtype=torch.int64)


def assert_echoed(out, expected):
    assert out.tolist() == expected + [UNWRITTEN] * (len(out) - len(expected))


def double_bits(value):
    return struct.unpack("<q", struct.pack("<d", value))[0]


def layout(tensor):
    return [tensor.data_ptr(), *tensor.shape, *tensor.stride()]


@pytest.mark.parametrize(
    "whole",
    [
        (True, -128, -32768, -(2**31), -(2**63), 255, 65535, 2**32 - 1, 2**64 - 1),
        (False, 127, 32767, 2**31 - 1, 2**31 + 1, 1, 2, 2**31 + 3, 2**40 + 4),
    ],
)
def test_scalars(probes, whole):
    out, reals = words(13), (0.333251953125, -1.5, 2.0**-140, math.pi)
    probes["echo_scalars"](out, *whole, *reals)
    signed = [int(n) - 2**64 * (n >= 2**63) for n in whole]
    assert_echoed(out, signed + [double_bits(real) for real in reals])


@pytest.mark.parametrize("extra", [None, 0, 19])
def test_tensors(probes, extra):
    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, device="cuda", dtype=dtype)

    compact = empty((5, 7, 22), (154, 22, 1), torch.float8_e4m3fn)
    strided = empty((11, 6, 7), (400, 1, 13), torch.bfloat16)
    packed = empty((11, 16), (16, 1), torch.uint8).view(torch.float4_e2m1fn_x2)
    wide = runtime.Tensor(0x7000_0000_1000, "u8", (2**31 + 9, 3), (2**20 + 48, 1))
    maybe = None if extra is None else empty((extra,), (1,), torch.int32)
    out = words()
    probes["echo_tensors"](out, compact, strided, wide, packed, maybe, 0xABCDEF_0008)
    assert_echoed(
        out,
        [
            *layout(compact),
            *layout(strided),
            *(wide.address, *wide.shape, *wide.strides),
            *(packed.data_ptr(), 11, 32, 32, 1),
            *([NONE] if maybe is None else layout(maybe)),
            *(0xABCDEF_0008, 55, 11),
        ],
    )


@pytest.mark.parametrize(("world", "biased", "mode"), [(1, False, "PLAIN"), (3, True, "FANCY")])
def test_lists_tuples_and_structs(probes, world, biased, mode):
    parts = [random(13, dtype=torch.float32) for _ in range(world)]
    bias = random(13, dtype=torch.float16) if biased else None
    second, table, out = integers(1, 2), integers(*range(6)), words()
    probes["echo_groups"].select(mode=mode)(out, parts, 2**33, second, bias=bias, table=table)
    assert_echoed(
        out,
        [
            *(word for part in parts for word in layout(part)),
            *(2**33, second.data_ptr()),
            *(layout(bias) if biased else [NONE]),
            *({"PLAIN": 11, "FANCY": 22}[mode], double_bits(1.5)),
            *(4, *layout(table), 3, 77, 41),
        ],
    )


def test_scalars_filled_from_the_device(probes):
    out = words(3)
    probes["echo_device"](out, random(16, dtype=torch.float32))
    sms, clusters, scale = out.tolist()
    assert sms == torch.cuda.get_device_properties(0).multi_processor_count
    assert sms // 2 - 8 <= clusters <= sms // 2
    assert scale == double_bits(0.25)


@pytest.mark.parametrize("n", [1, 2, 7, 8, 100, 103, 1026, 2**31 - 1])
def test_branches_and_loops(probes, n):
    out = integers(0, 0, 0, 0)
    probes["control"](out, n, 3)
    launches = n % 4
    chosen = -1 if n % 2 else n // 3
    assert out.tolist() == [(n - 1).bit_length(), chosen, launches * (launches + 1) // 2, n > 100]


def test_a_refused_call_launches_nothing(probes):
    out = integers(0, 0, 0, 0)
    with pytest.raises(runtime.CallError, match="divides by zero"):
        probes["control"](out, 8, 0)
    with pytest.raises(runtime.CallError, match="n is unlucky"):
        probes["asserting"](out[:1], 13)
    assert out.tolist() == [0, 0, 0, 0]
    probes["asserting"](out[:1], 12)
    assert out[0] == 13


def test_float_arithmetic_and_the_callers_stream_in_place_of_the_null_one(probes):
    out = poisoned(4, dtype=torch.float32)
    graph = captured(lambda: probes["floats"](out, 6.25, 4))
    assert out.isnan().all()
    graph.replay()
    assert out.tolist() == pytest.approx([-7.75 / 4, math.log2(6.25), 2.5, 18], rel=1e-7)


@pytest.mark.parametrize("sizes", [(6, 5, 96, 2, 1000), (16, 1, 1024, 16, 0), (1, 1, 1, 1, 232448)])
def test_run_time_grid_block_cluster_and_shared_memory(probes, sizes):
    out = integers(0, 0, 0, 0, 0)
    probes["geometry"](out, *sizes)
    assert tuple(out.tolist()) == sizes


@pytest.mark.parametrize(
    "wrong", [{"y": 65536}, {"threads": 1025}, {"shared": 232449}, {"cluster": 3}]
)
def test_launches_past_the_devices_limits_are_refused(probes, wrong):
    with pytest.raises(runtime.CallError, match=r"grid|block|shared memory"):
        probes["geometry"](integers(0, 0, 0, 0, 0), 4, **wrong)


def test_a_cooperative_launch_must_fit(probes):
    out, sms = integers(0), torch.cuda.get_device_properties(0).multi_processor_count
    probes["cooperative"](out, 4 * sms)
    assert out.item() == 4 * sms
    with pytest.raises(runtime.DriverError, match="COOPERATIVE_LAUNCH_TOO_LARGE") as caught:
        probes["cooperative"](out, 100 * sms)
    assert not caught.value.sticky


def test_a_descriptor_that_the_driver_encodes(probes):
    src, out = random(50, 24, dtype=torch.float32)[:, :20], poisoned(8, 16, dtype=torch.float32)
    probes["encoded_tma"](src, out, 11)
    assert torch.equal(out, src[11:19, :16])
    one_row = src[3].as_strided((1, 20), (1, 1))
    captured(lambda: probes["encoded_tma"](one_row, out)).replay()
    assert torch.equal(out[0], src[3, :16]) and not out[1:].any()
    with pytest.raises(runtime.CallError, match="multiples of 16 bytes"):
        probes["encoded_tma"](random(50, 21, dtype=torch.float32), out)


def test_the_recorded_resources_are_the_drivers(probe_bundle, shipped_bundle):
    from runtime._cuda.contexts import find_context

    context = find_context(0)
    keys = context.cuda.api.CUfunction_attribute
    for path in (probe_bundle, shipped_bundle):
        for kernel in runtime.load(path).values():
            variant = stored_variants(kernel)[0]
            for function, handle in zip(variant.plan.functions, context.load(variant), strict=True):
                actual = [
                    context.cuda.call(
                        "cuFuncGetAttribute", getattr(keys, f"CU_FUNC_ATTRIBUTE_{name}"), handle
                    )
                    for name in ("NUM_REGS", "LOCAL_SIZE_BYTES", "SHARED_SIZE_BYTES")
                ]
                assert actual == [
                    function.registers,
                    function.local_bytes,
                    function.static_shared_bytes,
                ]
