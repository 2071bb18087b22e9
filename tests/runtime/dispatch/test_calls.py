"""Calls to the shipped kernels, as the recording driver sees them under each evaluator."""

import copy
import pickle
import struct

import numpy
import pytest
import torch

import runtime
from tests.support.arrays import raw
from tests.support.calls import arguments, twice
from tests.support.commands import run_script


def test_the_native_evaluator_is_the_default(shipped_bundle, monkeypatch):
    assert runtime.evaluator() == runtime.load(shipped_bundle).evaluator == "native"
    monkeypatch.setenv("CUBINET_EVALUATOR", "python")
    assert runtime.evaluator() == runtime.load(shipped_bundle).evaluator == "python"
    with pytest.raises(runtime.Error, match="expected 'native' or 'python', got 'fast'"):
        runtime.load(shipped_bundle, evaluator="fast")


def test_a_bundle_is_a_mapping_of_kernels(shipped):
    assert {"rmsnorm", "tile_copy"} <= set(shipped) and "rmsnorm" in shipped
    assert shipped.get("other") is None
    with pytest.raises(runtime.Error, match="Did you mean 'rmsnorm'"):
        shipped["rms_norm"]


def test_a_launch_has_the_host_functions_geometry_and_parameters(shipped, driver):
    given = arguments(m=5, x=raw("bf16", 5, 4096, strides=(8192, 1)))
    (launch,) = twice(driver, shipped["rmsnorm"], **given)
    assert (launch.grid, launch.block, launch.stream) == ((5, 1, 1), (128, 1, 1), 5)
    assert launch.pdl and not launch.cluster and not launch.cooperative
    assert launch.params == [
        struct.pack("<Qi4xq", given["x"].address, 5, 8192),
        struct.pack("<Q", given["weight"].address),
        struct.pack("<Qi4xq", given["out"].address, 5, 4096),
        struct.pack("<f", 1e-6),
    ]


def test_explain_needs_no_driver_and_says_what_the_driver_gets(shipped, driver):
    src, dst = raw("f32", 130, 72), raw("f32", 130, 72)
    why = shipped["tile_copy"].explain(src, dst, device="sm_90")
    assert driver.calls() == []
    assert (why.variant.params, why.variant.target) == ({"dtype": "f32"}, "sm_90a")
    (planned,), (launch,) = why.launches, twice(driver, shipped["tile_copy"], src, dst, stream=0)
    assert (planned.grid, planned.cluster, planned.pdl) == ((6, 2, 1), (2, 1, 1), True)
    for part in ("grid", "block", "cluster", "shared_bytes", "pdl", "cooperative", "params"):
        assert getattr(planned, part) == getattr(launch, part)


def test_explain_shows_an_encoded_tensor_map_by_its_arguments(probes, driver):
    src, out = raw("f32", 50, 20, strides=(24, 1)), raw("f32", 8, 16)
    (launch,) = probes["encoded_tma"].explain(src, out, device="sm_90").launches
    (tensor_map,) = launch.tensor_maps
    assert (tensor_map.address, tensor_map.dims) == (src.address, (20, 50))
    assert (tensor_map.strides, tensor_map.box) == ((96,), (16, 8))


def test_explain_takes_a_description_for_plans_that_need_one(probes):
    given = raw("i64", 3), raw("f32", 16)
    with pytest.raises(runtime.CallError, match=r"runtime.Device\('sm_90', sm_count=...\)"):
        probes["echo_device"].explain(*given, device="sm_90")
    device = runtime.Device("sm_90", sm_count=114, active_clusters={2: 55})
    (launch,) = probes["echo_device"].explain(*given, device=device).launches
    assert b"".join(launch.params[1:]) == struct.pack("<iif", 114, 55, 0.25)


def test_arguments_choose_the_variant_and_select_narrows_it(shipped):
    rmsnorm, r = shipped["rmsnorm"], raw("f16", 8, 7168)
    given = arguments(hidden=7168, dtype="f16", residual=r, residual_out=r, device="sm_100")
    variant = rmsnorm.explain(**given).variant
    expected = {
        "dtype": "f16",
        "hidden": 7168,
        "fused": True,
        "early_weight": False,
        "threads": 256,
    }
    assert (variant.params, variant.target) == (expected, "sm_100f")
    narrowed = rmsnorm.select(threads=128).select(dtype=torch.float16, early_weight=True)
    assert narrowed.explain(**given).variant.params == expected | {
        "threads": 128,
        "early_weight": True,
    }
    assert len(narrowed.variants) == len(rmsnorm.variants) // 8
    assert rmsnorm.select(threads=128) is rmsnorm.select(threads=128)


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        ({"thread": 128}, "no axis 'thread'.*Did you mean 'threads'"),
        ({"threads": 64}, "expected threads to be one of 256, 128, got 64"),
    ],
)
def test_a_wrong_selection(shipped, axes, words):
    with pytest.raises(runtime.CallError, match=words):
        shipped["rmsnorm"].select(**axes)


