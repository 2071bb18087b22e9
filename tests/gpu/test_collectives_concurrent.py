"""Ranks on streams of their own, which really wait for each other; and peers that come late."""

import random
import time

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from runtime import collectives  # noqa: E402
from tests.gpu import collective_cases as cases  # noqa: E402
from tests.gpu import collective_runs as runs  # noqa: E402
from tests.gpu.collective_cases import CASES, for_rank  # noqa: E402

each_case = pytest.mark.parametrize("name", CASES)
each_world = pytest.mark.parametrize("world", [2, 4, 8, 16])
CAPACITY = {2: 16, 4: 8, 8: 4, 16: 2}  # Every operation's polling blocks then fit.


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


@pytest.fixture(scope="module")
def probes(probe_bundle):
    return runtime.load(probe_bundle)


def graph_for(rank, index, calls, stream):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for given in calls:
            rank(**for_rank(given, index))
        graph.capture_end()
    return graph


def replay(graphs, streams):
    torch.cuda.synchronize()
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()


@each_world
@each_case
def test_ten_thousand_calls_of_changing_size_from_graphs(bundle, name, world):
    """A graph has 101 calls, so that each replay starts in another generation and slot."""
    case, capacity = CASES[name](), CAPACITY[world]
    with runs.simulated(bundle, case, world, capacity, concurrent=True) as operation:
        sizes = [1, capacity, *(random.randint(1, capacity) for _ in range(3))]
        checked = [runs.call_and_check(operation, case, m) for m in sizes]
        order = random.Random(world).choices(checked, k=101)
        rightful = [x.view(-1) for given in order for x in cases.outputs_of(given)]
        expected = torch.cat(rightful)
        found = torch.empty_like(expected)
        places = iter(found.split([len(x) for x in rightful]))
        calls = [
            given
            | {k: [next(places).view_as(x) for x in given[k]] for k in cases.OUTPUTS if k in given}
            for given in order
        ]
        streams = runs.streams_for(world)
        graphs = [graph_for(rank, i, calls, streams[i]) for i, rank in enumerate(operation.ranks)]
        for _ in range(100):
            found.fill_(float("nan"))
            replay(graphs, streams)
            operation.check()
            assert torch.equal(found.view(torch.int16), expected.view(torch.int16))
        runs.assert_mailboxes_are_empty(operation)


@each_world
@each_case
def test_each_rank_is_the_slowest_in_turn(bundle, name, world):
    case, capacity = CASES[name](), CAPACITY[world]
    with runs.simulated(bundle, case, world, capacity, concurrent=True) as operation:
        for slow in range(world):
            runs.run_with_a_slow_rank(operation, case, [capacity, 1, 1, capacity], slow)


@each_case
def test_no_argument_is_read_before_the_pdl_wait(bundle, probes, name):
    case = CASES[name]()
    with runs.simulated(bundle, case, 2, 2, concurrent=True) as operation:
        for m in (1, 2):
            for late in runs.inputs_of(for_rank(case.arguments(2, m), 0)):
                runs.run_behind_a_late_writer(probes, operation, case, late, m)


@pytest.mark.parametrize("name", ["queries", "kv", "merge"])
def test_a_peer_with_fewer_tokens_is_never_taken_for_ready(bundle, name):
    case = CASES[name]()
    with runs.simulated(bundle, case, 2, 4, timeout=0.05) as operation:
        given = runs.call_and_check(operation, case, 4)
        runs.call_and_check(operation, case, 4)  # Both slots now hold four tokens.
        against_scripted_peers(operation, given, case.arguments(2, 2))
        assert given["out"][0].isnan().all()
        with pytest.raises(collectives.MissingRankError, match="for rank 1,"):
            operation.ranks[0].check()


@pytest.mark.parametrize("m", [1, 4])
@each_case
def test_a_dead_peer_is_named_and_a_reset_mends_the_group(bundle, name, m):
    case, living = CASES[name](), [0, 1, 3]
    with runs.simulated(bundle, case, 4, 4, concurrent=True, timeout=0.1) as operation:
        calls = [runs.call_and_check(operation, case, m) for _ in range(20)]
        streams = runs.streams_for(4)
        graphs = [graph_for(rank, i, calls, streams[i]) for i, rank in enumerate(operation.ranks)]
        start = time.monotonic()
        replay([graphs[i] for i in living], [streams[i] for i in living])
        assert time.monotonic() - start < 1.5, "each of the 20 calls had a deadline of its own"
        for index in living:
            rank, given = operation.ranks[index], for_rank(calls[0], index)
            assert all(x.isnan().all() for call in calls for x in cases.outputs_of(call)[index::4])
            for attempt in (rank.check, lambda rank=rank, given=given: rank(**given)):
                with pytest.raises(collectives.MissingRankError, match="for rank 2,") as caught:
                    attempt()
                assert caught.value.ranks == (2,)
        # The late rank may finish its first call, but must not take any later call's data for it.
        replay(graphs[2:3], streams[2:3])
        assert all(x.isnan().all() for call in calls[1:] for x in cases.outputs_of(call)[2::4])
        operation.reset()
        replay(graphs, streams)
        operation.check()
        for given in calls:
            cases.check_all(case, given)


