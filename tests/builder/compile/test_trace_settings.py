"""What a kernel sees while it is traced: options, the environment, and answers about the GPU."""

import struct

import pytest

import runtime
from runtime._formats.interpreter import run
from tests.support.arrays import raw
from tests.support.commands import ROOT
from tests.support.in_worker import outcomes
from tests.support.recording_driver import Gpu

CARVEOUT = 9
WAYS_TO_ASK = ["hardware_info", "driver", "runtime", "properties", "torch"]


@pytest.fixture(scope="module")
def folder(build_once):
    return build_once("settings", ROOT / "tests/kernels/guests/settings.yaml")


@pytest.mark.parametrize("tile", [64, 96])
def test_the_environment_is_set_before_the_import(folder, tile):
    kernel = runtime.load(folder)["from_environment"].select(tile=tile)
    (launch,) = kernel.explain(raw("i64", 32), device="sm_90").launches
    assert struct.unpack("<2q", b"".join(launch.params[1:])) == (tile, 90 + (1 << 56))


def test_an_option_reaches_only_its_own_variant(folder):
    cubins = [path.read_bytes() for path in folder.rglob("*.cubin")]
    assert sum(b".debug_line" in cubin for cubin in cubins) == 1


@pytest.mark.parametrize("question", [*WAYS_TO_ASK, "guess"])
def test_a_question_about_the_gpu_names_the_key_that_answers_it(question):
    """With "guess", the kernel catches the error and carries on with a number of its own."""
    error = outcomes("tests/kernels/guests/hosts.yaml")[f"unanswered-{question}"].error
    assert "asks the GPU for its sm_count" in error
    assert "`device: {sm_count: 132}`" in error


def test_a_question_about_active_clusters_names_both_answers():
    error = outcomes("tests/kernels/guests/hosts.yaml")["unanswered-clusters"].error
    assert "`device: {active_clusters: {2: 66}}`" in error
    assert "`value: active_clusters(2)`" in error


@pytest.mark.parametrize("question", WAYS_TO_ASK)
def test_the_device_key_answers(question):
    plan = outcomes("tests/kernels/guests/hosts.yaml")[f"answered-{question}"].plan
    assert run(plan.host, [4096], plan.functions)[0].grid == (114, 1, 1)


def test_an_assumed_fact_is_checked_at_load(folder, driver):
    driver.use_device(0)
    kernel = runtime.load(folder)["sized_for_a_gpu"]
    for use in (kernel.preload, lambda: kernel(raw("i32", 4), stream=64)):
        with pytest.raises(runtime.Error, match=r"sm_count = 114, and .* has 132"):
            use()
    assert not driver.launches()

    driver.reset(Gpu(sm_count=114))
    driver.use_device(0)
    runtime.load(folder)["sized_for_a_gpu"](raw("i32", 4), stream=64)
    assert [launch.grid for launch in driver.launches()] == [(114, 1, 1)]


# Four blocks of 20000 + 1024 bytes take 36.02% of an SM's 233472.
@pytest.mark.parametrize(
    ("percent", "blocks", "expected"),
    [(None, 1, []), (None, 4, [37]), (25, 1, [25]), (25, 4, [25])],
)
def test_the_carveout_survives_a_build_with_no_gpu(folder, driver, percent, blocks, expected):
    driver.use_device(0)
    runtime.load(folder)["carved"].select(percent=percent, blocks=blocks).preload()
    settings = [call for call in driver.calls() if call["call"] == "cuFuncSetAttribute"]
    assert [call["value"] for call in settings if call["key"] == CARVEOUT] == expected
