"""Assumed clusters, workspaces, im2col descriptors and packed dtypes, in both evaluators."""

import json
import struct

import pytest

import runtime
from runtime._formats import schema
from runtime._formats.plan import read_plan
from tests.support.arrays import raw
from tests.support.calls import twice
from tests.support.commands import run_runtime
from tests.support.recording_driver import Gpu
from tests.support.stored import stored_variants


@pytest.mark.parametrize("pairs", [65, 66])
def test_a_gpu_gets_the_variant_that_assumed_its_clusters(probes, driver, pairs):
    driver.reset(Gpu(sm_count=2 * pairs + 2))  # The recording driver holds two SMs back.
    (launch,) = twice(driver, probes["assumed_clusters"], raw("i32", 2), stream=0)
    assert launch.grid == (2 * pairs, 1, 1)


def test_a_context_with_other_clusters_launches_nothing(probes, driver):
    kernel, out = probes["assumed_clusters"], raw("i32", 2)
    twice(driver, kernel, out, stream=0)
    driver.use_green_context(0, 64)
    for _ in range(2):
        with pytest.raises(runtime.CallError, match=r"clusters\(2\) = 6., and this one has 31"):
            kernel(out, stream=0)
    assert not driver.launches()


def test_each_launch_has_a_workspace_of_its_own_in_stream_order(probes, driver):
    addresses = set()
    for stream in (5, 5, 6):
        probes["two_workspaces"](raw("i64", 2), 1.0, stream=stream)
        calls = [call for call in driver.calls() if "on" in call or "grid" in call]
        assert [call["call"] for call in calls] == [
            *("cuMemAllocAsync", "cuLaunchKernelEx", "cuMemFreeAsync") * 2
        ]
        for allocated, launch, freed in (calls[:3], calls[3:]):
            given = int.from_bytes(bytes.fromhex(launch["params"][-1]), "little")
            assert allocated["address"] == given == freed["address"]
            assert allocated["on"] == launch["stream"] == freed["on"] == stream
            assert allocated["bytes"] >= 128 * Gpu().sm_count  # a descriptor for each SM
            addresses.add(given)
    assert len(addresses) == 6


def test_a_failure_neither_launches_without_a_workspace_nor_leaks_one(probes, driver):
    def call():
        probes["two_workspaces"](raw("i64", 2), 1.0, stream=0)

    call()
    driver.calls()
    driver["allocation_status"] = 2
    with pytest.raises(runtime.DriverError, match=r"workspace's allocation.*OUT_OF_MEMORY"):
        call()
    assert not driver.launches()
    driver["allocation_status"], driver["launch_status"] = 0, 1
    with pytest.raises(runtime.DriverError, match="INVALID_VALUE"):
        call()
    names = driver.names()
    assert names.count("cuMemAllocAsync") == names.count("cuMemFreeAsync") == 1


@pytest.mark.parametrize("padding", [0, 2, -1])
def test_the_driver_gets_an_im2col_descriptors_arguments(probes, driver, padding):
    kernel, image, out = probes["encoded_im2col"], raw("f32", 2, 5, 6, 4), raw("f32", 64, 4)
    (launch,) = twice(driver, kernel, image, out, padding, stream=0)
    words = struct.unpack_from("<14Q8h", launch.params[0])
    assert (words[0], words[2:6], words[7:10]) == (image.address, (4, 6, 5, 2), (16, 96, 480))
    assert (words[11], words[12]) == (4 | 64 << 12, 0x1111)
    assert words[14:] == (-padding, -padding, 0, 0, -1, -1, 0, 0)
    (explained,) = kernel.explain(image, out, padding, device="sm_90").launches[0].tensor_maps
    assert (explained.lower_corner, explained.pixels) == ((-padding, -padding), 64)


@pytest.mark.parametrize("padding", [32769, -32768, -(2**31)])
def test_a_corner_beyond_16_bits_is_refused(probes, driver, padding):
    kernel, image, out = probes["encoded_im2col"], raw("f32", 2, 5, 6, 4), raw("f32", 64, 4)
    twice(driver, kernel, image, out, 1, stream=0)
    with pytest.raises(runtime.CallError, match=r"a corner|overflows"):
        kernel(image, out, padding, stream=0)
    assert not driver.launches()


@pytest.mark.parametrize(("dtype", "row"), [("i4", 32), ("f6e2m3", 48), ("f6e3m2", 48)])
def test_packed_tensors_count_elements_and_end_at_their_last_byte(probes, driver, dtype, row):
    kernel, packed = probes["packed_rows"], raw(dtype, 3, 64, strides=(128, 1))
    after = runtime.Tensor(packed.address + 5 * row, "u8", (3, row))
    (launch,) = twice(driver, kernel, packed, after, stream=0)
    assert struct.unpack("<Qi4xq", launch.params[0]) == (packed.address, 3, 128)
    with pytest.raises(runtime.CallError, match="share no memory"):
        kernel(packed, runtime.Tensor(after.address - 1, "u8", (3, row)), stream=0)
    with pytest.raises(runtime.CallError, match=f"a multiple of {32 if dtype == 'i4' else 64}"):
        kernel(raw(dtype, 3, 64, strides=(84, 1)), after, stream=0)


@pytest.mark.parametrize(
    ("name", "key", "value", "expected"),
    [
        ("two_workspaces", "workspace", {"param": 1, "size": 64}, "parameter has 8 bytes"),
        ("two_workspaces", "workspace", {"param": 99, "size": 64}, "parameter has 8 bytes"),
        ("encoded_im2col", "lower_corner", [0, 0, 0, 0], "one rank"),
        ("encoded_im2col", "upper_corner", [0, 60000], "a register below"),
    ],
)
def test_a_damaged_plan_is_refused(probe_bundle, name, key, value, expected):
    (variant,) = stored_variants(runtime.load(probe_bundle)[name])
    data = json.loads(schema.to_json(variant.plan))
    part = data["functions"][0] if key == "workspace" else data["host"]["maps"][0]["arguments"]
    part[key] = value
    with pytest.raises(schema.Malformed, match=expected):
        read_plan(data)


def test_inspect_shows_a_workspace_and_corners(probe_bundle):
    only = ("--only", "two_workspaces", "--only", "encoded_im2col")
    listing = run_runtime("inspect", probe_bundle, "--plan", *only).stdout
    assert "(8 bytes): a workspace of" in listing and "upper_corner" in listing
