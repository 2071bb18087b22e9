"""Each use in place that a spec declares gives the bits of the same call out of place.

A use maps each output to the input whose memory it takes.
"""

import pytest

torch = pytest.importorskip("torch")

import runtime  # noqa: E402
from tests.gpu import collective_runs as runs  # noqa: E402
from tests.gpu import rows  # noqa: E402
from tests.gpu.collective_cases import CASES, OUTPUTS  # noqa: E402
from tests.gpu.support import DTYPES, poisoned, random, variants_of  # noqa: E402

WITH_A_RESIDUAL = [
    {"out": "x"},
    {"out": "residual"},
    {"residual_out": "x"},
    {"residual_out": "residual"},
    {"out": "x", "residual_out": "residual"},
    {"out": "residual", "residual_out": "x"},
]


def assert_same_in_place(kernel, inputs, outputs, uses):
    kernel(**inputs, **outputs)
    for use in uses:
        given = {name: tensor.clone() for name, tensor in inputs.items()}
        for name, tensor in outputs.items():
            given[name] = given[use[name]] if name in use else torch.zeros_like(tensor)
        kernel(**given)
        for name, expected in outputs.items():
            assert torch.equal(given[name], expected), (kernel, use, name, expected.shape)


@pytest.mark.parametrize("name", ["rmsnorm", "layernorm", "softmax"])
def test_every_variant_of_the_row_kernels(shipped_bundle, name):
    for params, kernel in variants_of(runtime.load(shipped_bundle)[name], dtype="bf16"):
        if params.get("heads"):  # test_short_forms.py has these in place.
            continue
        count = rows.counts_for(params, [5])[0]
        for width in rows.widths_for(params, rows.FEW_WIDTHS[params["form"]]):
            inputs, outputs, uses = {"x": random(count, width)}, ["out"], [{"out": "x"}]
            if name != "softmax":
                inputs["weight"] = random(width, dtype=DTYPES[params["weight_dtype"]])
            if params.get("biased"):
                inputs["bias"] = random(width, dtype=inputs["weight"].dtype)
            if params.get("fused"):
                inputs["residual"] = random(count, width)
                outputs, uses = ["out", "residual_out"], WITH_A_RESIDUAL
            apart = {key: poisoned(count, width) for key in outputs}
            assert_same_in_place(kernel, inputs, apart, uses)


def test_tile_copy(shipped_bundle):
    for _, kernel in variants_of(runtime.load(shipped_bundle)["tile_copy"], dtype="bf16"):
        inputs, outputs = {"src": random(1025, 1000)}, {"dst": poisoned(1025, 1000)}
        assert_same_in_place(kernel, inputs, outputs, [{"dst": "src"}])


def test_the_quack_examples(prebuilt):
    quack = runtime.load(prebuilt("quack"))
    for name, width in [("rmsnorm", 760), ("rmsnorm", 4096), ("softmax", 1000), ("softmax", 32768)]:
        inputs = {"x": random(67, width)}
        if name == "rmsnorm":
            inputs["weight"] = random(width, dtype=torch.float32)
        assert_same_in_place(quack[name], inputs, {"out": poisoned(67, width)}, [{"out": "x"}])
    inputs = {"logits": random(67, 32000), "labels": torch.randint(32000, (67,), device="cuda")}
    outputs = {name: poisoned(67, dtype=torch.float32) for name in ("loss", "lse")}
    outputs["dlogits"] = poisoned(67, 32000)
    assert_same_in_place(quack["cross_entropy"], inputs, outputs, [{"dlogits": "logits"}])


@pytest.mark.parametrize("max_cluster", [16, 1])
@pytest.mark.parametrize(
    ("name", "uses"),
    [
        ("all_reduce", [{"out": "x"}]),
        ("norm", WITH_A_RESIDUAL),
        ("mix", [{"out": "x", "streams_out": "streams"}]),
        ("tail", [{"out": "shared"}]),
    ],
)
def test_the_collectives_with_one_shot_and_with_two(capped, name, uses):
    case, world = CASES[name](), 8
    with runs.simulated(capped, case, world, 20) as operation:
        for m, use in ((m, use) for m in (3, 20) for use in uses):
            apart = runs.call_and_check(operation, case, m)
            outputs = [key for key in OUTPUTS if key in apart]
            given = apart | {key: list(map(torch.zeros_like, apart[key])) for key in outputs}
            for output, source in use.items():
                each = apart[source] if isinstance(apart[source], list) else [apart[source]] * world
                given[output] = given[source] = [tensor.clone() for tensor in each]
            operation(**given)
            for key in outputs:
                assert all(map(torch.equal, given[key], apart[key])), (m, use, key)
