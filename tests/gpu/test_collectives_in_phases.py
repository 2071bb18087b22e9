"""Ranks that take turns on one stream: arithmetic, layout, rotation and cleaning, at full size."""

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu import collective_cases as cases  # noqa: E402
from tests.gpu import collective_runs as runs  # noqa: E402
from tests.gpu.collective_cases import CASES  # noqa: E402
from tests.gpu.support import Guarded, captured  # noqa: E402

each_world = pytest.mark.parametrize("world", [2, 4, 8, 16])
REDUCTIONS = ["all_reduce", "norm", "finalize", "mix"]
SIZES = [1, 128, 0, 2, 16, 17, 7, 64, 9, 3]


@pytest.fixture(scope="module")
def bundle(shipped_bundle):
    return runtime.load(shipped_bundle)


@each_world
@pytest.mark.parametrize("name", CASES)
def test_changing_sizes_are_right_and_leave_the_mailboxes_empty(bundle, name, world):
    hiddens = [(5120,), (7168,), (8192,)] if name in ("all_gather", *REDUCTIONS) else [()]
    for case in (CASES[name](*hidden) for hidden in hiddens):
        with runs.simulated(bundle, case, world, 128) as operation:
            for m in SIZES:
                if m:
                    runs.call_and_check(operation, case, m)
                else:
                    operation(**case.arguments(world, 0))
                runs.assert_mailboxes_are_empty(operation)


@pytest.mark.parametrize("world", [2, 16])
def test_other_dtypes_and_shapes(bundle, world):
    half, byte = torch.float16, torch.float8_e4m3fn
    others = [cases.Queries(12, half), cases.Queries(6, byte), cases.Keys(half), cases.Keys(byte)]
    others += [cases.Merged(12, 512, half, half), cases.Merged(1, 8, lse=torch.bfloat16)]
    others += [cases.Merged(2, 1160, base_2=True), cases.Tail(early_weight=True)]
    others += [cases.Gathered(8 * world), cases.Summed(8 * world), cases.Finalized(16384)]
    for case in [*others, cases.Mixed(1024)]:
        with runs.simulated(bundle, case, world, 37) as operation:
            for m in (37, 2, 5, 36):
                runs.call_and_check(operation, case, m)


@each_world
@pytest.mark.parametrize("name", REDUCTIONS)
def test_two_shots_give_the_bits_of_one(bundle, name, world):
    case, found = CASES[name](), []
    given = case.arguments(world, 21)
    for limit in (0, 21):
        with runs.simulated(bundle, case, world, 21, one_shot_tokens=limit) as operation:
            runs.poison(given)
            runs.call_and_check(operation, case, 21, given)
            found.append([tensor.clone() for tensor in cases.outputs_of(given)])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("limit", [0, 16])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_bf16_pattern_gets_through_a_reduction(bundle, name, limit):
    case = CASES[name]()
    given = case.arguments(4, 16)
    if name == "finalize":
        for x in given["x"]:
            x.weights.fill_(1 / x.scale)
            x.indices.fill_(-1)[:, 0] = torch.arange(16, device="cuda")
    parts = [x.rows if name == "finalize" else x for x in given["x"]]
    for part in parts:
        part.zero_()
    runs.with_every_pattern(parts[2])
    with runs.simulated(bundle, case, 4, 16, one_shot_tokens=limit) as operation:
        if name == "mix":  # The first stream is then the sum itself.
            given["post"].fill_(1), given["comb"].zero_()
        operation(**given)
        torch.cuda.synchronize()
        operation.check()
    if name == "mix":
        cases.assert_same_bits(given["streams_out"][3][:, 0], cases.contribution(parts[2]))
    else:
        getattr(case, "check_sum", case.check)(given, 3)


@pytest.mark.parametrize("name", ["all_gather", "queries", "kv"])
def test_every_bf16_pattern_gets_through_a_gather(bundle, name):
    case = CASES[name]()
    given = case.arguments(4, 128)
    runs.with_every_pattern(given["x"][1])
    with runs.simulated(bundle, case, 4, 128) as operation:
        runs.call_and_check(operation, case, 128, given)


def test_every_bf16_pattern_gets_through_the_merge(bundle):
    case = cases.Merged()
    given = case.arguments(2, 32)
    given["lse"][0].fill_(-torch.inf), given["lse"][1].fill_(3)
    runs.with_every_pattern(given["x"][1])
    with runs.simulated(bundle, case, 2, 32) as operation:
        operation(**given)
        cases.assert_same_bits(torch.cat(given["out"], 1), cases.contribution(given["x"][1]))


