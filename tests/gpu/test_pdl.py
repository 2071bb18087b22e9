"""Consumers behind a producer that lets them start at once, and writes 3 ms later."""

import pytest

torch = pytest.importorskip("torch")

from tests.gpu.support import (  # noqa: E402
    assert_rounded_from,
    captured,
    poisoned,
    random,
    rmsnorm_reference,
)

TRIALS = 20
ways_to_run = pytest.mark.parametrize("in_graph", [False, True], ids=["eager", "graph"])


def runner(work, in_graph):
    work()
    return captured(work).replay if in_graph else work


def stale_reads(probes, waits, in_graph, **options):
    src, middle, dst = (torch.zeros(1000, device="cuda", dtype=torch.int32) for _ in range(3))

    def work():
        probes["late_copy"](src, middle, **options)
        probes["prompt_copy"].select(waits=waits)(middle, dst, **options)

    run, stale = runner(work, in_graph), 0
    for trial in range(1, TRIALS + 1):
        src.fill_(trial)
        run()
        stale += not torch.equal(dst, src)
    return stale


@ways_to_run
def test_a_consumer_that_waits_is_right(probes, in_graph):
    assert stale_reads(probes, True, in_graph) == 0


@ways_to_run
def test_the_control_without_the_wait_fails(probes, in_graph):
    assert stale_reads(probes, False, in_graph) > TRIALS // 2


@ways_to_run
def test_with_pdl_switched_off_even_the_control_is_right(probes, in_graph):
    assert stale_reads(probes, False, in_graph, options={"pdl": False}) == 0


@ways_to_run
@pytest.mark.parametrize("late", ["x", "weight", "residual"])
def test_rmsnorm_reads_no_argument_before_the_wait(probes, shipped, late, in_graph):
    given = {"x": random(2, 7168), "weight": random(7168), "residual": random(2, 7168)}
    fresh, out, total = torch.empty_like(given[late]), poisoned(2, 7168), poisoned(2, 7168)
    as_words = [tensor.view(-1).view(torch.int32) for tensor in (fresh, given[late])]

    def work():
        probes["late_copy"](*as_words)
        shipped["rmsnorm"](**given, out=out, residual_out=total)

    run = runner(work, in_graph)
    for _ in range(3):
        fresh.normal_()
        given[late].fill_(float("nan"))
        run()
        assert_rounded_from(out, rmsnorm_reference(given["x"] + given["residual"], given["weight"]))


def test_early_weight_does_read_before_the_wait(probes, shipped):
    x, fresh, weight, out = random(2, 4096), random(4096), poisoned(4096), poisoned(2, 4096)

    def work():
        probes["late_copy"](fresh.view(torch.int32), weight.view(torch.int32))
        shipped["rmsnorm"].select(early_weight=True)(x, weight, out)

    run = runner(work, in_graph=True)
    weight.fill_(float("nan"))
    run()
    assert out.isnan().all()


@ways_to_run
def test_tile_copy_waits(probes, shipped, in_graph):
    fresh, src, dst = random(70, 256), poisoned(70, 256), poisoned(70, 256)

    def work():
        probes["late_copy"](*(t.view(-1).view(torch.int32) for t in (fresh, src)))
        shipped["tile_copy"](src, dst)

    run = runner(work, in_graph)
    src.fill_(float("nan"))
    run()
    assert torch.equal(dst, fresh)
