"""What a launch waits for, what waits for it, and what it keeps alive."""

import gc
import struct
import time
import weakref

import numpy
import pytest
import torch

import runtime
from runtime._cuda.router import Router
from tests.support.arrays import ArrayInterface, DLPackOnly, on_gpu, raw
from tests.support.recording_driver import FRAMEWORK_STREAM, SPARE_STREAM

OURS, THEIRS = 0x500, 0xABC0
LAUNCH = ("launch", OURS)


@pytest.fixture
def copy(probes, driver):
    """The native launcher has a route for it."""
    probes["late_copy"](raw("i32", 8), raw("i32", 8), stream=OURS)
    driver.calls()
    return probes["late_copy"]


def tensor():
    return on_gpu(torch.zeros(8, dtype=torch.int32))


def announcing(stream):
    return ArrayInterface(raw("i32", 8).address, "<i4", (8,), stream=stream)


def exporting():
    return DLPackOnly(numpy.zeros(8, numpy.int32))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


class TorchStream(torch.Stream):
    cuda_stream = OURS


@pytest.fixture
def recorded(monkeypatch):
    """The streams that torch's allocator was told of."""
    streams = []
    monkeypatch.setattr(type(tensor()), "record_stream", lambda _, s: streams.append(s), False)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: "the default")
    return streams


def test_an_announced_stream_is_waited_for_once_and_then_waits_in_turn(copy, driver):
    copy(announcing(THEIRS), announcing(THEIRS), stream=OURS)
    assert driver.order() == [(OURS, "waits for", THEIRS), LAUNCH, (THEIRS, "waits for", OURS)]
    assert eventually(lambda: driver["live_events"] == 0)


@pytest.mark.parametrize(("announced", "given"), [(None, OURS), (OURS, OURS), (1, 0), (1, 1)])
def test_nothing_waits_where_the_order_is_already_right(copy, driver, announced, given):
    copy(announcing(announced), raw("i32", 8), stream=given)
    assert driver.order() == [("launch", given)]


@pytest.mark.parametrize("stream", ["7", -1, 1.0])
def test_an_announced_stream_that_is_no_handle_is_refused(copy, stream):
    with pytest.raises(runtime.CallError, match=r"src: .*stream to be None or a handle"):
        copy(announcing(stream), raw("i32", 8), stream=OURS)


@pytest.mark.parametrize(("given", "told"), [(OURS, OURS), (0, 1), (None, FRAMEWORK_STREAM)])
def test_dlpack_is_given_the_launchs_stream(copy, given, told):
    copy(source := exporting(), tensor(), stream=given)
    assert source.streams == [told]


def test_a_question_orders_nothing_even_for_a_producer_that_refuses_minus_one(copy, driver):
    class LikeJax(DLPackOnly):
        def __dlpack__(self, stream=None, **newer):
            if stream == -1:
                raise RuntimeError("CUDA_ERROR_INVALID_HANDLE")
            return super().__dlpack__(stream, **newer)

    source, like_jax = exporting(), LikeJax(numpy.zeros(8, numpy.int32))
    assert copy.supports(source, announcing(THEIRS), stream=OURS)
    assert copy.explain(like_jax, tensor(), stream=OURS).launches
    assert (source.streams, like_jax.streams, driver.order()) == ([-1], [2], [])


def test_torchs_current_stream_is_waited_for_and_its_allocator_told(copy, driver, recorded):
    stream = TorchStream()
    copy(tensor(), tensor(), stream=stream)
    assert driver.order() == [(OURS, "waits for", FRAMEWORK_STREAM), LAUNCH]
    assert recorded == [stream] * 2


def test_torchs_current_stream_itself_needs_neither(copy, driver, recorded):
    for stream in (None, FRAMEWORK_STREAM):
        copy(tensor(), tensor(), stream=stream)
    assert driver.order() == [("launch", FRAMEWORK_STREAM)] * 2 and not recorded


def test_an_idle_stream_is_not_waited_for(copy, driver, recorded):
    driver["streams_are_idle"] = 1
    copy(tensor(), announcing(THEIRS), stream=TorchStream())
    assert driver.order() == [LAUNCH, (THEIRS, "waits for", OURS)] and len(recorded) == 1


def test_a_caller_may_take_charge_of_the_order(copy, driver, recorded):
    source, options = exporting(), {"order_streams": False, "pdl": False}
    for src in (source, announcing(THEIRS), tensor()):
        copy(src, tensor(), stream=TorchStream(), options=options)
    assert (driver.order(), source.streams, recorded) == ([LAUNCH] * 3, [-1], [])


def test_a_launch_on_another_stream_is_still_read_in_c(probe_bundle, driver, recorded, monkeypatch):
    copy = runtime.load(probe_bundle, evaluator="native")["late_copy"]
    copy(tensor(), tensor())
    monkeypatch.delattr(Router, "_call_in_python")
    driver.calls()
    for options in ({}, {"order_streams": False}):
        copy(tensor(), tensor(), stream=TorchStream(), options=options)
    assert driver.order() == [(OURS, "waits for", FRAMEWORK_STREAM), LAUNCH, LAUNCH]


@pytest.mark.parametrize("make", [tensor, exporting, lambda: announcing(None)])
def test_memory_that_no_allocator_knows_of_is_kept_until_the_kernel_ends(copy, driver, make):
    driver["events_are_pending"] = 1
    array = make()
    memory = weakref.ref(array.untyped_storage() if make is tensor else array)
    copy(array, raw("i32", 8), stream=OURS)
    del array
    gc.collect()
    assert memory() is not None
    driver["events_are_pending"] = 0
    assert eventually(lambda: memory() is None and driver["live_events"] == 0)


def test_a_capture_waits_for_nothing_outside_it(copy, driver, recorded):
    driver.capture(OURS)
    source = exporting()
    for src in (announcing(THEIRS), source, tensor()):
        copy(src, raw("i32", 8), stream=OURS)
    assert driver.order() == [LAUNCH] * 3
    assert source.streams == [SPARE_STREAM] and recorded == ["the default"]


def test_a_capture_waits_for_its_other_branches(copy, driver, recorded):
    class Captured(DLPackOnly):
        def __dlpack__(self, stream=None, **newer):
            driver.capture(OURS, stream)
            return super().__dlpack__(stream, **newer)

    driver.capture(OURS, FRAMEWORK_STREAM)
    copy(tensor(), raw("i32", 8), stream=OURS)
    copy(Captured(numpy.zeros(8, numpy.int32)), raw("i32", 8), stream=OURS)
    waits = [(OURS, "waits for", stream) for stream in (FRAMEWORK_STREAM, SPARE_STREAM)]
    assert driver.order() == [waits[0], LAUNCH, waits[1], LAUNCH]


def test_a_stream_that_a_wait_draws_into_a_capture_counts_as_capturing(copy, driver, recorded):
    driver["streams_are_idle"] = 1
    driver.capture(FRAMEWORK_STREAM)
    copy(tensor(), raw("i32", 8), stream=OURS)
    assert driver.order() == [(OURS, "waits for", FRAMEWORK_STREAM), LAUNCH]
    assert recorded == ["the default"]


def test_a_green_stream_alone_gives_its_contexts_sm_count(probes, driver):
    whole = driver.use_device(0)
    driver.make_green_stream(OURS, 16)
    for stream in (THEIRS, OURS) * 2:
        probes["echo_device"](raw("i64", 3), raw("f32", 4), stream=stream)
    counts = [struct.unpack_from("i", launch.params[1])[0] for launch in driver.launches()]
    assert counts == [132, 16] * 2 and driver.current_context() == whole
