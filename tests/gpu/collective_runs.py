"""Ways to drive simulated ranks, shared by the tests of the real kernels and of their mutants."""

import contextlib
import types

import torch

from runtime import collectives
from runtime._formats.dtypes import DTYPES
from runtime.collectives._operation import Rehearsal
from tests.gpu.collective_cases import OUTPUTS, check_all, for_rank, outputs_of
from tests.gpu.support import all_patterns

A_MILLISECOND = 2_000_000  # in clock cycles


@contextlib.contextmanager
def simulated(bundle, case, world, capacity, concurrent=False, **options):
    """Concurrent all-reduces take one shot for half of the sizes, and two for the rest."""
    if concurrent and case.kind.__name__.startswith("AllReduce"):
        options = {"one_shot_tokens": capacity // 2} | options
    options = {"capacity": capacity, "timeout": 2.0} | case.options | options
    with collectives.SimulatedGroup(world, concurrent=concurrent) as group:
        yield group.create(case.kind, bundle, **options)


def call_and_check(operation, case, m, given=None):
    given = given or case.arguments(len(operation.ranks), m)
    operation(**given)
    torch.cuda.synchronize()
    operation.check()
    check_all(case, given)
    return given


def steps_of(rank, arguments, in_phases=False):
    rank(**arguments, stream=(held := Rehearsal()))
    return list(rank._in_phases(held.steps) if in_phases else held.steps)


def launch(steps, stream):
    for kernel, arguments in steps:
        kernel(**arguments, stream=stream)


def pause(stream, milliseconds):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(int(milliseconds * A_MILLISECOND))


def streams_for(world):
    streams = [torch.cuda.Stream() for _ in range(world)]
    pause(streams[0], 0.01)  # A kernel that loads while another polls would wait for it.
    torch.cuda.synchronize()
    return streams


def run_with_a_slow_rank(operation, case, sizes, slow):
    """Call after call with no wait on the host. The slow rank pauses before each of its kernels."""
    calls = [case.arguments(len(operation.ranks), m) for m in sizes]
    streams = streams_for(len(operation.ranks))
    for given in calls:
        for index, (rank, stream) in enumerate(zip(operation.ranks, streams, strict=True)):
            for step in steps_of(rank, for_rank(given, index)):
                if index == slow:
                    pause(stream, 0.5)
                launch([step], stream)
    torch.cuda.synchronize()
    operation.check()
    for given in calls:
        check_all(case, given)


def with_every_pattern(tensor):
    tensor.view(-1)[: 1 << 16] = all_patterns()


def inputs_of(given):
    """Each tensor that a rank reads, by name."""
    fields = given["x"]._asdict() if isinstance(given.get("x"), collectives.Routed) else {}
    return {k: v for k, v in (given | fields).items() if torch.is_tensor(v) and k not in OUTPUTS}


def run_behind_a_late_writer(probes, operation, case, name, m=2):
    """Rank 0's argument is written by a kernel that lets its successor start at once."""
    given = case.arguments(len(operation.ranks), m)
    own = [for_rank(given, index) for index in range(len(operation.ranks))]
    # A copy, since the other ranks may share the original.
    target = inputs_of(own[0])[name].clone(memory_format=torch.contiguous_format)
    own[0] |= {name: target} if name in own[0] else {"x": own[0]["x"]._replace(**{name: target})}
    words = target.view(-1).view(torch.int32)
    fresh = words.clone()
    probes["late_copy"](fresh, words)
    streams = streams_for(len(operation.ranks))
    steps = [steps_of(*pair) for pair in zip(operation.ranks, own, strict=True)]
    words.fill_(-1)
    torch.cuda.synchronize()
    probes["late_copy"](fresh, words, 10_000_000, stream=streams[0])
    for call, stream in zip(steps, streams, strict=True):
        launch(call, stream)
    torch.cuda.synchronize()
    operation.check()
    check_all(case, given)


def as_words(tensor):
    interface = {"typestr": "<i4", "data": (tensor.address, False), "version": 3}
    interface["shape"] = (torch.Size(tensor.shape).numel() * DTYPES[tensor.dtype].bits // 32,)
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def assert_mailboxes_are_empty(operation):
    for rank in operation.ranks:
        for name, region in rank._workspace._regions.items():
            if region.empty:
                words = as_words(rank._workspace.tensors[name])
                assert (words == region.empty - (1 << 32)).all(), name


def poison(given):
    for tensor in outputs_of(given):
        tensor.view(torch.uint8).fill_(255)
