"""Seeded property tests: the native evaluator does just what the Python one does."""

import fractions
import math
import random

import numpy
import pytest

import runtime
from runtime import _native
from runtime._cuda.contexts import Context
from runtime._cuda.readdressing import readdressing
from runtime._cuda.router import Router
from runtime._dispatch.checks import check_arguments
from runtime._errors import Refusal
from runtime._formats.dtypes import DTYPES, SCALAR_DTYPES
from runtime._formats.operations import FLOAT_FORMATS, OPERATIONS, float_to_bits
from runtime._formats.plan import ATTRIBUTES, CONTROL, MapSite, Message, Program, TensorMap
from runtime._formats.signature import Dim, PointerRule, ScalarRule, TensorRule, compact_strides
from tests.support.crafted import STOP, Crafter, signature, site, tag_of, write_bundle
from tests.support.recording_driver import Gpu

WORDS = [ScalarRule(name, "u64", None, None, None, 1) for name in "abc"]
REALS = [0.0, -0.0, 1.0, -1.5, 2.5, 0.1, 1e-8, 1e-40, 65504, 65520, 3.4e38, 3.5e38, 2.0**63, 1e300]
REALS += [-(2.0**31), 2.0**24 + 1, 5e-324, math.inf, -math.inf, math.nan]


@pytest.fixture(scope="module")
def crafter(probe_bundle):
    return Crafter(probe_bundle)


def elsewhere(pick, value):
    if not isinstance(value, runtime.Tensor):
        return value
    address = pick.choice((value.address, 0, 4100, 4096, *[value.address + (1 << 30)] * 3))
    return runtime.Tensor(
        address + pick.choice((0, 0, 0, 16)), value.dtype, value.shape, value.strides
    )


@pytest.fixture
def both(driver, monkeypatch):
    """`both(folder)` gives a function that makes a call under each evaluator, and compares."""
    entries, launched_by_python = [], []

    def count(owner, name, log):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (log.append(name), method(*args))[1])

    count(Router, "_call_in_python", entries)
    count(Context, "launch", launched_by_python)

    def open_both(folder):
        bundles = [runtime.load(folder, evaluator=name) for name in ("python", "native")]
        bundles[0].preload()
        pick = random.Random(0)

        def outcome(kernel, kwargs):
            entries.clear()
            launched_by_python.clear()
            try:
                kernel(**kwargs, stream=7)
            except runtime.CallError:
                assert driver.launches() == []
                return None
            return driver.launches()

        def call(name, **kwargs):
            expected, actual = (outcome(bundle[name], kwargs) for bundle in bundles)
            assert actual == expected, kwargs
            assert not launched_by_python, kwargs
            # Now that it has a route, it decides alone.
            for _ in range(3):
                assert outcome(bundles[1][name], kwargs) == expected, kwargs
                assert expected is None or not entries, f"it declined a good call: {kwargs}"
            # And now it may remember the launches, which must not carry over to other addresses.
            for _ in range(3 * any(isinstance(x, runtime.Tensor) for x in kwargs.values())):
                moved = {key: elsewhere(pick, value) for key, value in kwargs.items()}
                python, native = (outcome(bundle[name], moved) or [] for bundle in bundles)
                assert native == python, moved
            return expected

        return call

    return open_both


def test_a_declined_call_is_seen(both, crafter, tmp_path):
    """The control: only Python reads a Fraction."""
    rule = ScalarRule("s", "f32", None, None, None, 1)
    call = both(write_bundle(tmp_path, crafter.part([crafter.plan(signature(scalars=[rule]))])))
    with pytest.raises(AssertionError, match="declined a good call"):
        call("k", s=fractions.Fraction(1, 3))


@pytest.mark.parametrize("dtype", SCALAR_DTYPES)
def test_numpy_numbers_are_read_as_pythons_own(both, crafter, tmp_path, dtype):
    arguments = signature(
        (), [PointerRule("p", "f32", 8)], [ScalarRule("s", dtype, *[None] * 3, 1)]
    )
    call = both(write_bundle(tmp_path, crafter.part([crafter.plan(arguments)])))
    integers = [numpy.dtype(f"{sign}{size}").type for sign in "iu" for size in "1248"]
    numbers = [
        kind(n) for kind in integers for n in (1, numpy.iinfo(kind).max, numpy.iinfo(kind).min)
    ]
    numbers += [
        kind(n) for kind in (numpy.half, numpy.single, numpy.double) for n in (1e-5, 3, "inf")
    ]
    results = []
    for number in [*numbers, numpy.True_, numpy.False_]:
        results.append(call("k", s=number, p=numpy.uint64(4096)))
        assert results[-1] == call("k", s=number.item(), p=4096)
    assert sum(map(bool, results)) > 10