def test_dispatch_never_guesses_what_to_compute(probes, driver):
    with pytest.raises(runtime.CallError, match=r"select\(waits=...\)"):
        probes["prompt_copy"](raw("i32", 4), raw("i32", 4), stream=0)
    assert driver.launches() == []


BAD_CALLS = [
    ({"x": raw("f32", 8, 4096)}, r"x.dtype: expected bf16, got f32"),
    ({"weight": raw("bf16", 1, 4096)}, r"weight: expected rank 1 .*got rank 2"),
    ({"out": raw("bf16", 9, 4096)}, r"out.shape\[0\]: expected m = 8 \(from x.shape\[0\]\), got 9"),
    (
        arguments(hidden=4000),
        r"(?s)expected 4096, got 4000.*add 4000 to `matrix.hidden` \(rmsnorm.yaml:7\)",
    ),
    ({"x": raw("bf16", 8, 4096, strides=(1, 8))}, r"x.strides\[1\]: expected 1, got 8"),
    (
        {"x": raw("bf16", 8, 4096, strides=(4100, 1))},
        r"x.strides\[0\]: expected a multiple of 8, got 4100",
    ),
    ({"x": raw("bf16", 8, 4096, strides=(-4096, 1))}, r"expected at least 0, got -4096"),
    (
        {"out": raw("bf16", 8, 4096, strides=(8, 1))},
        r"out: expected an output that does not overlap",
    ),
    ({"weight": raw("bf16", 4096, offset=2)}, r"weight: expected an address aligned to 16 bytes"),
    ({"x": runtime.Tensor(0, "bf16", (8, 4096))}, r"x: expected device memory, got a null address"),
    (arguments(m=2**31), r"expected m to be at most 2147483647, got 2147483648"),
    ({"residual": raw("bf16", 8, 4096)}, r"residual_out cannot be allocated, since that takes"),
    (
        {"residual": raw("bf16", 8, 4096), "options": {"allocate": False}},
        r"residual_out: expected a bf16 tensor, got nothing",
    ),
    ({"eps": 1e39}, r"eps: expected a number in the range of f32, got 1e\+39"),
    ({"eps": -1}, r"eps: expected at least 0.0, got -1.0"),
    ({"eps": "small"}, r"eps: expected a number, got str"),
    ({"eps": torch.tensor(1e-6)}, r"eps: expected a number, got Tensor"),
    ({"x": [1.0]}, r"x: expected a tensor, got list"),
    (
        {"x": torch.zeros(8, 4096, dtype=torch.bfloat16)},
        r"x: expected .* CUDA device, got one on the CPU",
    ),
    (
        {"x": numpy.zeros((8, 4096), numpy.float16)},
        r"x: expected .* CUDA device, got one on the CPU",
    ),
    ({"x": torch.zeros(8, device="meta")}, r"x: .* got a meta tensor"),
    ({"x": torch._subclasses.FakeTensorMode().from_tensor(torch.zeros(8))}, r"x: .* FakeTensor"),
    ({"x": torch.zeros(8).to_sparse()}, r"x: expected a dense CUDA tensor"),
    (
        {"x": raw("bf16", 8, 4096, device=0), "out": raw("bf16", 8, 4096, device=1)},
        r"x on cuda:0, out on cuda:1",
    ),
    ({"weight": None}, r"the input weight is missing"),
    ({"epsilon": 1e-5}, r"no argument 'epsilon'"),
    ({"stream": None}, r"Pass stream="),
    ({"stream": "main"}, r"stream: expected .*got 'main'"),
    ({"stream": -1}, r"stream: expected .*got -1"),
    ({"stream": True}, r"stream: expected .*got True"),
    ({"options": {"pld": False}}, r"options: expected a dict such as"),
    ({"device": "sm_90"}, r"device: expected an ordinal"),
]


@pytest.mark.parametrize(("changes", "words"), BAD_CALLS, ids=[words for _, words in BAD_CALLS])
def test_a_bad_call_is_explained_and_launches_nothing(shipped, driver, changes, words):
    rmsnorm = shipped["rmsnorm"]
    for _ in ("with no route", "with one"):
        with pytest.raises(runtime.CallError, match=words) as caught:
            rmsnorm(**arguments() | changes)
        assert str(caught.value).startswith("rmsnorm: ")
        assert not {"cuModuleLoadData", "cuLaunchKernelEx"} & set(driver.names())
        twice(driver, rmsnorm, **arguments())