def against_scripted_peers(operation, given, peers_given):
    """Rank 0 runs up to its first poll, its peers send 2 ms later, and then all take turns."""
    own = runs.steps_of(operation.ranks[0], for_rank(given, 0))
    peers = [
        runs.steps_of(rank, for_rank(peers_given, index), in_phases=True)
        for index, rank in enumerate(operation.ranks[1:], 1)
    ]
    first, script = runs.streams_for(2)
    fused = isinstance(operation.ranks[0], collectives.LatentTail)
    runs.launch(own[: 1 if fused else 2], first)
    runs.pause(script, 2)
    runs.launch([steps[0] for steps in peers], script)
    torch.cuda.synchronize()
    rest = [[None, *own[1 if fused else 2 :]], *(steps[1:] for steps in peers)]
    runs.launch([step for phase in zip(*rest, strict=True) for step in phase if step], script)
    torch.cuda.synchronize()


@pytest.mark.parametrize("world", [8, 16])
@each_case
def test_at_full_size_against_peers_that_come_late(bundle, name, world):
    case, most = CASES[name](), 1024 // world if name in ("queries", "kv") else 128
    with runs.simulated(bundle, case, world, 128) as operation:
        for m in (most, 5, most, most):
            given = case.arguments(world, m)
            against_scripted_peers(operation, given, given)
            operation.check()
            cases.check_all(case, given)


@pytest.mark.parametrize("name", ["all_gather", "all_reduce", "norm", "mix", "tail"])
def test_at_full_size_against_peers_that_send_only_a_part(bundle, name):
    case = CASES[name]()
    with runs.simulated(bundle, case, 8, 128, timeout=0.1) as operation:
        given = case.arguments(8, 128)
        against_scripted_peers(operation, given, case.arguments(8, 127))
        with pytest.raises(collectives.MissingRankError) as caught:
            operation.ranks[0].check()
        assert caught.value.ranks and 0 not in caught.value.ranks
        assert given["out"][0][-1].isnan().all()


@each_case
def test_a_group_that_cannot_be_resident_is_refused(bundle, name):
    case = CASES[name](heads=12) if name == "merge" else CASES[name]()
    with (
        pytest.raises(runtime.CallError, match=r"16 concurrent ranks .* has room for \d+"),
        runs.simulated(bundle, case, 16, 128, concurrent=True),
    ):
        pass


def sizes_change(bundle, probes):
    with runs.simulated(bundle, cases.Summed(), 2, 16, True, one_shot_tokens=16) as operation:
        for slow in (0, 1):
            runs.run_with_a_slow_rank(operation, cases.Summed(), [16, 1, 1, 16], slow)


def patterns_pass(bundle, probes):
    given = cases.Summed().arguments(2, 16)
    runs.with_every_pattern(given["x"][0])
    with runs.simulated(bundle, cases.Summed(), 2, 16, timeout=0.1) as operation:
        runs.call_and_check(operation, cases.Summed(), 16, given)


def input_comes_late(bundle, probes):
    with runs.simulated(bundle, cases.Summed(), 2, 2, True, one_shot_tokens=2) as operation:
        runs.run_behind_a_late_writer(probes, operation, cases.Summed(), "x")


@pytest.mark.parametrize(
    ("mutant", "scenario"),
    [
        ("no_cleaning", sizes_change),
        ("no_polling", sizes_change),
        ("no_zero_removal", patterns_pass),
        ("no_pdl_wait", input_comes_late),
    ],
)
def test_the_checks_fail_without_each_safeguard(bundle, probes, prebuilt, mutant, scenario):
    scenario(bundle, probes)
    with pytest.raises((AssertionError, collectives.MissingRankError)):
        scenario(runtime.load(prebuilt("mutants") / mutant), probes)
