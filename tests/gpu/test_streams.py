"""Data that another stream is still producing, and memory that a kernel is still using."""

import os

import pytest
from cuda.bindings import driver as cuda

from runtime import collectives

torch = pytest.importorskip("torch")

from tests.gpu.support import captured  # noqa: E402

N = 4096
LATE = 100_000_000  # nanoseconds: far longer than the host takes to go on


@pytest.fixture
def late_copy(probes):
    probes.preload()
    return probes["late_copy"]


@pytest.fixture
def prompt_copy(probes):
    return probes["prompt_copy"].select(waits=True)


def buffers(count):
    made = [torch.zeros(N, device="cuda", dtype=torch.int32) for _ in range(count)]
    made[0] += torch.arange(1, N + 1, device="cuda", dtype=torch.int32)
    torch.cuda.synchronize()
    return made


class Interface:
    def __init__(self, tensor):
        stream = torch.cuda.current_stream().cuda_stream or 1
        self.tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {"stream": stream}


class Capsule:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


WRAPPERS = [Interface, Capsule, torch.Tensor.detach]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("on_default", [False, True])
def test_the_gpu_waits_for_a_producer_and_the_host_does_not(
    late_copy, prompt_copy, wrap, on_default
):
    producer = torch.cuda.default_stream() if on_default else torch.cuda.Stream()
    for ordered in (True, True, False):  # The last is the control.
        (source, middle, out), consumer = buffers(3), torch.cuda.Stream()
        with torch.cuda.stream(producer):
            late_copy(source, middle, LATE)
            prompt_copy(
                wrap(middle), wrap(out), stream=consumer, options={"order_streams": ordered}
            )
        assert not producer.query()
        torch.cuda.synchronize()
        assert torch.equal(out, source) == ordered


def test_an_announced_stream_sees_what_the_kernel_wrote(late_copy):
    source, out = buffers(2)
    late_copy(source, Interface(out), LATE, stream=torch.cuda.Stream())
    assert torch.equal(out.clone(), source)


def test_cupys_current_stream_is_waited_for(late_copy, prompt_copy):
    cupy = pytest.importorskip("cupy")
    source, middle, out = tensors = buffers(3)
    arrays = list(map(cupy.from_dlpack, tensors))
    with cupy.cuda.Stream(non_blocking=True):
        late_copy(*arrays[:2], LATE)
        prompt_copy(arrays[1], out, stream=torch.cuda.Stream())
    torch.cuda.synchronize()
    assert torch.equal(out, source) and torch.equal(middle, source)


def test_a_jax_array_is_waited_for_asked_about_and_captured(prompt_copy):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax = pytest.importorskip("jax")
    count_up = jax.jit(lambda x, n: jax.lax.fori_loop(0, n, lambda i, v: (v * 3 + i) % 1009, x))
    start = jax.numpy.arange(N, dtype="int32")
    (_, out, replayed), array = buffers(3), count_up(start, 3000)
    prompt_copy(array, out)
    assert out.tolist() == array.tolist() and prompt_copy.supports(array, out)
    captured(lambda: prompt_copy(array, replayed)).replay()
    assert torch.equal(replayed, out)


@pytest.mark.parametrize("kind", ["torch", "handle", "external", "unordered"])
def test_a_freed_tensor_is_not_reused_under_the_kernel(late_copy, kind):
    for _ in range(2):
        (source, out), own = buffers(2), cuda.cuStreamCreate(1)[1]
        stream = {"handle": own, "external": torch.cuda.ExternalStream(int(own))}.get(kind)
        options = {"order_streams": kind != "unordered"}
        late_copy(source.clone(), out, LATE, stream=stream or torch.cuda.Stream(), options=options)
        litter = [torch.zeros_like(source) for _ in range(64)]
        torch.cuda.synchronize()
        cuda.cuStreamDestroy(own)
        assert torch.equal(out, source) == (kind != "unordered")
        del source, out, litter  # torch would now touch a stream that it had been told of.


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_branch_of_a_graph_waits_for_the_branch_that_produces(late_copy, prompt_copy, wrap):
    (source, middle, out), side = buffers(3), torch.cuda.Stream()

    def work():
        side.wait_stream(torch.cuda.current_stream())
        late_copy(source, middle, LATE // 10)
        for _ in range(2):
            prompt_copy(wrap(middle), wrap(out), stream=side)
        torch.cuda.current_stream().wait_stream(side)

    captured(work).replay()
    assert torch.equal(out, source)


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_capture_survives_producers_outside_it_and_memory_being_held(
    late_copy, prompt_copy, wrap
):
    (source, out, other), stream = buffers(3), cuda.cuStreamCreate(1)[1]
    late_copy(wrap(source), wrap(other), LATE // 10, stream=stream)
    cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
    for _ in range(300):  # Meanwhile, the call above ends and its arrays are let go.
        prompt_copy(wrap(source), wrap(out), stream=stream)
    status, graph = cuda.cuStreamEndCapture(stream)
    assert not status and not out.any()
    cuda.cuGraphLaunch(cuda.cuGraphInstantiate(graph, 0)[1], stream)
    torch.cuda.synchronize()
    assert torch.equal(out, source)


def test_a_tensor_freed_in_a_capture_is_not_reused_under_another_branch(late_copy):
    (source, out), side = buffers(2), torch.cuda.Stream()

    def work():
        late_copy(source.clone(), out, LATE // 10, stream=side.cuda_stream)
        torch.zeros_like(source)
        torch.cuda.current_stream().wait_stream(side)

    captured(work).replay()
    assert torch.equal(out, source)


def test_a_collective_on_another_stream_follows_its_last_call(shipped, late_copy):
    parts = [[torch.full((4, 1024), n, device="cuda").bfloat16()] * 2 for n in (1, 10)]
    outs = [list(torch.zeros(2, 4, 1024, device="cuda").bfloat16()) for _ in parts]
    with collectives.SimulatedGroup(2) as group:
        total = group.create(collectives.AllReduce, shipped, hidden=1024, capacity=4)
        first, second = torch.cuda.Stream(), torch.cuda.Stream()
        late_copy(*buffers(2), LATE, stream=first)
        total(parts[0], out=outs[0], stream=first)
        total(parts[1], out=outs[1], stream=second)
        second.synchronize()
        assert first.query() and (outs[0][0] == 2).all() and (outs[1][1] == 20).all()