def test_too_many_or_repeated_arguments(shipped, driver):
    src, dst = raw("f32", 8, 8), raw("f32", 8, 8)
    twice(driver, shipped["tile_copy"], src, dst, stream=0)
    for count in (3, 200):
        with pytest.raises(runtime.CallError, match=rf"at most 2 arguments, got {count}"):
            shipped["tile_copy"](*[src] * count, stream=0)
    with pytest.raises(runtime.CallError, match="src is given both by position and by name"):
        shipped["tile_copy"](src, dst, src=src, stream=0)


def test_when_names_itself_and_the_spec_line(shipped):
    with pytest.raises(runtime.CallError, match=r"(?s)`when: n \* .*got n = 7.*tile_copy.yaml:\d+"):
        shipped["tile_copy"](*(raw("f32", 2, 7, strides=(8, 1)) for _ in "ab"), stream=0)


def test_zero_sizes(shipped, probes, driver):
    nothing = runtime.Tensor(0, "bf16", (0, 4096))
    assert twice(driver, shipped["rmsnorm"], **arguments(x=nothing, out=nothing)) == []
    assert "cuModuleLoadData" not in driver.names()
    with pytest.raises(runtime.CallError, match="expected m = 8"):
        shipped["rmsnorm"](**arguments(out=nothing))
    with pytest.raises(runtime.CallError, match="needs `min: 0`"):
        probes["encoded_tma"](raw("f32", 0, 16), raw("f32", 8, 16), stream=0)
    assert twice(driver, probes["geometry"], raw("i32", 5), 0, stream=0) == []


def test_spans_past_2_to_the_31_need_large(shipped, probes, driver):
    (launch,) = twice(driver, shipped["rmsnorm"], **arguments(m=600_000))
    assert launch.grid == (600_000, 1, 1)
    with pytest.raises(
        runtime.CallError, match=r"src: expected a span of at most 2147483647.*large"
    ):
        probes["encoded_tma"](raw("f32", 2, 16, strides=(2**31, 1)), raw("f32", 8, 16), stream=0)


def test_the_stride_of_a_size_1_axis_is_ignored(shipped, driver):
    given = arguments(m=1)
    odd = runtime.Tensor(given["x"].address, "bf16", (1, 4096), (-3, 1))
    assert twice(driver, shipped["rmsnorm"], **given | {"x": odd}) == twice(
        driver, shipped["rmsnorm"], **given
    )


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"x": -1}, r"grid: .*got \(-1, 1, 1\)"),
        ({"x": 1, "y": 65536}, "grid: expected at most"),
        ({"x": 1, "threads": 1025}, "block: expected 1 to 1024"),
        ({"x": 3, "cluster": 2}, "cluster: .*divide the grid"),
        ({"x": 1, "shared": 232449}, "shared memory"),
        ({"x": 2**31}, r"x: expected at most 2147483647 \(i32\), got 2147483648"),
        ({"x": 1.0}, r"x: expected an integer"),
    ],
)
def test_launches_past_the_limits(probes, driver, sizes, words):
    twice(driver, probes["geometry"], raw("i32", 5), 1, stream=0)
    with pytest.raises(runtime.CallError, match=words):
        probes["geometry"](raw("i32", 5), **sizes, stream=0)
    assert driver.launches() == []


def test_a_refusal_late_in_a_plan_launches_nothing(probes, driver):
    assert len(twice(driver, probes["control"], raw("i32", 4), 103, stream=0)) == 6
    with pytest.raises(runtime.CallError, match="divides by zero"):
        probes["control"](raw("i32", 4), 8, 0, stream=0)
    assert driver.launches() == []


def test_three_ways_to_switch_pdl_off(shipped_bundle, evaluator, driver, monkeypatch):
    def pdl(load=None, **options):
        kernel = runtime.load(shipped_bundle, evaluator=evaluator, pdl=load)["rmsnorm"]
        (launch,) = twice(driver, kernel, **arguments(**options))
        assert kernel.explain(**arguments(**options)).launches[0].pdl == launch.pdl
        return launch.pdl

    assert pdl() and pdl(options={"pdl": True}) and pdl(options={})
    assert not pdl(load=False) and not pdl(options={"pdl": False})
    monkeypatch.setenv("CUBINET_PDL", "0")
    assert not pdl() and pdl(load=True)


def test_supports_answers_without_loading_or_launching(shipped, driver):
    rmsnorm = shipped["rmsnorm"]
    for _ in range(2):
        assert rmsnorm.supports(**arguments(stream=None))
        assert not rmsnorm.supports(**arguments(hidden=4000))
        assert not rmsnorm.supports(**arguments(eps=-1.0))
        assert not rmsnorm.supports(**arguments(x=torch.zeros(3)))
    assert not {"cuModuleLoadData", "cuLaunchKernelEx"} & set(driver.names())
    assert rmsnorm.supports(**arguments(device="sm_100"))
    assert not rmsnorm.supports(**arguments(device="sm_80"))
    with pytest.raises(runtime.CallError, match="no argument 'y'"):
        rmsnorm.supports(**arguments(y=1))


