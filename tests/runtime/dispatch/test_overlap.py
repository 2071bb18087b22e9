"""A written tensor shares no byte with another, unless the spec says that it may."""

import itertools
import random

import pytest

import runtime
from runtime._formats.dtypes import DTYPES
from runtime._formats.index import Sharing
from runtime._formats.signature import Dim, TensorRule
from tests.support.arrays import raw
from tests.support.calls import arguments, twice
from tests.support.commands import write_files
from tests.support.crafted import Crafter, declaring, signature, write_bundle

BASE = 1 << 40
KINDS = ("f4e2m1", "i4", "f6e2m3", "u8", "bf16", "f32")


def any_layout(name, dtype, rank):
    terms = [[f"{name}_{part}{axis}" for axis in range(rank)] for part in ("n", "step")]
    dims = [Dim(term, 64, 0, 2**62, 1) for term in terms[0]]
    dims += [Dim(term, 64, -(2**62), 2**62, 1) for term in terms[1]]
    return TensorRule(name, dtype, False, 1, True, *map(tuple, terms)), dims


@pytest.fixture(scope="module")
def pair_bundle(probe_bundle, tmp_path_factory):
    """Kernels of two written tensors, each of three axes in any layout."""
    crafter, plans = Crafter(probe_bundle), []
    for dtypes in itertools.product(KINDS, repeat=2):
        (a, first), (b, second) = map(any_layout, "ab", dtypes, (3, 3))
        plans.append(crafter.plan(signature([a, b], dims=first + second)))
    sharings = {
        "strict": Sharing({}, ()),
        "in_place": Sharing({"b": ("a",)}, ()),
        "unchecked": Sharing({}, ("a",)),
        "silent": None,
    }
    parts = [declaring(crafter.part(plans, name), sharing) for name, sharing in sharings.items()]
    return write_bundle(tmp_path_factory.mktemp("pairs"), *parts)


@pytest.fixture
def pairs(pair_bundle, driver, evaluator):
    return runtime.load(pair_bundle, evaluator=evaluator)


def bit_pairs(tensor):
    size = DTYPES[tensor.dtype].bits // 2
    return {
        4 * tensor.address + size * sum(map(int.__mul__, index, tensor.strides)) + part
        for index in itertools.product(*map(range, tensor.shape))
        for part in range(size)
    }


def view(offset, shape, strides, dtype="bf16"):
    return runtime.Tensor(BASE + offset, dtype, shape, strides)


def test_the_verdict_is_that_of_listing_every_byte(pairs):
    pick, verdicts = random.Random(0), []

    def some_view():
        shape = [pick.choice((1, 1, 2, 2, 3, 4, 5)) for _ in range(3)]
        strides = [pick.choice((0, 1, 1, 2, 3, 8, 8, 16, 24, 37, 64, -1, -8)) for _ in range(3)]
        return view(pick.randrange(96), shape, strides, pick.choice(KINDS))

    for _ in range(1500):
        a, b = some_view(), some_view()
        first, second = bit_pairs(a), bit_pairs(b)
        apart = not first & second
        assert [pairs["strict"].supports(a, b) for _ in "12"] == [apart] * 2, (a, b)
        verdicts.append((apart, max(first) > min(second) and max(second) > min(first)))
    assert min(verdicts.count((False, True)), verdicts.count((True, True))) > 150


@pytest.mark.parametrize("rows", [3, 1 << 20])
def test_large_views_that_interleave_pass(pairs, rows):
    def heads(first, count):
        return view(256 * first, (rows, count, 128), (48 * 128, 128, 1))

    def alternate(offset):
        return view(offset, (rows, 7, 2048), (7 * 4096, 4096, 2))

    strict = pairs["strict"]
    assert strict.supports(heads(0, 32), heads(32, 8)) and strict.supports(*map(alternate, (0, 2)))
    assert not strict.supports(heads(0, 33), heads(32, 8))
    assert not strict.supports(*map(alternate, (0, 4 * 2047)))


@pytest.mark.parametrize(
    ("kernel", "same", "shifted"),
    [("strict", 0, 0), ("in_place", 1, 0), ("unchecked", 1, 1), ("silent", 1, 0)],
)
def test_what_each_declaration_allows(pairs, kernel, same, shifted):
    a = view(0, (1, 4, 4), (16, 4, 1))
    for _ in range(2):
        assert pairs[kernel].supports(a, view(0, (1, 4, 4), (99, 4, 1))) == same
        assert pairs[kernel].supports(a, view(8, (1, 4, 4), (16, 4, 1))) == shifted
        assert pairs[kernel].supports(a, view(0, (1, 4, 4), (16, 1, 4))) == shifted
        assert pairs[kernel].supports(a, view(0, (1, 4, 4), (16, 4, 1), "f32")) == shifted
        assert pairs[kernel].supports(a, view(0, (0, 4, 4), (16, 4, 1)))


def test_a_refusal_names_both_tensors_and_the_remedy(shipped, probes, driver):
    rmsnorm, x, other = shipped["rmsnorm"], raw("bf16", 8, 4096), raw("bf16", 8, 4096)
    assert twice(driver, rmsnorm, **arguments(x=x, out=x, residual=other, residual_out=other))
    assert twice(driver, rmsnorm, **arguments(x=x, residual=x, residual_out=other))
    one_row_on = runtime.Tensor(x.address + 8192, "bf16", (8, 4096))
    with pytest.raises(runtime.CallError, match=r"out is written.*with x, got .*very same view"):
        rmsnorm(**arguments(x=x, out=one_row_on, residual=other, residual_out=other))
    with pytest.raises(runtime.CallError, match=r"residual_out is written.*with out.*its own"):
        rmsnorm(**arguments(out=other, residual=x, residual_out=other))
    with pytest.raises(runtime.CallError, match=r"give dst `in_place: \[src\]` in pdl.yaml"):
        probes["late_copy"](same := raw("i32", 8), same, stream=0)
    assert driver.launches() == []


def test_lists_are_in_place_item_by_item(build_once, driver, evaluator, tmp_path):
    spec = """
        name: lists
        entry: kernel.py:host
        targets: sm_90a
        args:
          sources: {input: f32, shape: [4], count: 2}
          outs: {output: f32, shape: [4], count: 2, in_place: sources}
          scratch: {inout: f32, shape: [4], overlaps: any}
    """
    kernel = """
        from cutlass import cute

        @cute.kernel
        def copy(source, out):
            out[0] = source[0]

        @cute.jit
        def host(sources, outs, scratch):
            copy(sources[0], outs[0]).launch(grid=1, block=1)
    """
    files = write_files(tmp_path, {"spec.yaml": spec, "kernel.py": kernel})
    lists = runtime.load(build_once("lists", files), evaluator=evaluator)["lists"]
    a, b, c = (raw("f32", 4) for _ in range(3))
    for _ in range(2):
        assert lists.supports([a, b], [a, b], a) and lists.supports([a, a], [b, c], c)
        assert not lists.supports([a, b], [b, a], c) and not lists.supports([a, a], [b, b], c)
