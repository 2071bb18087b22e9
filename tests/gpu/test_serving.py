"""Life inside a server: threads, streams, other frameworks, and launches beside a busy GPU."""

import concurrent.futures
import threading

import pytest
from cuda.bindings import driver as cuda

import runtime

torch = pytest.importorskip("torch")

from tests.gpu.support import (  # noqa: E402
    assert_rounded_from,
    captured,
    integers,
    poisoned,
    random,
    rmsnorm_reference,
)


def test_a_fresh_thread_needs_no_context_and_is_left_without_one(shipped):
    src, dst = random(40, 64), poisoned(40, 64)

    def work():
        for _ in range(2):
            shipped["tile_copy"](src, dst)
        return int(cuda.cuCtxGetCurrent()[1])

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result(60) == 0
    assert torch.equal(dst, src)


def test_sixteen_threads_never_mix_arguments(probes):
    calls = 625 if probes.evaluator == "native" else 20
    outs = torch.zeros(16, calls, 1, device="cuda", dtype=torch.int32)
    start = threading.Barrier(16)

    def work(thread):
        stream, slots = torch.cuda.Stream(), outs[thread].unbind()
        start.wait(60)
        for index, slot in enumerate(slots):
            probes["asserting"](slot, 100 + thread * calls + index, stream=stream)

    torch.cuda.synchronize()
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16), timeout=120))
    torch.cuda.synchronize()
    assert outs.flatten().tolist() == list(range(101, 101 + 16 * calls))


def test_a_full_queue_does_not_stall_other_threads(probes):
    """The spinner ends early only if this thread runs while the other is blocked in a launch."""
    probes.preload()
    flag, seen, out, one = integers(0), integers(0), integers(0), integers(1)
    busy, other, done = torch.cuda.Stream(), torch.cuda.Stream(), [0]
    torch.cuda.synchronize()

    def flood():
        probes["spin"](flag, seen, 5_000_000_000, stream=busy)
        for _ in range(3000):
            probes["asserting"](out, 1, stream=busy)
            done[0] += 1

    thread = threading.Thread(target=flood)
    thread.start()
    before = -1
    while thread.is_alive() and (before != done[0] or not before):
        before = done[0]
        thread.join(0.2)
    blocked = thread.is_alive()
    probes["prompt_copy"].select(waits=True)(one, flag, stream=other)
    thread.join(60)
    torch.cuda.synchronize()
    assert blocked and seen.item() == 1 and out.item() == 6000


@pytest.mark.parametrize("kind", ["current", "torch", "integer", "cuda-python", "cupy"])
def test_the_launch_goes_to_the_stream_that_is_meant(shipped, kind):
    """Only a launch on the capturing stream is in the graph, and it runs only on replay."""
    src, dst = random(8, 64), poisoned(8, 64)

    def work():
        current = torch.cuda.current_stream()
        given = {"current": None, "torch": current, "integer": current.cuda_stream}
        if kind == "cuda-python":
            given[kind] = cuda.CUstream(current.cuda_stream)
        elif kind == "cupy":
            given[kind] = pytest.importorskip("cupy").cuda.ExternalStream(current.cuda_stream)
        for _ in range(2):
            shipped["tile_copy"](src, dst, stream=given[kind])

    graph = captured(work)
    assert dst.isnan().all()
    graph.replay()
    assert torch.equal(dst, src)


def test_cupy_arrays_use_cupys_stream(shipped):
    cupy = pytest.importorskip("cupy")
    src, dst = random(30, 64, dtype=torch.float32), poisoned(30, 64, dtype=torch.float32)
    arrays = [cupy.from_dlpack(tensor)[2:, 8:] for tensor in (src, dst)]
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        shipped["tile_copy"](*arrays)
        graph = stream.end_capture()
    assert dst.isnan().all()
    graph.launch(stream)
    stream.synchronize()
    assert torch.equal(dst[2:, 8:], src[2:, 8:]) and dst[:2].isnan().all()
    with pytest.raises(runtime.CallError, match="each have a current stream"):
        shipped["tile_copy"](arrays[0], dst[2:, 8:])


class Interface:
    def __init__(self, tensor):
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


class Capsule:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def raw(tensor):
    return runtime.Tensor(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())


