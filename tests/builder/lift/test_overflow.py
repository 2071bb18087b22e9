"""Arithmetic on sizes gives what unbounded integers would, or the call is refused."""

import functools
import itertools
import operator
import random

import pytest

from builder._lift.host import HostFunction, lift
from runtime._errors import Refusal
from runtime._formats.interpreter import run
from runtime._formats.operations import signed, unsigned
from runtime._formats.signature import Dim, ScalarRule, TensorRule
from tests.support.host_ir import FUNCTIONS, LAUNCH, host_function, lift_and_check

TOP = 2**31 - 1
PARAMETER = "a kernel's parameter"
TO_PARAMETER = f"store i32 %r, ptr %out\n {LAUNCH}"
SINKS = {
    PARAMETER: TO_PARAMETER,
    "the grid": f"store i32 %r, ptr %config\n {LAUNCH}",
    "the size of shared memory": f"""%bytes = sext i32 %r to i64
      %at = getelementptr i8, ptr %config, i64 24\n store i64 %bytes, ptr %at\n {LAUNCH}""",
    "a branch or a loop": f"""%big = icmp sgt i32 %r, 9
      br i1 %big, label %yes, label %no\nyes:\n {LAUNCH}\n br label %no\nno:""",
}


def over_dims(body, most=TOP):
    """A host function of a broadcast input's extents, m and n."""
    host, signature = host_function(body, m="i32", n="i32")
    tensor = TensorRule("x", "i8", False, 1, False, ("m", "n"), (0, 0))
    dims = tuple(Dim(name, 32, 1, most, 1) for name in "mn")
    signature = signature._replace(tensors=(tensor,), scalars=(), dims=dims)
    return HostFunction(host.module, host.name, [("m",), ("n",)]), signature


def passed(program, *variables):
    (launch,) = run(program, [unsigned(value, 64) for value in variables], FUNCTIONS)
    return int.from_bytes(launch.params[0][:4], "little", signed=True)


@pytest.mark.parametrize("place", SINKS)
def test_a_product_is_refused_wherever_it_goes(place):
    program, _ = lift_and_check(*over_dims(f"%r = mul i32 %m, %n\n {SINKS[place]}"))
    assert len(run(program, [0, 300, 7], FUNCTIONS)) == 1
    with pytest.raises(Refusal) as caught:
        run(program, [0, 65536, 65537], FUNCTIONS)
    may_wrap = place in (PARAMETER, "a branch or a loop")
    assert str(caught.value) == (
        f"`m * n` overflows 32 bits on its way to {place}, with m = 65536, n = 65537: expected at "
        f"most {TOP}, and at least {-TOP - 1}. Split the call, or have the host function compute "
        "it as Int64"
    ) + may_wrap * (
        ". If it is meant to wrap, compute it as Int64 and mask it, as in `& 0xFFFFFFFF`"
    )


@pytest.mark.parametrize(("most", "checks"), [(46340, 0), (46341, 1)])
def test_what_the_bounds_prove_costs_nothing(most, checks):
    program, _ = lift(*over_dims(f"%r = mul i32 %m, %n\n {TO_PARAMETER}", most))
    assert [instruction[0] for instruction in program.code].count("require") == checks


def test_an_overflow_that_the_launch_does_not_depend_on_is_harmless():
    body = f"""%product = mul i32 %m, %n
      %few = icmp slt i32 %m, 100
      %chosen = select i1 %few, i32 %product, i32 7
      %low = and i32 %product, 255
      %up = add i32 %m, %n
      %down = sub i32 %up, %n
      %sum = add i32 %chosen, %low
      %r = sub i32 %down, %sum\n {TO_PARAMETER}"""
    program, _ = lift_and_check(*over_dims(body))
    assert passed(program, 0, TOP, TOP) == TOP - 7 - 1
    with pytest.raises(Refusal, match=r"`m \* n` overflows"):
        passed(program, 0, 99, TOP)


