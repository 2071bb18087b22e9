"""Processes, threads, contexts and devices, under the recording driver."""

import concurrent.futures
import gc
import math
import os
import shutil
import struct
import tempfile
import textwrap
import threading
import time

import pytest

import runtime
from runtime._cuda import driver as _driver
from runtime._formats.signature import ScalarRule
from runtime._formats.targets import find_target
from runtime._formats.tuning_table import Winner, encode_table
from tests.support.arrays import ArrayInterface, raw
from tests.support.commands import run_script
from tests.support.crafted import Crafter, signature, tag_of, write_bundle
from tests.support.recording_driver import Gpu

CHILD = """
import os, sys
import runtime
from tests.support.arrays import raw
from tests.support.recording_driver import RecordingDriver
driver, bundle = RecordingDriver(), runtime.load(sys.argv[1], evaluator=sys.argv[2])
def launch():
    bundle["control"](raw("i32", 4), 1, stream=0)
"""


@pytest.fixture
def in_child(probe_bundle, evaluator, driver_env):
    def run(script):
        source = CHILD + textwrap.dedent(script)
        return run_script(source, probe_bundle, evaluator, env=driver_env).stdout

    return run


def pair(device=None):
    return raw("f32", 8, 8, device=device), raw("f32", 8, 8, device=device)


