"""Small GPUs, slices of large ones, and old drivers."""

import pytest

import runtime
from runtime._formats.plan import CLUSTER, Program
from tests.support.arrays import raw
from tests.support.calls import twice
from tests.support.commands import run_script
from tests.support.crafted import STOP, Crafter, signature, site, write_bundle
from tests.support.simulated_gpu import compile_simulator


@pytest.fixture
def clustered(probe_bundle, evaluator, tmp_path):
    """A kernel whose variants have clusters of 16, 8, 3 and 1, for three families."""
    crafter, plans = Crafter(probe_bundle), []
    for size in (16, 8, 3, 1):
        launch = site(0, 0)._replace(grid=(1, 0, 0), attributes=((CLUSTER, 1, 0, 0),))
        program = Program(2, (1, size), (("launch", "", 0), STOP), (), (launch,), ())
        plans.append(crafter.plan(signature(), program))
    parts = (crafter.part(plans, target=target) for target in ("sm_90a", "sm_110a", "sm_120f"))
    folder = write_bundle(tmp_path, *parts)
    return lambda: runtime.load(folder, evaluator=evaluator)["k"]


@pytest.mark.parametrize(("limit", "size"), [(16, 16), (15, 8), (8, 8), (4, 3), (2, 1), (1, 1)])
@pytest.mark.parametrize("told_by", ["the driver", "the environment"])
def test_dispatch_passes_over_clusters_that_do_not_fit(
    clustered, driver, monkeypatch, limit, size, told_by
):
    if told_by == "the driver":
        driver["largest_cluster"] = limit
    else:
        monkeypatch.setenv("CUBINET_MAX_CLUSTER", str(limit))
    assert [launch.grid for launch in twice(driver, clustered(), stream=0)] == [(size, 1, 1)]
    described = runtime.Device("sm_90", max_cluster=limit)
    assert clustered().explain(device=described).launches[0].grid == (size, 1, 1)


def test_a_cluster_needs_as_many_sms_in_its_context(clustered, driver):
    driver.use_green_context(0, 8)
    assert twice(driver, clustered(), stream=0)[0].grid == (3, 1, 1)


@pytest.mark.parametrize(("target", "size"), [("sm_90", 16), ("sm_110", 8), ("sm_120", 8)])
def test_a_described_gpu_has_its_familys_limit(clustered, target, size):
    assert clustered().explain(device=target).launches[0].grid == (size, 1, 1)


def test_supports_is_false_where_no_cluster_fits(probes, driver):
    driver["largest_cluster"] = 8
    for _ in range(2):
        assert probes["geometry"].supports(raw("i32", 5), 16, cluster=8)
        assert not probes["geometry"].supports(raw("i32", 5), 16, cluster=16)
    with pytest.raises(runtime.CallError, match=r"cluster: expected at most 8 blocks.*got 16"):
        probes["geometry"](raw("i32", 5), 16, cluster=16, stream=0)


@pytest.mark.parametrize("text", ["0", "17", "eight"])
def test_a_bad_cluster_limit_is_named(probe_bundle, monkeypatch, text):
    monkeypatch.setenv("CUBINET_MAX_CLUSTER", text)
    with pytest.raises(runtime.Error, match="CUBINET_MAX_CLUSTER: expected 1 to 16"):
        runtime.load(probe_bundle)


ON_AN_OLD_DRIVER = """
    import sys
    from tests.support import simulated_gpu
    gpu = simulated_gpu.install(sys.argv[1])
    gpu.driver["driver_version"] = int(sys.argv[3])
    import runtime, runtime.tuning
    from tests.support.arrays import ArrayInterface
    bundle = runtime.load(sys.argv[2])
    bundle.preload()
    args = {name: gpu.tensor([1, 2]) for name in ("x", "total", "out")}
    (result,) = runtime.tuning.tune(bundle["accumulate"], [args], "tuning.json")
    gpu.live[5] = gpu.live[6] = "stream"
    gpu.executed.clear()
    source = ArrayInterface(1 << 40, "<i4", (2,), stream=6)
    for src in (source, gpu.tensor([1, 2], "i32")):
        bundle["late_copy"](src, gpu.tensor([0, 0], "i32"), stream=5)
    print(result.winner.params["manner"], *(launch.pdl for launch in gpu.executed))
"""


@pytest.mark.parametrize("version", [12000, 12020, 12030, 12040, 12080, 13000])
def test_each_driver_that_is_claimed_loads_tunes_and_launches(probe_bundle, tmp_path, version):
    """Before 12.3, a graph cannot hold PDL's edges."""
    simulator = compile_simulator(tmp_path)
    output = run_script(ON_AN_OLD_DRIVER, simulator, probe_bundle, version, cwd=tmp_path).stdout
    assert output.split() == ["quick", *[str(version >= 12030)] * 2]


def test_an_older_driver_is_refused(probe_bundle, tmp_path):
    simulator = compile_simulator(tmp_path)
    result = run_script(ON_AN_OLD_DRIVER, simulator, probe_bundle, 11080, cwd=tmp_path, status=1)
    assert "supports CUDA 11.8; expected 12.0 or later" in result.stderr