@pytest.mark.parametrize("keys", [1, 2, 128])
@pytest.mark.parametrize("name", ["queries", "kv", "merge"])
def test_words_that_look_empty_get_through_an_exchange(bundle, name, keys):
    """They rule out the first `keys` keys of every full parcel. A level of -0 looks empty too."""
    case = CASES[name]()
    given = case.arguments(2, 4)
    for x in given["x"]:
        words = x.view(torch.int32).view(-1)
        words.copy_(torch.arange(len(words), device="cuda") % keys - 2**31)
    if name == "merge":
        given["lse"][0].fill_(-torch.inf), given["lse"][1].fill_(-0.0)
    with runs.simulated(bundle, case, 2, 4, timeout=0.1) as operation:
        operation(**given)
        torch.cuda.synchronize()
        operation.check()
        runs.assert_mailboxes_are_empty(operation)
    if name == "merge":
        cases.assert_same_bits(torch.cat(given["out"], 1), cases.contribution(given["x"][1]))
    else:
        cases.check_all(case, given)


@each_world
def test_the_tails_sums_are_exact_for_every_bf16_pattern(bundle, world):
    case = cases.Tail()
    given = case.arguments(world, 32)
    runs.with_every_pattern(given["shared"][0]), runs.with_every_pattern(given["routed"][1])
    with runs.simulated(bundle, case, world, 32) as operation:
        operation(**given)
        torch.cuda.synchronize()
        operation.check()
        normalised = runs.as_words(operation.ranks[1]._workspace.tensors["normalised"])
        finite = cases.rank_ordered_sum(given["routed"]).bfloat16()[19:]
        z = normalised.view(torch.bfloat16).view(32, -1)[19:]
        cases.assert_normalised(z, finite, given["weight"])
        for tensor in (*given["projection"], *given["routed"]):
            tensor.zero_()
        operation(**given)
        total = cases.contribution(cases.rank_ordered_sum(given["shared"]).bfloat16())
        cases.assert_same_bits(given["out"][-1], total)


@pytest.mark.parametrize("name", ["queries", "kv", "merge"])
@pytest.mark.parametrize("first", [2**31 - 3, 2**32 - 3])
def test_the_epoch_wraps(bundle, name, first):
    case = CASES[name]()
    with runs.simulated(bundle, case, 4, 4, concurrent=True) as operation:
        for rank in operation.ranks:
            rank._workspace._first_number = first
        operation.reset()
        runs.run_with_a_slow_rank(operation, case, [4, 1, 3, 2, 4, 1, 3], slow=1)
        state = operation.ranks[0]._workspace.state
        assert runs.as_words(state)[0].item() % 2**32 == (first + 7) % 2**32


def test_a_route_past_the_last_row_makes_its_token_nan(bundle):
    case = cases.Finalized()
    given = case.arguments(2, 3)
    given["x"][1].indices[2, 0] = len(given["x"][1].rows)
    with runs.simulated(bundle, case, 2, 3) as operation:
        operation(**given)
        assert given["out"][0][2].isnan().all() and not given["out"][0][:2].isnan().any()


@pytest.mark.parametrize("m", [3, 20])
def test_views_and_updates_in_place(bundle, m):
    case = cases.Normed()
    given = case.arguments(8, m)
    guarded = [Guarded(m, 7168) for _ in range(16)]
    x = [box.view.copy_(part) for box, part in zip(guarded, given["x"], strict=False)]
    residual = [box.view.copy_(given["residual"]) for box in guarded[8:]]
    in_place = {"out": x, "residual_out": residual}
    with runs.simulated(bundle, case, 8, 20) as operation:
        operation(**given | in_place | {"x": x, "residual": residual})
        cases.check_all(case, given | in_place)
    for box in guarded:
        box.assert_intact()


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_simulated_group_replays_from_one_graph(bundle, name, concurrent):
    case = CASES[name]()
    calls = [case.arguments(4, m) for m in (1, 4)]
    with runs.simulated(bundle, case, 4, 4, concurrent) as operation:
        graph = captured(lambda: [operation(**given) for given in calls])
        for _ in range(4):
            runs.poison(calls[0]), runs.poison(calls[1])
            graph.replay()
            cases.check_all(case, calls[0]), cases.check_all(case, calls[1])
        operation.check()