def test_importing_and_opening_touch_no_driver_and_no_compiler(shipped_bundle, tmp_path):
    for name in ("cutlass", "yaml", "tvm_ffi", "torch", "builder"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the runtime imported me')")
    script = """
        import sys
        sys.path.insert(0, sys.argv[2])
        import runtime
        x, weight = runtime.Tensor(256, "f16", (1, 4096)), runtime.Tensor(65536, "f16", (4096,))
        runtime.load(sys.argv[1])["rmsnorm"].explain(x, weight, x, device="sm_90")
        print("cuda.bindings.driver" in sys.modules, "libcuda" in open("/proc/self/maps").read())
    """
    assert run_script(script, shipped_bundle, tmp_path).stdout == "False False\n"


def test_a_first_launch_imports_only_what_it_needs(in_child):
    loaded = in_child("launch(); print(*(name.split('.')[-1] for name in sys.modules))").split()
    unused = {"miss", "streams", "recorder", "call_file", "wheels", "tuning_table", "loading"}
    assert "lowering" in loaded and not unused.intersection(loaded)


def test_a_fork_works_before_a_load_and_is_refused_after(in_child):
    output = in_child("""
        def forked():
            sys.stdout.flush()
            if not os.fork():
                try:
                    launch()
                    print(len(driver.launches()))
                except runtime.DeviceError as error:
                    print(error, driver.calls())
                sys.stdout.flush()
                os._exit(0)
            os.wait()
        bundle["control"].variants
        forked()
        launch(), launch(), driver.calls()
        forked()
    """)
    before, after = output.splitlines()
    assert before == "3" and "was forked after CUDA had started" in after and after.endswith("[]")


def test_a_sticky_error_is_named_and_never_retried(in_child):
    output = in_child("""
        launch(), driver.calls()
        driver["launch_status"] = 700
        for _ in range(2):
            try:
                launch()
            except runtime.DriverError as error:
                print(error.code, error.sticky, "Restart the process" in str(error), driver.names())
    """)
    assert output == "700 True True ['failed launch']\n700 True True []\n"


def test_another_driver_error_says_how_far_the_call_got(probes, driver):
    driver["launch_status"], driver["launches_before_failure"] = 701, 2
    with pytest.raises(
        runtime.DriverError, match=r"control for sm_90a.*after 2 .*OUT_OF_RES"
    ) as caught:
        probes["control"](raw("i32", 4), 1, stream=0)
    assert (caught.value.code, caught.value.sticky, len(driver.launches())) == (701, False, 2)
    driver["launch_status"] = 0
    probes["control"](raw("i32", 4), 1, stream=0)
    assert len(driver.launches()) == 3


def test_it_runs_read_only_as_nobody_with_no_home_and_no_path(probe_bundle, evaluator, driver_env):
    script = """
        import cuda.bindings.driver, encodings.idna
        starts = "subprocess.Popen os.exec os.fork os.posix_spawn os.system os.mkdir".split()
        def audit(event, args):
            writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
            if writes or event in starts:
                print(event, args)
        sys.dont_write_bytecode = True
        sys.addaudithook(audit)
        os.environ.clear()
        cuda.bindings.driver.cuInit(0)
        if os.getuid() == 0:
            os.setgid(65534), os.setuid(65534)
        bundle.preload(), launch()
        print(len(driver.launches()))
    """
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(probe_bundle, f"{folder}/bundle")
        os.chmod(folder, 0o755)
        source = CHILD + textwrap.dedent(script)
        assert run_script(source, copy, evaluator, env=driver_env).stdout == "3\n"


def test_with_no_driver_the_error_says_so(probe_bundle, tmp_path):
    script = """
        import sys, runtime
        try:
            runtime.load(sys.argv[1]).preload()
        except runtime.DeviceError as error:
            print(error)
    """
    output = run_script(script, probe_bundle, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
    assert "Cannot load the CUDA driver" in output or "cuInit failed" in output


def test_a_thread_with_no_context_gets_the_tensors_device_and_is_left_as_it_was(shipped, driver):
    driver.reset(Gpu(), Gpu())
    for tensors in (pair(1), [runtime.Tensor(t.address, t.dtype, t.shape) for t in pair(1)]):
        for _ in range(2):
            shipped["tile_copy"](*tensors, stream=0)
            assert driver.current_context() is None
    calls = driver.calls()
    assert {call["device"] for call in calls if "device" in call} == {1}
    assert [call["call"] for call in calls].count("cuLaunchKernelEx") == 4


def test_modules_are_kept_for_each_context_and_device(shipped, driver):
    driver.reset(Gpu(), Gpu(10, 0))
    context = driver.use_device(0)
    for device in (0, 1, 0, 1, 1, None):
        shipped["tile_copy"](*pair(device), stream=0)
        assert driver.current_context() == context
    calls = driver.calls()
    loads = [(call["device"], call["sm"]) for call in calls if call["call"] == "cuModuleLoadData"]
    assert loads == [(0, 90), (1, 100)]
    assert [c["device"] for c in calls if c["call"] == "cuLaunchKernelEx"] == [0, 1, 0, 1, 1, 0]
    with pytest.raises(runtime.DeviceError, match="no device cuda:2; this process sees 2"):
        shipped["tile_copy"](*pair(2), stream=0)


@pytest.mark.parametrize("current", [False, True])
def test_a_device_reset_loads_the_module_again(shipped, driver, current):
    for _ in range(2):
        driver.reset()
        if current:
            driver.use_device(0)
        for _ in range(2):
            shipped["tile_copy"](*pair(0), stream=0)
        names = driver.names()
        assert (names.count("cuModuleLoadData"), names.count("cuLaunchKernelEx")) == (1, 2)


def test_a_green_context_is_kept_and_gives_its_own_sm_count(probes, driver):
    for sm_count in (16, 40):
        context = driver.use_green_context(0, sm_count)
        for _ in range(2):
            probes["echo_device"](raw("i64", 3, device=0), raw("f32", 4), stream=0)
        expected = struct.pack("<iif", sm_count, sm_count // 2 - 1, 0.5)
        assert [b"".join(launch.params[1:]) for launch in driver.launches()] == [expected] * 2
        assert driver.current_context() == context


def test_sixteen_threads_load_a_cold_kernel_once_and_never_mix_arguments(probes, driver):
    driver["load_microseconds"], start = 50_000, threading.Barrier(16)
    calls = 625 if probes.evaluator == "native" else 25

    def work(thread):
        out = runtime.Tensor(4096 * thread, "i32", (1,))
        start.wait(60)
        for index in range(calls):
            probes["cooperative"](out, thread * 1000 + index, stream=thread)

    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(1, 17)))
    recorded = driver.calls()
    assert [call["call"] for call in recorded].count("cuModuleLoadData") == 1
    seen = [(c["stream"], c["params"][0], c["grid"][0]) for c in recorded if "grid" in c]
    assert sorted(seen) == [
        (thread, struct.pack("<Q", 4096 * thread).hex(), thread * 1000 + index)
        for thread in range(1, 17)
        for index in range(calls)
    ]


def test_a_launch_that_blocks_lets_other_threads_run(shipped, driver):
    shipped["tile_copy"](*pair(), stream=0)
    driver["launch_blocks"] = 1
    thread = threading.Thread(target=lambda: shipped["tile_copy"](*pair(), stream=0))
    thread.start()
    while thread.is_alive() and not driver["launches_blocked"]:
        time.sleep(0.001)
    launched_meanwhile = len(driver.launches())
    driver["launch_blocks"] = 0
    thread.join()
    assert (launched_meanwhile, len(driver.launches())) == (1, 1)


def test_after_preload_nothing_is_loaded_or_read(shipped_bundle, evaluator, driver, tmp_path):
    folder = shutil.copytree(shipped_bundle, tmp_path / "bundle")
    bundle = runtime.load(folder, evaluator=evaluator)
    bundle.preload()
    shutil.rmtree(folder)
    assert {call["sm"] for call in driver.calls() if "sm" in call} == {90}
    bundle["tile_copy"](*pair(), stream=0)
    x = raw("f16", 3, 7168)
    bundle["rmsnorm"].select(threads=128)(x, raw("f16", 7168), x, stream=0)
    del bundle
    gc.collect()
    assert driver.names() == ["cuLaunchKernelEx"] * 2


def test_function_attributes_are_set_once_with_the_carveout_for_this_device(probes, driver):
    for _ in range(2):
        probes["cooperative"](raw("i32", 1), 1, stream=0)
    settings = [(c["key"], c["value"]) for c in driver.calls() if c["call"] == "cuFuncSetAttribute"]
    four_blocks = -(-100 * 4 * (20000 + 1024) // 233472)
    assert settings == [(8, 232448), (14, 1), (9, four_blocks)]


@pytest.mark.parametrize(
    ("gpu", "rows", "bit"), [(Gpu(), 8, 1), (Gpu(10, 0), 8, 0), (Gpu(10, 0), 4096, 1)]
)
def test_small_tensor_maps_are_mended_on_blackwell(probes, driver, gpu, rows, bit):
    driver.reset(gpu)
    for _ in range(2):
        probes["encoded_tma"](raw("f32", rows, 16), raw("f32", 8, 16), stream=0)
    words = [struct.unpack_from("<2Q", launch.params[0])[1] for launch in driver.launches()]
    assert [word >> 21 & 1 for word in words] == [bit, bit]


@pytest.mark.parametrize(
    ("target", "runs_on"),
    {
        "sm_80": [(8, 0), (8, 6), (8, 9)],
        "sm_89": [(8, 9)],
        "sm_90": [(9, 0)],
        "sm_90a": [(9, 0)],
        "sm_100": [(10, 0), (10, 3)],
        "sm_100f": [(10, 0), (10, 3)],
        "sm_100a": [(10, 0)],
        "sm_103f": [(10, 3)],
        "sm_120f": [(12, 0), (12, 1)],
        "sm_120a": [(12, 0)],
    }.items(),
)
def test_where_each_target_runs(target, runs_on):
    gpus = [(7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 0), (12, 1)]
    assert [gpu for gpu in gpus if find_target(target).runs_on(gpu)] == runs_on


@pytest.fixture
def crafted(probe_bundle, evaluator, tmp_path):
    """A kernel `k` whose launch tells which of the given parts it came from."""
    crafter, arguments = (
        Crafter(probe_bundle),
        signature(scalars=[ScalarRule("s", "i32", 0, None, None, 1)]),
    )

    def load(*parts):
        made = [
            crafter.part([crafter.plan(arguments, tag=i)], **part) for i, part in enumerate(parts)
        ]
        return runtime.load(write_bundle(tmp_path, *made), evaluator=evaluator)

    return load


@pytest.mark.parametrize(
    ("gpu", "winner"),
    [
        ((8, 6), "sm_80"),
        ((8, 9), "sm_89"),
        ((9, 0), "sm_90a"),
        ((10, 0), "sm_100a"),
        ((10, 3), "sm_100f"),
    ],
)
def test_the_most_specific_target_wins(crafted, driver, gpu, winner):
    targets = ["sm_80", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_100f", "sm_100a"]
    driver.reset(Gpu(*gpu))
    crafted(*({"target": target} for target in targets))["k"](stream=0)
    assert [targets[tag_of(launch)] for launch in driver.launches()] == [winner]


def test_a_wrong_gpu_is_refused_at_load(shipped, driver):
    driver.reset(Gpu(12, 1, name="GB10"))
    words = r"no cubin runs on GB10 \(sm_121\); the bundle has sm_90a, sm_100f"
    for attempt in (shipped.preload, lambda: shipped["tile_copy"](*pair(), stream=0)):
        with pytest.raises(runtime.DeviceError, match=words):
            attempt()
    with shipped.record(misses_only=True) as recorder, pytest.raises(runtime.DeviceError):
        shipped["tile_copy"](*pair(), stream=0)
    assert len(recorder.misses) == 1 and not shipped["tile_copy"].supports(*pair())
    assert "cuModuleLoadData" not in driver.names()


def test_preload_skips_a_kernel_built_only_for_other_gpus(crafted, driver):
    bundle = crafted({"name": "here"}, {"name": "elsewhere", "target": "sm_80"})
    bundle.preload()
    assert driver.names().count("cuModuleLoadData") == 1
    with pytest.raises(runtime.DeviceError, match="the bundle has sm_80"):
        bundle["elsewhere"].preload()


def test_too_old_a_driver_is_refused_at_load(crafted, driver, monkeypatch):
    monkeypatch.setattr(_driver.driver(), "version", 12080)
    with pytest.raises(runtime.DeviceError, match=r"sm_90a.*CUDA 13.*supports CUDA 12.8.*580"):
        crafted({"cuda": 13}).preload()
    assert "cuModuleLoadData" not in driver.names()


def test_a_fact_that_the_build_assumed_is_checked_at_load(crafted, driver):
    bundle = crafted({"assumes": {"sm_count": 132}})
    bundle["k"](stream=0)
    driver.reset(Gpu(sm_count=114))
    for attempt in (bundle.preload, lambda: bundle["k"](stream=0)):
        with pytest.raises(runtime.DeviceError, match=r"sm_count = 132, and .* has 114"):
            attempt()
    assert driver.launches() == []


def test_two_bundles_with_one_entry_name_keep_their_own_modules(probe_bundle, driver, tmp_path):
    crafter, empty = Crafter(probe_bundle), signature()
    for index in range(2):
        crafter.cubin += bytes(8)
        part = crafter.part([crafter.plan(empty)])
        runtime.load(write_bundle(tmp_path / str(index), part))["k"](stream=0)
    first, second = driver.launches()
    assert first.function == second.function and first.module != second.module


def test_arrays_that_name_no_device_are_found_by_their_address(shipped, driver):
    driver.reset(Gpu(8, 0), Gpu())
    first, second = ([ArrayInterface(t.address, "<f4", t.shape) for t in pair(n)] for n in (0, 1))
    assert shipped["tile_copy"].supports(*second)
    assert {call["device"] for call in driver.calls() if "device" in call} == {1}
    driver.use_device(0)
    shipped["tile_copy"](*second, stream=0)
    assert [launch.device for launch in driver.launches()] == [1]
    with pytest.raises(runtime.CallError, match="src on cuda:0, dst on cuda:1"):
        shipped["tile_copy"](first[0], second[1], stream=0)


def test_a_table_ranks_the_runners_up_and_bars_wrong_variants(
    probe_bundle, driver, evaluator, tmp_path
):
    crafter = Crafter(probe_bundle)
    takes = [
        signature(scalars=[ScalarRule("n", "i32", None, 0, most, 1)]) for most in (99, 30, 20, 10)
    ]
    folder = write_bundle(
        tmp_path, crafter.part([crafter.plan(s, tag=i) for i, s in enumerate(takes)])
    )
    hashes = [variant.hash for variant in runtime.load(folder)["k"].variants]
    times = dict(zip(hashes, (math.inf, 9.0, 5.0, 4.0), strict=True))
    (tmp_path / "table").write_bytes(
        encode_table([Winner("k", Gpu().name, hashes[3], {"n.value": 5}, times)])
    )
    kernel = runtime.load(folder, tuning=tmp_path / "table", evaluator=evaluator)["k"]
    for n in (5, 15, 25) * 2:
        kernel(n, stream=0)
    with pytest.raises(runtime.CallError, match=r"index=0.*gave a wrong result"):
        kernel(35, stream=0)
    assert list(map(tag_of, driver.launches())) == [3, 2, 1] * 2