def test_an_overflow_is_carried_round_a_loop():
    body = f"""br label %top
    top:
      %i = phi i32 [ 0, %start ], [ %next, %body ]
      %r = phi i32 [ 1, %start ], [ %power, %body ]
      %more = icmp slt i32 %i, %n
      br i1 %more, label %body, label %done
    body:
      %next = add i32 %i, 1
      %power = mul i32 %r, %m
      br label %top
    done:\n {TO_PARAMETER}"""
    program, _ = lift_and_check(*over_dims(body))
    assert passed(program, 0, 2, 30) == 2**30
    for passes in (31, 40):  # After 32, the product is zero and overflows no more.
        with pytest.raises(Refusal, match="overflows 32 bits"):
            passed(program, 0, 2, passes)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("%t = sub i32 0, %n\n %r = urem i32 %t, %n", lambda n: 2**32 % n),
        ("%t = sub i32 0, %n\n %q = udiv i32 %t, %n\n %r = add i32 %q, 1", lambda n: 2**32 // n),
        (
            "%d = zext i32 %n to i64\n %q = udiv i64 -1, %d\n %t = add i64 %q, 1\n"
            "%r = trunc i64 %t to i32",
            lambda n: -(-(2**64) // n),
        ),
    ],
)
def test_a_dividers_reciprocal_wraps(body, expected):
    program, _ = lift_and_check(*over_dims(f"{body}\n {TO_PARAMETER}"))
    for n in (1, 2, 7, 2**30 + 1, TOP):
        assert passed(program, 0, 1, n) == signed(expected(n), 32)


def over_scalars(body, dtype):
    kind = dtype.replace("u", "i")
    host, signature = host_function(f"{body}\n {TO_PARAMETER}", a=kind, b=kind)
    rules = tuple(ScalarRule(name, dtype, None, None, None, 1) for name in "ab")
    return lift_and_check(host, signature._replace(scalars=rules))[0]


A, B = 2**31 - 5, 1_000_003


@pytest.mark.parametrize(
    ("dtype", "body", "expected"),
    [
        ("u32", "%r = mul i32 %a, %b", A * B),
        ("i32", "%r = mul i32 %a, -1640531535", A * 0x9E3779B1),
        ("i32", "%t = mul i32 %a, 1664525\n %r = add i32 %t, %b", A * 1664525 + B),
        ("i32", "%t = shl i32 %a, 13\n %r = xor i32 %t, %a", A << 13 ^ A),
        ("u32", "%t = mul i32 %a, 31\n %r = mul i32 %t, %b", A * 31 * B),
        ("u64", "%t = mul i64 %a, %b\n %r = trunc i64 %t to i32", A * B),
        (
            "i64",
            "%t = mul i64 %a, %b\n %u = and i64 %t, 4294967295\n %r = trunc i64 %u to i32",
            A * B,
        ),
    ],
)
def test_seeds_wrap(dtype, body, expected):
    assert passed(over_scalars(body, dtype), A, 1, B, 1) == signed(expected, 32)


def test_a_signed_seed_may_be_split_into_words():
    body = """%r = trunc i64 %a to i32\n %top = ashr i64 %a, 32\n %high = trunc i64 %top to i32
      %at = getelementptr i8, ptr %out, i64 4\n store i32 %high, ptr %at"""
    (launch,) = run(over_scalars(body, "i64"), [0xFEDC_BA98_8765_4321, 1, 0, 1], FUNCTIONS)
    assert launch.params[0][:8] == 0xFEDC_BA98_8765_4321.to_bytes(8, "little")


@pytest.mark.parametrize(
    ("dtype", "body", "small"),
    [
        ("i32", "%r = mul i32 %a, %b", 63),
        ("i32", "%r = add i32 %a, %b", 16),
        ("i32", "%r = mul i32 %a, %a", 81),
        ("i32", "%r = mul i32 %a, 4096", 9 * 4096),
        ("i32", "%t = add i32 %a, 1\n %r = mul i32 %t, %b", 70),
        ("i32", "%t = add i32 %a, 127\n %r = sdiv i32 %t, 128", 1),
        ("i32", "%r = shl i32 %b, %a", 7 << 9),
        ("i64", "%t = mul i64 %a, %b\n %r = trunc i64 %t to i32", 63),
    ],
)
def test_signed_scalars_that_are_used_as_counts_do_not(dtype, body, small):
    program = over_scalars(body, dtype)
    assert passed(program, 9, 1, 7, 1) == small
    with pytest.raises(Refusal, match=f"overflows .* a = {A}"):
        passed(program, A, 1, B, 1)


