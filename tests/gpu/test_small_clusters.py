"""The default build against float64, where clusters are small or there are none."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from runtime import collectives  # noqa: E402
from tests.gpu import collective_cases as cases  # noqa: E402
from tests.gpu import collective_runs as runs  # noqa: E402
from tests.gpu import gemms, rows  # noqa: E402
from tests.gpu.support import DTYPES, Guarded, poisoned, random  # noqa: E402

pytestmark = pytest.mark.parametrize("max_cluster", [8, 1])
WIDEST_BYTES = 1 << 21  # that a cluster of 16 holds
# The widest norms want a cluster of 16, and the rest one of 7.
COLLECTIVES = cases.CASES | {
    "widest_norm": lambda: cases.Normed(16384),
    "widest_mix": lambda: cases.Mixed(16384),
}


@pytest.mark.parametrize("name", rows.NAMES)
def test_rows_up_to_the_widest(capped, name):
    for dtype, extras in itertools.product(DTYPES, (False, True)):
        params = {"dtype": dtype, "fused": extras, "with_lse": extras}
        params["biased"] = extras and name == "layernorm"
        for width in (1000, 1001, 32_000, 50_257, 151_936, WIDEST_BYTES // DTYPES[dtype].itemsize):
            rows.check_guarded(capped[name], params, 3, width)
        rows.check_guarded(capped[name], params, 131, 100_000)


def test_the_limit_is_what_sends_the_widest_row_to_one_block(capped):
    x = random(3, WIDEST_BYTES // 2)
    why = capped["rmsnorm"].explain(x, x[0], torch.empty_like(x))
    assert why.variant.params["form"] == "one_block" and why.launches[0].cluster is None


def test_gemms(capped, max_cluster):
    params = {"dtype": "bf16", "biased": True, "rows": 64}
    for sizes in [(1, 896, 3584), (61, 200, 1096), (128, 72, 840), (1025, 4104, 520)]:
        gemms.check_dense(capped["gemm"], params, *sizes)
    gemms.check_dense(capped["gemm_split_k"], params, 13, 200, 3584)
    for gathered in (False, True):
        grouped = {"dtype": "bf16", "gathered": gathered}
        gemms.check_grouped(capped["grouped_gemm"], grouped, [0, 129, 300], 520, 200)
    why = capped["gemm"].explain(random(1, 16384), random(64, 16384), poisoned(1, 64))
    assert why.launches[0].grid[1] == max_cluster  # the parts of K


@pytest.mark.parametrize("dtype", DTYPES.values())
def test_tile_copy(capped, dtype):
    src, dst = random(201, 1000, dtype=dtype), Guarded(201, 1000, dtype)
    capped["tile_copy"](src, dst.view)
    assert torch.equal(dst.view, src)
    dst.assert_intact()


@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_in_phases(capped, name):
    case = COLLECTIVES[name]()
    with runs.simulated(capped, case, 8, 128) as operation:
        for m in (1, 128, 7, 33):
            runs.call_and_check(operation, case, m)
        runs.assert_mailboxes_are_empty(operation)


@pytest.mark.parametrize("name", ["widest_norm", "widest_mix", "tail"])
def test_collectives_that_really_poll(capped, name):
    case = COLLECTIVES[name]()
    with runs.simulated(capped, case, 2, 4, concurrent=True) as operation:
        for slow in (0, 1):
            runs.run_with_a_slow_rank(operation, case, [4, 1, 2, 3], slow)


@pytest.mark.parametrize("name", ["widest_norm", "tail"])
def test_a_missing_rank_ends_in_nan_and_an_error(capped, name):
    case = COLLECTIVES[name]()
    given = cases.for_rank(case.arguments(2, 2), 0)
    given["out"].zero_()
    with runs.simulated(capped, case, 2, 2, timeout=0.05) as operation:
        operation.ranks[0](**given)
        assert given["out"].isnan().all()
        with pytest.raises(collectives.MissingRankError):
            operation.ranks[0].check()