def some_word(pick):
    match pick.randrange(5):
        case 0:
            return pick.randrange(70)
        case 1:
            return (
                (1 << pick.choice((7, 8, 15, 16, 24, 31, 32, 53, 63, 64))) + pick.randint(-2, 1)
            ) % 2**64
        case 2:
            return float_to_bits(pick.choice(list(FLOAT_FORMATS)), pick.choice(REALS))
        case 3:
            return float_to_bits(pick.choice(list(FLOAT_FORMATS)), pick.gauss(0, 30))
    return pick.getrandbits(64) >> pick.choice((0, 0, 32, 48))


def kinds_for(operation):
    return (
        list(FLOAT_FORMATS)
        if OPERATIONS[operation].on_floats
        else ["i1", "i8", "i17", "i32", "i64"]
    )


def test_both_know_the_same_operations():
    assert sorted(_native.OPERATIONS) == sorted([*OPERATIONS, *CONTROL])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_operation(both, crafter, tmp_path, operation):
    parts, one, result = [], 6, 7
    for kind in kinds_for(operation):
        step = (operation, kind, result, *(0, 2, 4)[: OPERATIONS[operation].arity])
        program = Program(8, (1,), (step, ("launch", "", 0), STOP), (), (site(result, one),), ())
        parts.append(crafter.part([crafter.plan(signature(scalars=WORDS), program)], name=kind))
    call, pick = both(write_bundle(tmp_path, *parts)), random.Random(operation)
    results = [
        call(kind, **{name: some_word(pick) for name in "abc"})
        for kind in kinds_for(operation)
        for _ in range(40)
    ]
    assert len({tuple(launches[0].params) for launches in results if launches}) > 1


def random_program(pick):
    constants = (0, 1, 2, 16, 32, 256, *(some_word(pick) for _ in range(4)))
    registers, length = 6 + len(constants) + 24, pick.randrange(4, 30)
    anything = lambda: pick.randrange(registers)  # noqa: E731
    small = lambda: pick.choice([7] * 24 + [8, 8, 6, anything()])  # noqa: E731
    sites = [
        site(anything(), 7)._replace(
            grid=(pick.choice((8, 9, 9, 10, 11, anything())), small(), small()),
            block=(pick.choice((10, small())), small(), small()),
            shared_bytes=small(),
            attributes=tuple(
                (key, *(small() for _ in range(ATTRIBUTES[key][1])))
                for key in pick.sample(sorted(ATTRIBUTES), pick.randrange(4))
            ),
        )
        for _ in range(3)
    ]
    lists = (10, small()), (pick.choice((9, 11, anything())),), (small(), 9), (7, 7)
    maps = (MapSite(registers - 16, TensorMap(small(), pick.choice((11, 0)), *lists, 6, 7, 8, 6)),)
    code = []
    for position in range(length):
        target = pick.randint(position + 1, length) if pick.random() < 0.93 else position
        operation = pick.choice(list(OPERATIONS))
        operands = [anything() for _ in range(OPERATIONS[operation].arity)]
        arithmetic = (operation, pick.choice(kinds_for(operation)), pick.randrange(16, registers))
        control = [
            ("launch", "", pick.randrange(3)),
            ("branch", "", anything(), min(position + 1, length), max(target, 1)),
            ("jump", "", max(target, position + 1)),
            ("require", "", small(), 0),
            ("encode", "", 0),
        ]
        code.append(pick.choice(control) if pick.random() < 0.35 else (*arithmetic, *operands))
    code += [("launch", "", 0), STOP]
    return Program(registers, constants, tuple(code), (Message("", "no", ()),), tuple(sites), maps)