def over_both(body, dtype):
    """A host function of the dims m and n, and of a scalar s."""
    _, with_dims = over_dims("")
    host, signature = host_function(body, m="i32", n="i32", s=dtype.replace("u", "i"))
    scalar = signature.scalars[2]._replace(dtype=dtype)
    inputs = [("m",), ("n",), ("s.value",)]
    return HostFunction(host.module, host.name, inputs), with_dims._replace(scalars=(scalar,))


def chain(*steps):
    """Each step may use the one before as `_`. The last is %r."""
    names = [*(f"%t{i}" for i in range(len(steps) - 1)), "%r"]
    lines = (
        f"{name} = {step.replace('_', names[i - 1])}\n"
        for i, (name, step) in enumerate(zip(names, steps, strict=True))
    )
    return "".join(lines)


def result_of(program, signature, place, m, n, s):
    given = {"m": m, "n": n, "s.value": unsigned(s, 64 if s > 0 else 32), "s.given": 1}
    (launch,) = run(program, [given.get(name, 0) for name in signature.variables], FUNCTIONS)
    word = int.from_bytes(launch.params[0][:4], "little", signed=True)
    return launch.grid[0] if place == "the grid" else word


def caller(dtype, steps, place=PARAMETER):
    host, signature = over_both(chain(*steps) + SINKS[place], dtype)
    return functools.partial(result_of, lift_and_check(host, signature)[0], signature, place)


