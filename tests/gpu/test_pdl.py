"""Consumers behind a producer that lets them start at once, and writes 3 ms later."""

import pytest

torch = pytest.importorskip("torch")

from tests.gpu.support import (  # noqa: E402
    assert_rounded_from,
    captured,
    integers,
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


def call_of(case):
    """A kernel's name and inputs, and tensors like its outputs."""
    x, wide = random(2, 7168), random(2, 100_000)
    labels = integers(5, 77, dtype=torch.int64)
    norm = {"x": x, "weight": random(7168), "bias": random(7168), "residual": random(2, 7168)}
    skinny = {"a": random(8, 1024), "b": random(256, 1024), "bias": random(256)}
    groups = {"a": random(300, 64), "b": random(2, 256, 64), "offsets": integers(100, 300)}
    workspace = {"workspace": torch.zeros(1 << 14, device="cuda")}
    indices = {"indices": torch.randperm(300, device="cuda", dtype=torch.int32)}
    few = {"a": random(2, 1024), "b": skinny["b"], "norm_weight": random(1024)}
    return {
        "layernorm": ("layernorm", norm, {"out": x, "residual_out": x}),
        "softmax": ("softmax", {"x": wide}, {"out": wide}),
        "loss": ("cross_entropy", {"logits": wide, "labels": labels}, {"loss": labels.float()}),
        "skinny": ("gemm", skinny, {"out": random(8, 256)}),
        # One part of K for each tile is too short to split, so the sum has one order.
        "split": (
            "gemm_split_k",
            skinny | workspace | {"a": random(8, 64), "b": random(256, 64)},
            {"out": random(8, 256)},
        ),
        "tiled": ("gemm", skinny | {"a": random(300, 1024)}, {"out": random(300, 256)}),
        "gated": ("gemm_swiglu", {"a": skinny["a"], "b": skinny["b"]}, {"out": random(8, 128)}),
        "gemv": ("gemv", few | {"residual": random(2, 256)}, {"out": random(2, 256)}),
        "gated gemv": ("gemv_swiglu", few, {"out": random(2, 128)}),
        "grouped": ("grouped_gemm", groups, {"out": random(300, 256)}),
        "gathered": ("grouped_gemm", groups | indices, {"out": random(300, 256)}),
    }[case]


def right_when_written_late(probes, kernel, inputs, outputs, late):
    expected, found = ({k: torch.empty_like(v) for k, v in outputs.items()} for _ in range(2))
    kernel(**inputs, **expected)
    stale = inputs[late].clone()
    as_words = [tensor.view(-1).view(torch.int32) for tensor in (inputs[late], stale)]

    def work():
        probes["late_copy"](*as_words)
        kernel(**inputs | {late: stale}, **found)

    run = runner(work, in_graph=True)
    as_words[1].fill_(-1)  # NaN, and an index of nothing
    for output in found.values():
        output.fill_(float("nan"))
    run()
    return all(torch.equal(found[name], expected[name]) for name in outputs)


@pytest.mark.parametrize(
    "case",
    [
        *("layernorm", "softmax", "loss", "skinny", "split", "tiled", "gated"),
        *("gemv", "gated gemv", "grouped", "gathered"),
    ],
)
def test_no_kernel_reads_any_argument_before_the_wait(probes, shipped, case):
    name, inputs, outputs = call_of(case)
    for late in inputs:
        assert right_when_written_late(probes, shipped[name], inputs, outputs, late), late


@pytest.mark.parametrize(
    ("case", "weights"),
    [
        ("layernorm", {"weight", "bias"}),
        *((case, {"b"}) for case in ("skinny", "split", "tiled", "gated")),
        *((case, {"b", "norm_weight"}) for case in ("gemv", "gated gemv")),
    ],
)
def test_early_weight_reads_the_weights_early_and_nothing_else(probes, shipped, case, weights):
    name, inputs, outputs = call_of(case)
    kernel = shipped[name].select(early_weight=True)
    wrong = {k for k in inputs if not right_when_written_late(probes, kernel, inputs, outputs, k)}
    assert wrong and wrong <= weights