@pytest.mark.parametrize("gpu", [(Gpu(), "sm_90a"), (Gpu(10, 0), "sm_100a")], ids=lambda x: x[1])
def test_random_programs(both, crafter, driver, tmp_path, gpu, monkeypatch):
    driver.reset(gpu[0])
    pick = random.Random(gpu[1])
    plans = [crafter.plan(signature(scalars=WORDS), random_program(pick)) for _ in range(60)]
    parts = [crafter.part([plan], f"k{i}", gpu[1]) for i, plan in enumerate(plans)]
    call = both(write_bundle(tmp_path, *parts))
    results = [
        call(part.kernel, **{name: some_word(pick) for name in "abc"})
        for part in parts
        for _ in "123"
    ]
    assert 30 < sum(map(bool, results)) < len(results) - 30


def test_random_programs_on_addresses(both, crafter, tmp_path):
    """Addresses take the first registers, so they reach grids, branches and descriptors."""
    pick = random.Random(0)
    tensors = [TensorRule(name, "u8", False, 1, False, (4,), None) for name in "xy"]
    arguments = signature(tensors, scalars=WORDS[:2])
    plans = [crafter.plan(arguments, random_program(pick)) for _ in range(3000)]
    plans = [plan for plan in plans if (found := readdressing(plan)) and len(found[0].code) > 1][
        :80
    ]
    parts = [crafter.part([plan], f"k{i}") for i, plan in enumerate(plans)]
    call = both(write_bundle(tmp_path, *parts))
    x, y = (runtime.Tensor(address, "u8", (4,)) for address in (256, 1024))
    assert sum(bool(call(part.kernel, x=x, y=y, a=2, b=16)) for part in parts) > 15


@pytest.mark.parametrize(
    "code",
    [
        [("move", "i64", 2, 0), ("launch", "", 0), ("move", "i64", 2, 1)],
        [("add", "i64", 2, 0, 3), ("move", "i64", 3, 1), ("launch", "", 0)],
        [("branch", "", 3, 1, 2), ("move", "i64", 2, 0), ("launch", "", 0)],
        [("and", "i1", 3, 0, 1), ("branch", "", 3, 2, 3), ("launch", "", 0)],
        [("launch", "", 0), ("add", "i64", 2, 0, 1)],
        [("move", "i64", 3, 1), ("launch", "", 0), ("branch", "", 2, 0, 3)],
    ],
)
def test_a_plan_whose_registers_would_mislead_is_run_whole(crafter, code):
    arguments = signature([TensorRule("x", "u8", False, 1, False, (4,), None)])
    program = Program(4, (1,), (*code, STOP), (), (site(2, 1),), ())
    assert readdressing(crafter.plan(arguments, program)) is None


def random_signature(pick):
    dims, tensors = {}, []

    def term(name, as_extent):
        bits = pick.choice((32, 64))
        low = pick.choice((0, 1, 1, 2) if as_extent else (0, 0, -64))
        high = pick.choice((64, (1 << bits - 1) - 1, (1 << bits - 1) - 1))
        multiple = pick.choice((1, 1, 1, 2, 3) if as_extent else (1, 8, 3))
        return dims.setdefault(name, Dim(name, bits, low, high, multiple)).name

    for name in "xyz"[: pick.randint(1, 3)]:
        rank = pick.randrange(4)
        shape = [
            pick.choice((1, 6)) if pick.random() < 0.3 else term(pick.choice("mn"), True)
            for _ in range(rank)
        ]
        strides = None
        if pick.random() < 0.7:
            names = (
                pick.choice((f"{name}{axis}", f"{name}{axis}", "pitch")) for axis in range(rank)
            )
            strides = tuple(1 if pick.random() < 0.3 else term(n, False) for n in names)
        written, large = pick.random() < 0.5, pick.random() < 0.5
        dtype, align = pick.choice(list(DTYPES)), pick.choice((1, 16))
        tensors.append(TensorRule(name, dtype, written, align, large, tuple(shape), strides))
    dtype = DTYPES[pick.choice(SCALAR_DTYPES)]
    one = 1.0 if dtype.is_float else 1
    limits = [pick.choice((None, None, value)) for value in (one, one - one, one)]
    scalar = ScalarRule("s", dtype.name, *limits, 1 if dtype.is_float else pick.choice((1, 1, 3)))
    pointers = [PointerRule("p", "f32", 8, pick.random() < 0.5)] * (pick.random() < 0.3)
    return signature(tensors, pointers, [scalar], dims.values())


