"""A tensor's leading axes are folded where its strides allow, and it is refused where not."""

import itertools
import math
import random

import pytest

import runtime
from builder._errors import SpecError
from runtime._arguments.folding import fold
from runtime._formats.index import Argument, Interface
from runtime._formats.signature import compact_strides
from tests.support.arrays import raw
from tests.support.calls import twice
from tests.support.crafted import Crafter
from tests.support.uncompiled import uncompiled_bundle

ROWS = {"shape": "[m, h, n] if deep else [m, n]", "strides": "[p, q, 1] if deep else [q, 1]"}
SPEC = {
    "matrix": {"deep": [False, True]},
    "dims": {"m": {"leading": True}, "h": {"leading": True}, "n": {}}
    | {name: {"multiple_of": 1, "min": -(2**40)} for name in "pqrs"},
    "args": {
        "x": {"input": "u8", **ROWS},
        "y": {"input": "u8", **ROWS, "strides": "[r, s, 1] if deep else [s, 1]"},
        "labels": {"input": "u8", "shape": "[m, h] if deep else [m]"},
    },
}


@pytest.fixture(scope="module")
def make(probe_bundle, tmp_path_factory):
    crafter = Crafter(probe_bundle)
    return lambda spec: uncompiled_bundle(crafter, tmp_path_factory.mktemp("k") / "k", spec)


def reshaped(tensor, *shape):
    return runtime.Tensor(tensor.address, tensor.dtype, shape)


@pytest.mark.parametrize("lead", [(), (1, 1), (2, 3), (3, 1, 2), (2, 1, 3, 2), (2, 0, 3)])
def test_a_call_launches_as_its_flat_form_does(shipped, driver, python_calls, lead):
    rows = math.prod(lead)
    x, weight, out = raw("bf16", rows, 4096), raw("bf16", 4096), raw("bf16", rows, 4096)
    flat = twice(driver, shipped["rmsnorm"], x, weight, out, stream=3)
    python_calls.clear()
    deep = reshaped(x, *lead, 4096)
    for given in (reshaped(out, *lead, 4096), out):
        assert twice(driver, shipped["rmsnorm"], deep, weight, given, stream=3) == flat
    assert len(flat) == bool(rows) and (shipped.evaluator == "python" or not python_calls)


def test_rows_that_are_not_evenly_spaced_are_refused_with_the_reason(shipped, driver):
    good, weight = raw("bf16", 2, 3, 4096), raw("bf16", 4096)
    twice(driver, shipped["rmsnorm"], good, weight, good, stream=3)
    swapped = raw("bf16", 2, 3, 4096, strides=(4096, 8192, 1))
    assert not shipped["rmsnorm"].supports(swapped, weight, good)
    with pytest.raises(runtime.CallError, match=r"x: its leading axes \[2, 3\] cannot be folded"):
        shipped["rmsnorm"](swapped, weight, good, stream=3)
    with pytest.raises(runtime.CallError, match=r"out: its .*\[4096, 8192\].*copy the result back"):
        shipped["rmsnorm"](good, weight, swapped, stream=3)
    with pytest.raises(
        runtime.CallError, match=r"out: expected the leading axes \[2, 3\] \(from x"
    ):
        shipped["rmsnorm"](good, weight, raw("bf16", 3, 2, 4096), stream=3)
    assert driver.launches() == []


def random_tensor(pick, lead, *trailing):
    shape = (*lead, *trailing)
    strides = list(compact_strides(shape))
    if lead and pick.random() < 0.4:
        cut = pick.randrange(len(lead)) + 1
        strides[:cut] = [stride * pick.choice((2, 2, 0, -1)) for stride in strides[:cut]]
    strides = [pick.randrange(9) if n == 1 else s for n, s in zip(shape, strides, strict=True)]
    return raw("u8", *shape, strides=strides)


def random_lead(pick):
    return [pick.choice((1, 2, 2, 3)) for _ in range(pick.randrange(5))]


def offsets(tensor):
    indices = itertools.product(*map(range, tensor.shape))
    return [sum(map(int.__mul__, index, tensor.strides)) for index in indices]


def test_folding_keeps_every_element_in_its_place_and_leaves_no_axis_to_spare():
    pick = random.Random(0)
    interface = Interface((Argument("x", "input", False, None),), (), "", {}, {}, None, ({"x": 1},))
    for _ in range(500):
        x = random_tensor(pick, random_lead(pick), 2)
        folded = fold(interface, {"x": x})["x"]
        starts = offsets(x)[::2]
        evenly_spaced = len({b - a for a, b in itertools.pairwise(starts)}) < 2
        assert offsets(folded) == offsets(x) and (len(folded.shape) == 2) == evenly_spaced


def test_both_evaluators_fold_alike(make, driver, python_calls):
    folder, pick = make(SPEC), random.Random(1)
    python, native = (runtime.load(folder, evaluator=x)["k"] for x in ("python", "native"))

    def outcome(kernel, args):
        try:
            kernel(*args, stream=3)
        except runtime.CallError:
            return None
        return [launch.params for launch in driver.launches()]

    tags = []
    for _ in range(600):
        lead = random_lead(pick)
        leads = [pick.choice([lead] * 8 + [lead[::-1], [math.prod(lead)]]) for _ in range(3)]
        args = (
            random_tensor(pick, leads[0], 2),
            random_tensor(pick, leads[1], 2),
            raw("u8", *leads[2]),
        )
        expected = outcome(python, args)
        assert outcome(native, args) == expected, args
        python_calls.clear()
        assert outcome(native, args) == expected and native.supports(*args) == bool(expected), args
        assert not (expected and python_calls), args
        tags.append(expected and expected[0][1])
    assert len(set(tags)) == 3 and min(map(tags.count, set(tags))) > 30


@pytest.mark.parametrize(
    ("shape", "leading", "words"),
    [
        ("[n, m]", True, "only at the start of a shape"),
        ("[m, n] if deep else [n, n]", True, "in every variant or in none"),
        ("[m, n, n] if deep else [m, n]", True, "the same number of axes after it"),
        ("[m, m, n]", True, "a variant with one leading dim"),
        ("[m, n]", "deep", "true or false"),
    ],
)
def test_a_spec_whose_axes_could_not_be_folded_is_refused(make, shape, leading, words):
    dims, args = {"m": {"leading": leading}, "n": {}}, {"x": {"input": "u8", "shape": shape}}
    with pytest.raises(SpecError, match=words):
        make({"matrix": SPEC["matrix"], "dims": dims, "args": args})
