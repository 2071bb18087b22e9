"""One of the processes that test_collectives_torchrun.py starts. It checks every operation."""

import os
import sys

import torch
from torch import distributed

import runtime
from runtime import collectives
from tests.gpu.collective_cases import CASES, for_rank
from tests.gpu.collective_runs import poison
from tests.gpu.support import captured


def check_operation(bundle, group, case):
    options = {"one_shot_tokens": 8} if case.kind.__name__.startswith("AllReduce") else {}
    operation = case.kind(bundle, group, capacity=20, timeout=20.0, **case.options, **options)
    calls = [case.arguments(group.size, m) for m in (1, 20, 7, 16)]

    def work():
        for given in calls:
            operation(**for_rank(given, group.rank))

    for run in (work, *[captured(work).replay] * 2):
        for given in calls:
            poison(given)
        run()
        for given in calls:
            case.check(given, group.rank)
    operation.check()
    if operation._workspace.has_multicast and case.kind is not collectives.AttentionMerge:
        assert operation.transport == "multicast"
    return operation.transport


def check_failures(bundle, group):
    case = CASES["all_reduce"]()
    operation = case.kind(bundle, group, capacity=4, timeout=1.0, **case.options)
    given, last = case.arguments(group.size, 4), group.size - 1
    if group.rank != last:
        operation(**for_rank(given, group.rank))
        assert given["out"][group.rank].isnan().all()
        try:
            operation.check()
        except collectives.MissingRankError as error:
            assert error.ranks == (last,)
        else:
            raise AssertionError("the missing rank was not reported")
    operation.reset()
    operation(**for_rank(given, group.rank))
    case.check(given, group.rank)
    try:  # The same size, but another layout.
        shape = (2, 2048) if group.rank else (4, 1024)
        collectives.AllGather(bundle, group, capacity=shape[0], hidden=shape[1])
    except runtime.CallError as error:
        assert "differently" in str(error)
    else:
        raise AssertionError("the differing layouts were not noticed")


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    distributed.init_process_group("gloo")
    torch.manual_seed(0)  # Each process makes every rank's arguments.
    bundle = runtime.load(sys.argv[1])
    with collectives.TorchGroup() as group:
        transports = {name: check_operation(bundle, group, make()) for name, make in CASES.items()}
        check_failures(bundle, group)
    with collectives.TorchGroup() as group:  # Its blocks may be those that were just freed.
        check_operation(bundle, group, CASES["norm"]())
    print(f"rank {group.rank} is right: {transports}\n", end="")
    distributed.destroy_process_group()
