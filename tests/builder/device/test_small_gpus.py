"""The default build serves all that it claims on a GPU with small clusters, or with none."""

import collections
import itertools
import json
import math

import pytest

import runtime
from tests.support.arrays import raw
from tests.support.commands import ROOT, run_builder
from tests.support.sampling import ROW_DTYPES, ROW_KERNELS, row_arguments

each_limit = pytest.mark.parametrize("most", [1, 2, 4, 8])
WIDTHS = [1, 8, 4096, 8200, 32_000, 50_257, 151_936, 262_144, 1 << 20, (1 << 20) + 8, 1 << 30]


@pytest.fixture(scope="module")
def bundle(sampled_bundle):
    return runtime.load(sampled_bundle)


def served(kernel, sm, most, *args, **kwargs):
    """Dispatch also holds the launch to the GPU's shared memory."""
    device = runtime.Device(f"sm_{sm}", sm_count=16, max_cluster=most)
    why = kernel.explain(*args, **kwargs, device=device)
    (launch,) = why.launches
    assert math.prod(launch.cluster or ()) <= most
    return why.variant.params, launch


@each_limit
@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.parametrize(
    ("sm", "built_for"), [(89, 80), (90, 90), (100, 100), (103, 100), (107, 100), (120, 120)]
)
def test_every_row_is_served(bundle, name, sm, built_for, most):
    for m, n in itertools.product((1, 100, 300), WIDTHS):
        if m * n <= 1 << 30:
            arguments = row_arguments(name, ROW_DTYPES[built_for], m, n)
            params, launch = served(bundle[name], sm, most, *arguments)
            if params["form"] == "one_block":
                assert launch.cluster is None and launch.shared_bytes == 0


@pytest.mark.parametrize("name", ROW_KERNELS)
def test_a_whole_hopper_never_gets_the_last_resort(bundle, name):
    for m, n in itertools.product((1, 300), WIDTHS[:-1]):
        params, _ = served(bundle[name], 90, 16, *row_arguments(name, ROW_DTYPES[90], m, n))
        assert params["form"] != "one_block"


def test_each_set_of_options_has_its_form_without_clusters():
    report = json.loads(run_builder("check", ROOT / "specs", "--json").stdout)
    last_resorts = {"form": "one_block", "clustered": False, "cluster": 1}
    speed_only = {"hidden", "width", "threads", "few_rows", *last_resorts}
    fits = collections.defaultdict(bool)
    for kernel in report["kernels"]:
        for variant in kernel["variants"]:
            params, target = variant["params"], variant["target"]
            never_clustered = target == "sm_80" or params.get("form") == "narrow"
            if params.keys() & last_resorts and not never_clustered and "tile" not in params:
                options = str({key: params[key] for key in params if key not in speed_only})
                fits[kernel["name"], target, options] |= any(
                    params.get(axis) == value for axis, value in last_resorts.items()
                )
    assert len({name for name, _, _ in fits}) == 8
    assert [key for key, found in fits.items() if not found] == []


@each_limit
def test_every_gemm_is_served_and_a_narrow_one_splits_k_as_far_as_fits(bundle, most):
    for m, n, k in itertools.product((1, 17, 64, 128, 129, 4096), (8, 896, 14336), (8, 7168)):
        operands = raw("f16", m, k), raw("f16", n, k), raw("f16", m, n)
        _, launch = served(bundle["gemm"], 90, most, *operands)
        if m <= 32 and (n, k) == (8, 7168):  # Two slabs of rows may be two tiles.
            assert math.prod(launch.grid) >= most and launch.cluster[1] * -(-m // 16) >= most
        a, out = raw("bf16", m, k), raw("bf16", m, n)
        for indices in (None, raw("i32", m)):
            groups = raw("bf16", 3, n, k), out, raw("i32", 3), indices
            served(bundle["grouped_gemm"], 90, most, a, *groups)
        if m <= 64:
            served(bundle["gemm_split_k"], 90, most, a, raw("bf16", n, k), out, raw("f32", 1 << 20))


@each_limit
@pytest.mark.parametrize("sm", [90, 100, 103, 120, 121])
def test_every_copy_is_served(bundle, sm, most):
    for dtype in ("bf16", "f16", "f32"):
        params, _ = served(bundle["tile_copy"], sm, most, raw(dtype, 70, 264), raw(dtype, 70, 264))
        assert params["cluster"] == (2 if most > 1 and sm < 120 else 1)


def test_a_b200_is_not_promised_a_hopper_gemm(bundle):
    operands = [raw("f16", 64, 64) for _ in range(3)]
    assert not bundle["gemm"].supports(*operands, device="sm_100")
    with pytest.raises(runtime.DeviceError, match=r"Hopper GEMM.*call another kernel"):
        bundle["gemm"].explain(*operands, device="sm_100")
