"""The launches that the cost model of `gemm` and `gemm_swiglu` plans, on described GPUs."""

import math
import random

import pytest
import yaml

import runtime
from tests.gpu.gemms import FOLDED
from tests.support.arrays import raw
from tests.support.commands import ROOT, run_python

H100 = runtime.Device("sm_90", sm_count=132, active_clusters={3: 39, 4: 30, 6: 17, 8: 15, 16: 7})
DEVICES = [H100, runtime.Device("sm_90", sm_count=114), runtime.Device("sm_90", sm_count=8)]
DEVICES += [runtime.Device("sm_90", sm_count=16, max_cluster=most) for most in (1, 2, 3, 8)]
HALF_SM = 113 << 10


@pytest.fixture(scope="module")
def bundle(sampled_bundle):
    return runtime.load(sampled_bundle)


def planned(bundle, m, n, k, device=H100, result="f16", early=False):
    """`n` counts the rows of the weights. Dispatch also holds the launch to the GPU's limits."""
    out = raw("f16", m, n // 2) if result == "gated" else raw(result, m, n)
    a, b = raw("f16", m, k, offset=1 << 48), raw("f16", n, k, offset=2 << 48)
    kernel = bundle["gemm_swiglu" if result == "gated" else "gemm"].select(early_weight=early)
    (launch,) = kernel.explain(a, b, out, device=device).launches
    return launch


def results_of_one_tile_each(launch):
    rows, columns = (math.prod(tensor_map.box[1:]) for tensor_map in launch.tensor_maps[:2])
    return launch.grid[2] * rows * columns * launch.grid[0] ** 2


@pytest.mark.parametrize(
    ("result", "early"), [("f16", False), ("f32", False), ("gated", False), ("gated", True)]
)
def test_any_size_gets_a_launch_that_fits_and_splits_k_with_one_tile_each(bundle, result, early):
    draw, splits = random.Random(result), set()
    for _ in range(150):
        m, n, k = (unit * int(2 ** draw.uniform(0, 12)) for unit in (1, 16, 8))
        device = draw.choice(DEVICES)
        launch = planned(bundle, m, n, k, device, result, early)
        parts, note = launch.grid[1], (m, n, k, device.sm_count)
        assert launch.cluster == (launch.grid[0], parts, 1)
        assert parts <= -(-k // 64), note
        assert parts == 1 or results_of_one_tile_each(launch) >= m * n, note
        blocks_per_sm = 2 if launch.shared_bytes <= HALF_SM else 1
        assert math.prod(launch.grid) <= blocks_per_sm * device.sm_count, note
        splits.add(parts)
    assert splits == {1, 2, 3, 4, 8}


@pytest.mark.parametrize("sizes", [(2**30, 8, 8), (1, 65535 * 64, 8), (2**20, 2**20, 2**24)])
def test_the_largest_sizes_do_not_overflow_it(bundle, sizes):
    assert math.prod(planned(bundle, *sizes).grid) >= 120


def test_the_builder_proves_that_its_times_fit_and_so_adds_no_checks(sampled_bundle):
    plans = [path.read_text() for path in (sampled_bundle / "plans").iterdir()]
    of_gemms = [plan for plan in plans if "of_16" in plan]
    assert of_gemms and not any("overflows 64 bits" in plan for plan in of_gemms)


@pytest.mark.parametrize("sm_count", [78, 114, 132])
@pytest.mark.parametrize("sizes", [(384, 6144, 4096), (1000, 4608, 3584), (4096, 4096, 4096)])
def test_it_fills_the_gpu_that_serves(bundle, sizes, sm_count):
    launch = planned(bundle, *sizes, runtime.Device("sm_90", sm_count=sm_count))
    assert 0.8 * sm_count <= math.prod(launch.grid) <= sm_count


@pytest.mark.parametrize(("m", "n", "k"), FOLDED)
def test_only_the_weights_are_folded(bundle, m, n, k):
    def sides(*sizes, result="f16"):
        launch = planned(bundle, *sizes, result=result)
        return [math.prod(tensor_map.box[1:]) for tensor_map in launch.tensor_maps[:2]]

    for result in ("f32", "gated"):  # These have the weights on the rigid side.
        assert sides(m, n, k, result=result)[1] == 256
    rows, columns = sides(n, -(-m // 8) * 8, k)
    assert rows < 256 or columns in (64, 128)  # The 256 are not on the rigid side.


@pytest.mark.parametrize("m", [1, 96, 256])
def test_a_router_splits_its_long_k(bundle, m):
    assert planned(bundle, m, 256, 7168).grid[1] >= 4


@pytest.mark.parametrize("m", [192, 321, 384])
def test_small_tiles_share_by_multicast_over_a_long_k(bundle, m):
    assert planned(bundle, m, 2560, 10240).cluster[0] > 1


@pytest.mark.parametrize("m", [1, 16, 32])
def test_small_tiles_leave_half_of_an_sm_unless_a_block_has_several(bundle, m):
    assert planned(bundle, m, 2048, 8192, result="gated").shared_bytes <= HALF_SM
    several = [planned(bundle, m, n, 4096, result="gated") for n in range(16_960, 20_000, 320)]
    small = [launch for launch in several if launch.block[0] < 256]  # of one warpgroup
    assert small and all(launch.shared_bytes > HALF_SM for launch in small)


@pytest.mark.parametrize("m", [1, 64])
@pytest.mark.parametrize(
    ("n", "k", "blocks", "whole"),
    [
        (6144, 4096, 96, True),
        (2048, 8192, 96, True),
        (256, 32768, 32, True),
        (12288, 2048, 192, False),
        (24576, 4096, 264, False),
    ],
)
def test_large_early_weights_take_whole_sms_unless_the_blocks_outnumber_them(
    bundle, m, n, k, blocks, whole
):
    launch = planned(bundle, m, n, k, result="gated", early=True)
    assert (math.prod(launch.grid), launch.shared_bytes > HALF_SM) == (blocks, whole)


@pytest.mark.parametrize("m", [1, 16, 17, 32])
def test_few_rows_get_no_more_blocks_than_there_are_sms(bundle, m):
    for n in range(64, 40_000, 448):
        assert math.prod(planned(bundle, m, n, 3584).grid) <= H100.sm_count


def test_a_result_that_is_left_out_has_the_operands_dtype_unless_f32_is_selected(bundle):
    operands = raw("f16", 5, 64), raw("f16", 72, 64)
    for kernel, wanted in [(bundle["gemm"], False), (bundle["gemm"].select(f32_out=True), True)]:
        assert kernel.explain(*operands, device=H100).variant.params["f32_out"] is wanted


@pytest.mark.parametrize("name", ["gemm", "gemm_swiglu"])
def test_a_spec_counts_the_clusters_of_the_sizes_that_the_model_has(name):
    code = "from flexible.shapes import CLUSTER_SIZES; print(*CLUSTER_SIZES)"
    sizes = run_python("-c", f"import sys; sys.path.append('specs/gemm'); {code}", cwd=ROOT)
    spec = yaml.safe_load((ROOT / f"specs/gemm/{name}.yaml").read_text())
    assert [field["value"] for field in spec["args"]["resident"]["tuple"].values()] == [
        "sm_count" if size == "1" else f"active_clusters({size})" for size in sizes.stdout.split()
    ]