def nearly_right_call(pick, signature):
    def rarely(odd_values, usual):
        return pick.choice(odd_values) if pick.random() < 0.03 else usual

    sizes = {name: rarely((2**31, 2**40), pick.choice((0, 1, 1, 6, 6, 6, 12, 12))) for name in "mn"}
    kwargs = {}
    for rule in signature.tensors:
        shape = [rarely((0, 5), sizes.get(term, term)) for term in rule.shape]
        shape = rarely([[*shape, 1]], shape)
        strides = [min(s, 2**62) for s in compact_strides(tuple(shape))]
        for axis, term in enumerate(rule.strides or ()):
            free = 24 if term == "pitch" else pick.choice((0, 24, 24, 48, -24, 2400, 24**7, 24**13))
            strides[axis] = term if isinstance(term, int) else free
        strides = [
            rarely((2, -(2**63)), s) if n > 1 else pick.randrange(99)
            for n, s in zip(shape, strides, strict=True)
        ]
        address = rarely((0, 4100), 4096 * pick.randint(1, 99))
        tensor = runtime.Tensor(address, rarely(list(DTYPES), rule.dtype), shape, strides)
        kwargs[rule.name] = rarely([None], tensor)
    odd = [*REALS, -1, 255, 256, 2**31, 2**63, 2**64 - 1, -(2**63), True, None]
    kwargs["s"] = pick.choice(odd) if pick.random() < 0.3 else pick.choice((0, 0, 1, 3))
    if signature.pointers:
        pointers = (4096, 4096, 2**64 - 8, runtime.Tensor(64, "f32", (2,)))
        kwargs["p"] = rarely((0, 4, -8, 1.5, runtime.Tensor(64, "i8", ())), pick.choice(pointers))
    return kwargs


@pytest.mark.parametrize("seed", range(4))
def test_random_signatures(both, crafter, tmp_path, seed):
    pick = random.Random(seed)
    signatures = {f"k{i}": random_signature(pick) for i in range(60)}
    parts = [crafter.part([crafter.plan(s)], name) for name, s in signatures.items()]
    call = both(write_bundle(tmp_path, *parts))
    results = [
        call(n, **nearly_right_call(pick, s)) for n, s in signatures.items() for _ in range(20)
    ]
    assert min(results.count(None), sum(map(bool, results))) > 150 and results.count([]) > 5


@pytest.mark.parametrize("seed", range(3))
def test_dispatch_equals_trying_every_variant_in_order(both, crafter, tmp_path, seed):
    pick, signatures = random.Random(seed), []
    for _ in range(300):
        low, limit = pick.randrange(40), pick.choice((None, pick.randint(-9, 9)))
        dims = [Dim("m", 32, low, low + pick.randrange(4, 12), pick.choice((1, 1, 2)))]
        width = pick.choice((4, 8, 12, "n"))
        dims += [Dim("n", 32, 1, pick.choice((6, 10)), 1)] * (width == "n")
        dtype, align = pick.choice(("f16", "f32")), pick.choice((4, 16))
        tensors = [TensorRule("x", dtype, True, align, False, ("m", width), None)]
        tensors += [TensorRule("y", "i8", False, 1, False, (2,), None)] * (pick.random() < 0.3)
        scalars = [ScalarRule("s", "i32", 0, limit, limit and limit + 3, 1)]
        signatures.append(signature(tensors, (), scalars, dims))
    plans = [crafter.plan(s, tag=index) for index, s in enumerate(signatures)]
    call = both(write_bundle(tmp_path, crafter.part(plans)))

    def fixed(index):
        return sum(type(term) is int for rule in signatures[index].tensors for term in rule.shape)

    def winner(values):
        for index in sorted(range(len(signatures)), key=lambda index: -fixed(index)):
            try:
                return [] if check_arguments(signatures[index], values) is None else [index]
            except Refusal:
                continue
        return None

    taken = 0
    for _ in range(500):
        shape = pick.randrange(55), pick.choice((0, 3, 4, 4, 8, 9, 12, 13))
        x = runtime.Tensor(pick.choice((256, 260)), pick.choice(("f16", "f32", "f32", "i8")), shape)
        y = pick.choice((None, None, runtime.Tensor(64, "i8", (2,))))
        values = {"x": x, "y": y, "s": pick.choice((None, pick.randint(-12, 12)))}
        launches = call("k", **values)
        assert (launches and list(map(tag_of, launches))) == winner(values), values
        taken += bool(launches)
    assert taken > 100
