"""What the compiler makes of sizes, seeds, dividers and descriptors, in both evaluators."""

import struct

import pytest

import runtime
from runtime._formats.operations import signed
from tests.support.arrays import raw
from tests.support.calls import twice


def words(driver, kernel, *arguments):
    (launch,) = twice(driver, kernel, raw("i64", 3), *arguments, stream=0)
    return [struct.unpack("<q", param)[0] for param in launch.params[1:]]


@pytest.mark.parametrize("shape", [(32768, 131072), (40000, 128256), (2**21, 1024)])
def test_a_large_tensor_gets_its_whole_grid_or_none(probes, driver, shape):
    narrow, wide = (probes["clear"].select(wide=wide) for wide in (False, True))
    (launch,) = twice(driver, narrow, raw("i8", 2**21 - 1, 1024), stream=0)
    assert launch.grid == (2**21 - 1, 1, 1)
    with pytest.raises(runtime.CallError, match=r"`m \* n` overflows 32 bits.* grid.* as Int64"):
        narrow(raw("i8", *shape), stream=0)
    assert driver.launches() == []
    (launch,) = twice(driver, wide, raw("i8", *shape), stream=0)
    assert launch.grid == (shape[0] * shape[1] // 1024, 1, 1)


@pytest.mark.parametrize(
    ("scalars", "formula"),
    [
        ((65536, 32768, 0), r"rows \* columns"),
        ((2**31 - 1, 1, 0), r"rows \+ 127"),
        ((1, 1, 2**31), "total"),
    ],
)
def test_counts_reach_the_kernel_whole(probes, driver, scalars, formula):
    assert words(driver, probes["counts"], 65535, -32768, -5) == [65535 * -32768, 512, -5]
    with pytest.raises(runtime.CallError, match=f"`{formula}` overflows 32 bits"):
        probes["counts"](raw("i64", 3), *scalars, stream=0)


@pytest.mark.parametrize("seed", [7, 2**63, 2**64 - 1])
def test_seeds_wrap(probes, driver, seed):
    salt, n = 2**31 - 9, 1000
    assert words(driver, probes["seeds"], seed, salt, raw("i8", n)) == [
        signed(seed * 6364136223846793005 + n),
        signed(salt * 1664525 + n, 32),
        n * 2654435761 % 2**32,
    ]


@pytest.mark.parametrize("seed", [0, 13, 2**63 + 5])
def test_when_sees_all_of_a_u64(probes, seed):
    with pytest.raises(runtime.CallError, match=r"when: seed > 0|at least 1"):
        probes["seeds"].explain(raw("i64", 3), seed, 0, raw("i8", 1), device="sm_90")


def test_a_fast_divider_takes_every_divisor_that_did_not_wrap(probes, driver):
    def call(m, n):
        x = raw("i8", m, n, strides=(0, 0))
        return twice(driver, probes["divider"], raw("i32", 2), 5, x, stream=0)

    for divisor in {max(2**power + step, 1) for power in range(31) for step in (-1, 0, 1)}:
        assert struct.pack("<i", divisor) in call(divisor, 1)[0].params[-1]
    with pytest.raises(runtime.CallError, match=r"`m \* n` overflows 32 bits"):
        call(65536, 65537)


@pytest.mark.parametrize(("dtype", "size"), [("bf16", 2), ("f32", 4)])
def test_an_inline_descriptor_holds_strides_below_2_to_the_40_bytes(shipped, driver, dtype, size):
    def call(stride_bytes):
        src = runtime.Tensor(1 << 20, dtype, (2, 64), (stride_bytes // size, 1))
        return twice(driver, shipped["tile_copy"], src, raw(dtype, 2, 64), stream=0)

    (launch,) = call(2**40 - 16)
    assert launch.params[0][12:16] == b"\xff" * 4
    with pytest.raises(
        runtime.CallError, match=r"TMA .*src.strides\[0\].* 2\*\*40.* Split the call"
    ):
        call(2**40)
    assert driver.launches() == []


def test_so_does_one_that_the_driver_encodes(probes):
    def explain(stride):
        src = runtime.Tensor(1 << 20, "f32", (2, 64), (stride, 1))
        return probes["far_rows"].explain(src, raw("f32", 8, 16), device="sm_90")

    assert len(explain(2**38 - 4).launches) == 1
    with pytest.raises(runtime.CallError, match=r"TMA .*src.strides\[0\] = 274877906944"):
        explain(2**38)