def test_recording_calls_and_misses(shipped, driver):
    rmsnorm, heard = shipped["rmsnorm"].select(threads=128), []
    twice(driver, rmsnorm, **arguments())
    with shipped.record(lambda *news: heard.append(news)) as everything:
        misses = shipped.record(misses_only=True)
        twice(driver, rmsnorm, **arguments(eps=0.5))
        with pytest.raises(runtime.CallError):
            rmsnorm(**arguments(weight=raw("bf16", 4096, offset=2)))
    rmsnorm(**arguments(m=3))
    assert [rmsnorm.supports(**arguments(hidden=8)) for _ in "12"] == [False, False]
    matrix, vector = {"dtype": "bf16", "shape": [8, 4096]}, {"dtype": "bf16", "shape": [4096]}
    call = {"kernel": "rmsnorm", "select": {"threads": 128}}
    hit = call | {"args": {"x": matrix, "weight": vector, "out": matrix, "eps": 0.5}}
    hit["variant"] = str(rmsnorm.explain(**arguments()).variant)
    miss = call | {"args": {"x": matrix, "weight": vector | {"align": 2}, "out": matrix}}
    assert heard == [(hit, True), (miss, False)]
    assert (everything.calls, everything.misses) == ([hit, miss], [miss])
    assert misses.calls[0] == miss and len(misses.dumps().splitlines()) == 2


def test_without_its_extension_the_runtime_works_only_if_told_to(shipped_bundle, driver_env):
    script = """
        import sys
        sys.modules["runtime._native"] = None
        import runtime
        from tests.support.arrays import raw
        from tests.support.recording_driver import RecordingDriver
        copy, pair = runtime.load(sys.argv[1])["tile_copy"], (raw("f32", 8, 8), raw("f32", 8, 8))
        copy(*pair, stream=3)
        print(runtime.evaluator(), copy.supports(*pair), len(RecordingDriver().launches()))
    """
    assert "not built" in run_script(script, shipped_bundle, env=driver_env, status=1).stderr
    asked = driver_env | {"CUBINET_EVALUATOR": "python"}
    assert run_script(script, shipped_bundle, env=asked).stdout == "python True 1\n"


@pytest.mark.parametrize("given", [{"m": 2**32 + 5}, {"m": 2**32}, {"more": 2**32}, {"more": -9}])
def test_a_64_bit_size_never_wraps_into_a_grid(probes, driver, given):
    def call(m=9, more=2):
        return twice(
            driver, probes["long_grid"], raw("i32", 1), raw("i8", m, strides=[16]), more, stream=0
        )

    assert [launch.grid[0] for launch in call()] == [3, 3]
    with pytest.raises(runtime.CallError, match="expected at most 2147483647"):
        call(**given)
    assert driver.launches() == []


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weight": raw("f16", 4096)}, "x.dtype is bf16, weight.dtype is f16"),
        ({"weight": raw("bf16", 100)}, "x.shape[1] is 4096, weight.shape[0] is 100"),
        ({"residual_out": raw("bf16", 8, 4096)}, "residual is missing, residual_out is given"),
    ],
)
def test_no_rebuild_is_suggested_where_the_arguments_disagree(shipped, changes, words):
    with pytest.raises(runtime.CallError) as caught:
        shipped["rmsnorm"](**arguments() | changes)
    assert words in str(caught.value) and "build again" not in str(caught.value)


def test_a_callback_that_raises_does_not_fail_the_call(shipped, driver):
    with shipped.record(lambda call, covered: 1 / 0), pytest.warns(RuntimeWarning, match="ZeroDiv"):
        shipped["rmsnorm"](**arguments())
    assert len(driver.launches()) == 1


def test_odd_python_values(shipped, driver):
    rmsnorm = shipped["rmsnorm"]
    assert copy.deepcopy([rmsnorm, shipped]) == [copy.copy(rmsnorm), shipped] == [rmsnorm, shipped]
    assert rmsnorm.select(threads=numpy.int64(128)).variants == rmsnorm.select(threads=128).variants
    assert runtime.Tensor(16, "f32", (), device=torch.device("cuda:3")).device == 3
    assert len(twice(driver, rmsnorm, **arguments(device=torch.device("cuda:0")))) == 1
    for misuse in (
        lambda: pickle.dumps(rmsnorm),
        lambda: shipped[["rmsnorm"]],
        lambda: rmsnorm.select(threads=numpy.array([1, 2])),
        lambda: rmsnorm(**arguments(eps=10**5000)),
    ):
        with pytest.raises(runtime.Error):
            misuse()