@pytest.mark.parametrize("place", [PARAMETER, "the grid"])
@pytest.mark.parametrize(
    ("dtype", "steps", "small"),
    [
        ("i32", [f"mul i32 %m, {4097 * 4097}", "sdiv i32 _, 1024"], 2 * 4097 * 4097 // 1024),
        ("i32", [f"mul i32 %m, {257**3}"], 2 * 257**3),
        ("i32", [f"mul i32 %m, {2**29 + 1}"], 2**30 + 2),
        ("i32", [f"mul i32 %s, {4097 * 4097}"], 5 * 4097 * 4097),
        ("i32", ["mul i32 %s, 50257"], 5 * 50257),
        ("i32", ["mul i32 %s, 49", "mul i32 _, %n"], 735),
        ("i32", ["mul i32 %s, %n", "mul i32 %s, 49", "add i32 %t0, _"], 260),
        ("i32", ["add i32 %s, %m"], 7),
        ("u32", ["mul i32 %s, %n"], 15),
        ("u32", ["shl i32 %s, 2", "mul i32 _, %n"], 60),
        ("u32", ["add i32 %s, %n", "sdiv i32 _, %n"], 2),
        ("u32", ["mul i32 %m, %n", "add i32 _, %s"], 11),
        ("i32", ["mul i32 %m, %n", "and i32 _, 2147482624", "sdiv i32 _, 1024"], 0),
        ("i32", ["shl i32 %m, 16", "or i32 _, %n"], 2 << 16 | 3),
        ("i32", [f"sdiv i32 {TOP}, %m", "mul i32 _, %n", "mul i32 _, %n"], None),
    ],
)
def test_what_shows_no_sign_of_wrapping_on_purpose_is_a_size(place, dtype, steps, small):
    call = caller(dtype, steps, place)
    if small is not None:
        assert call(2, 3, 5) == small
    with pytest.raises(Refusal, match=f"overflows 32 bits on its way to {place}.* Split the call"):
        call(40000, 128256, TOP - 4)


def test_an_unsigned_count_times_a_dim_must_fit_a_signed_word():
    call = caller("u32", ["shl i32 %s, 2", "mul i32 _, %n"])
    for s in (2**29, 2**30):  # With the second, the shift alone wraps to zero.
        with pytest.raises(Refusal, match="overflows 32 bits"):
            call(1, 1, s)


GOLDEN, M, N, S = 0x9E3779B9, 40000, 128256, 2**31 - 5
HASHES = [
    ("u32", ["add i32 %s, %n", "add i32 _, %s"], 2 * S + N),
    ("u32", [f"mul i32 %n, {signed(GOLDEN, 32)}", "add i32 %s, _"], S + N * GOLDEN),
    ("u32", ["mul i32 %s, 48271", "add i32 _, %n"], S * 48271 + N),
    ("i32", ["add i32 %s, %n", "mul i32 _, 1103515245"], (S + N) * 1103515245),
    ("i32", ["mul i32 %m, %n", "xor i32 _, %s"], M * N ^ S),
    ("i32", ["mul i32 %m, %n", "and i32 _, 65535"], M * N & 65535),
    (
        "u64",
        ["sext i32 %n to i64", "mul i64 %s, _", "mul i64 _, %s", "trunc i64 _ to i32"],
        S * N * S,
    ),
    (
        "i64",
        ["mul i64 %s, %s", "mul i64 _, %s", "lshr i64 _, 32", "trunc i64 _ to i32"],
        S**3 >> 32,
    ),
]


@pytest.mark.parametrize(("dtype", "steps", "expected"), HASHES)
def test_a_hash_wraps_into_a_parameter_but_never_into_the_grid(dtype, steps, expected):
    assert caller(dtype, steps)(M, N, S) == signed(expected, 32)
    with pytest.raises(Refusal, match=r"overflows .* on its way to the grid"):
        caller(dtype, steps, "the grid")(M, N, S)


def test_a_fast_divider_may_compute_the_grid():
    steps = [
        "zext i32 %n to i64",
        "udiv i64 4294967295, _",
        "add i64 _, 1",
        "trunc i64 _ to i32",
        "zext i32 _ to i64",
        "zext i32 %m to i64",
        "mul i64 _, %t4",
        "lshr i64 _, 32",
        "trunc i64 _ to i32",
    ]
    call = caller("i32", steps, "the grid")
    assert [call(1000, n, 0) for n in (2, 7)] == [500, 142]


def test_a_floats_sign_is_no_overflow():
    call = caller("i32", ["sitofp i32 %s to float", "fneg float _", "bitcast float _ to i32"])
    assert call(1, 1, 2) == signed(0xC000_0000, 32)


@pytest.mark.parametrize("place", SINKS)
@pytest.mark.parametrize(
    "steps",
    [["mul i32 65536, 65537"], ["shl i32 3, 30", "shl i32 _, 2"], ["trunc i64 4294967297 to i32"]],
)
def test_constants_that_overflow_refuse_the_call(place, steps):
    with pytest.raises(Refusal, match=f"overflows 32 bits on its way to {place}"):
        caller("i32", [*steps, "add i32 _, %m"], place)(1, 1, 1)


def test_constants_may_be_hashed():
    call = caller("i32", [f"mul i32 77, {signed(GOLDEN, 32)}", "add i32 _, %m"])
    assert call(1, 1, 1) == signed(77 * GOLDEN + 1, 32)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "sdiv": quotient,
    "srem": lambda a, b: a - quotient(a, b) * b,
    "smin": min,
    "smax": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
FORMS = (
    *(form for form in MEANINGS if form != "xor"),
    "mul",
    "mul",
    "add",
    "cast",
    "select",
    "phi",
)
CONSTANTS = (1, 2, 3, -3, 49, 127, 128, -64, 4096, 50257, -(2**25), 4097**2, 257**3)
MASKS = (0x7FFFFC00, 0xFF00, -128)
# A parameter that is made with these may wrap. A grid may not.
HASH_FORMS, HASH_CONSTANTS, LOW_MASKS = ("xor",), (1664525, 1103515245), (255, TOP)


class Formula:
    """Random signed arithmetic in 32 and 64 bits, as IR and in unbounded integers."""

    def __init__(self, seed, hashes, dtype):
        self.hashes, self.dtype = hashes, dtype
        self.random, self.names = random.Random(seed), (f"%v{i}" for i in itertools.count())
        self.lines, self.steps, self.label = [], [], "%start"
        self.result = self.term(32, 4)

    def define(self, bits, text, meaning, *operands):
        self.lines.append(f"{(name := next(self.names))} = {text}")
        self.steps.append((name, bits, meaning, operands))
        return name

    def term(self, bits, depth):
        pick = self.random.choice
        if bits == 32 and (depth <= 0 or self.random.random() < 0.1):
            leaf = pick(("%m", "%n", "%s")) if self.random.random() < 0.95 else pick(CONSTANTS)
            if leaf == "%s" and self.dtype == "u32":  # Alone, it would be a seed.
                return self.define(32, "mul i32 %s, %n", operator.mul, "%s", "%n")
            return leaf
        form = pick(FORMS + self.hashes * HASH_FORMS) if depth > 0 else "cast"
        if form == "cast":
            a = self.term(96 - bits, depth - 1)
            text = f"sext i32 {a} to i64" if bits == 64 else f"trunc i64 {a} to i32"
            return self.define(bits, text, int, a)
        a = self.term(bits, depth - 1)
        is_fixed = self.random.random() < 0.35
        plain, hashing = (MASKS, LOW_MASKS) if form == "and" else (CONSTANTS, HASH_CONSTANTS)
        fixed = plain + self.hashes * hashing
        b = pick(fixed) if is_fixed or form == "and" else self.term(bits, depth - 1)
        if form in ("select", "phi"):
            hashes = self.hashes
            self.hashes &= form == "select"  # A phi's condition is a branch.
            tested, self.hashes = self.term(32, depth - 2), hashes
            return self.choice(form, bits, a, b, tested)
        if form in ("smin", "smax"):
            text = f"call i{bits} @llvm.{form}.i{bits}(i{bits} {a}, i{bits} {b})"
            return self.define(bits, text, MEANINGS[form], a, b)
        return self.define(bits, f"{form} i{bits} {a}, {b}", MEANINGS[form], a, b)

    def choice(self, form, bits, a, b, tested):
        limit = self.random.choice((0, 100, 70000, "%m"))
        less = self.define(32, f"icmp slt i32 {tested}, {limit}", operator.lt, tested, limit)
        text = f"select i1 {less}, i{bits} {a}, i{bits} {b}"
        if form == "phi":
            yes, join = next(self.names), next(self.names)
            self.lines += [f"br i1 {less}, label {yes}, label {join}", f"{yes[1:]}:"]
            self.lines += [f"br label {join}", f"{join[1:]}:"]
            text, self.label = f"phi i{bits} [ {a}, {yes} ], [ {b}, {self.label} ]", join
        return self.define(bits, text, lambda c, x, y: x if c else y, less, a, b)

    def evaluate(self, m, n, s):
        """The true result, and whether every step of it fits."""
        values, fits = {"%m": m, "%n": n, "%s": s}, True
        for name, bits, meaning, operands in self.steps:
            values[name] = meaning(*(values.get(operand, operand) for operand in operands))
            fits &= values[name] == signed(values[name], bits)
        return values.get(self.result, self.result), fits


SIZES = (1, 2, 7, 100, 4097, 46341, 65536, 2**24 + 1, 2**30, TOP - 127, TOP)


@pytest.mark.parametrize(
    ("place", "dtype", "first"),
    [
        (PARAMETER, "i32", 0),
        (PARAMETER, "u32", 100),
        ("the grid", "i32", 200),
        ("the grid", "u32", 300),
    ],
)
def test_random_formulas_are_right_or_refused(place, dtype, first):
    taken = refused = 0
    for seed in range(first, first + 100):
        formula = Formula(seed, place == "the grid", dtype)
        body = "\n".join([*formula.lines, f"%r = add i32 {formula.result}, 0", SINKS[place]])
        host, signature = over_both(body, dtype)
        program, _ = lift(host, signature)
        for m, n in itertools.product(SIZES, repeat=2):
            s = formula.random.choice(SIZES) * formula.random.choice(
                (1, -1 if dtype == "i32" else 1)
            )
            try:
                expected, fits = formula.evaluate(m, n, s)
            except ZeroDivisionError:
                continue
            if place == "the grid" and -TOP - 1 <= expected < 0:
                continue  # No launch has such a grid.
            try:
                assert result_of(program, signature, place, m, n, s) == expected, (seed, m, n, s)
                taken += 1
            except Refusal:
                assert not fits, (seed, m, n, s)
                refused += 1
    assert min(taken, refused) > 1000