@pytest.mark.parametrize("wrap", [Interface, Capsule, raw])
def test_arrays_with_no_framework_need_a_stream_and_work_in_capture(shipped, wrap):
    src = random(30, 64, dtype=torch.float16)[:, 8:]
    dst = poisoned(30, 56, dtype=torch.float16)
    with pytest.raises(runtime.CallError, match="Pass stream="):
        shipped["tile_copy"](wrap(src), wrap(dst))
    copy = shipped["tile_copy"]
    captured(lambda: copy(wrap(src), wrap(dst), stream=torch.cuda.current_stream())).replay()
    assert torch.equal(dst, src)


def test_parameters_are_taken_and_cpu_and_fake_tensors_refused(shipped):
    x, weight, out = random(3, 4096), torch.nn.Parameter(random(4096)), poisoned(3, 4096)
    with torch.no_grad():
        for _ in range(2):
            shipped["rmsnorm"](x, weight, out)
    weight = weight.detach()
    assert_rounded_from(out, rmsnorm_reference(x, weight))
    fake = torch._subclasses.FakeTensorMode().from_tensor(x)
    for wrong, words in ((x.cpu(), "CPU"), (x.cpu().pin_memory(), "CPU"), (fake, "FakeTensor")):
        with pytest.raises(runtime.CallError, match=f"x: .*{words}"):
            shipped["rmsnorm"](wrong, weight, out)


def checked(status, *results):
    assert status == cuda.CUresult.CUDA_SUCCESS
    return results[0] if len(results) == 1 else results


def green_context(sm_count):
    torch.cuda.synchronize()
    kind = cuda.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(*cuda.cuDeviceGetDevResource(0, kind))
    groups, _, _ = checked(*cuda.cuDevSmResourceSplitByCount(1, whole, 0, sm_count))
    description = checked(*cuda.cuDevResourceGenerateDesc(groups[:1], 1))
    flags = cuda.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
    return checked(*cuda.cuGreenCtxCreate(description, 0, flags))


def green_stream(sm_count):
    return checked(*cuda.cuGreenCtxStreamCreate(green_context(sm_count), 1, 0))


def test_a_green_context_is_kept_and_has_its_own_sm_count(probes):
    out, x = torch.zeros(3, device="cuda", dtype=torch.int64), random(4, dtype=torch.float32)
    context = checked(*cuda.cuCtxFromGreenCtx(green_context(16)))
    checked(*cuda.cuCtxPushCurrent(context))
    try:
        stream = checked(*cuda.cuStreamCreate(1))
        for _ in range(2):
            probes["echo_device"](raw(out), raw(x), stream=stream)
        assert int(checked(*cuda.cuCtxGetCurrent())) == int(context)
        checked(*cuda.cuStreamSynchronize(stream))
    finally:
        cuda.cuCtxPopCurrent()
    assert out[0].item() == 16 and 0 < out[1].item() <= 8


@pytest.mark.parametrize("as_current", [False, True])
def test_a_green_stream_alone_gives_its_contexts_sm_count(probes, as_current):
    stream, x = green_stream(16), random(4, dtype=torch.float32)
    for _ in range(2):
        out = torch.zeros(3, device="cuda", dtype=torch.int64)
        if as_current:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.ExternalStream(int(stream))):
                probes["echo_device"](out, x)
        else:
            probes["echo_device"](out, x, stream=stream)
        checked(*cuda.cuStreamSynchronize(stream))
        assert out[0].item() == 16 and 0 < out[1].item() <= 8


@pytest.mark.parametrize("sm_count", [8, 16, 64])
def test_on_a_slice_each_cluster_that_is_supported_runs(probes, sm_count):
    stream, ran = green_stream(sm_count), []
    for size in (1, 2, 4, 8, 16):
        out = integers(0, 0, 0, 0, 0)
        if probes["geometry"].supports(out, 16, cluster=size, stream=stream):
            probes["geometry"](out, 16, cluster=size, stream=stream)
            checked(*cuda.cuStreamSynchronize(stream))
            ran.append(out[3].item())
    assert ran == [1, 2, 4, 8, 16][: len(ran)] and 0 < ran[-1] <= sm_count
    print(f"{sm_count} SMs ran clusters of {ran}")
