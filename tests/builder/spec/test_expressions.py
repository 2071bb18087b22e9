"""Expressions mean what they mean in Python, at build time and at run time."""

import json
import math
import random
import struct

import pytest

import runtime
from builder._spec.expressions import compile_expression
from builder._spec.operators import Invalid
from runtime._formats.dtypes import DTYPES
from tests.support.arrays import raw
from tests.support.commands import write_files

FUNCTIONS = {"gcd": math.gcd, "ceil_div": lambda a, b: -(-a // b)}
FORMS = [
    *(f"({{}} {symbol} {{}})" for symbol in "+ - * // % & | ^ < <= > >= == != and or".split()),
    *(f"{name}({{}}, {{}})" for name in ("min", "max", "gcd", "ceil_div")),
    *("(-{})", "(not {})", "abs({})", "({} << 2)", "({} >> 1)", "({} ** 2)"),
    *("({} if {} else {})", "({} < {} <= {})", "({} in [{}, 3])", "({} not in ({}, 0))"),
    *("({} / 4 < {})", "({} * 0.5 >= {})", "[{}, {}][1]"),
]


def generate(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "a", "b", "2", "3", "7"])
    form = rng.choice(FORMS)
    return form.format(*(generate(rng, rng.randrange(depth)) for _ in range(form.count("{}"))))


def in_python(text, **names):
    """None where Python divides by zero."""
    try:
        return eval(text, {**FUNCTIONS, **names})
    except ZeroDivisionError:
        return None


def evaluate(text, **names):
    return compile_expression(text, names, set())(names)


def test_build_time_expressions_equal_pythons():
    rng = random.Random(0)
    for _ in range(3000):
        text, names = generate(rng, 4), {"a": rng.randint(-9, 9), "b": rng.randint(-9, 9)}
        if (expected := in_python(text, **names)) is None:
            with pytest.raises(Invalid, match="division by zero"):
                evaluate(text, **names)
        else:
            assert evaluate(text, **names) == expected, (text, names)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bits(dtype) + bits(fp4)", 20),
        ("dtype == torch.bfloat16 and dtype != f16", True),
        ("dtype in ['bfloat16', 'f16']", True),
        ("target in ['sm90a', 'sm_80'] and target != 'sm_90'", True),
        ("target == '9.0a'", True),
        ("len(tile) * max(tile) + tile[-1]", 320),
        ("tile == [128, 64]", True),
        ("null is None and tile != none", True),
        ("true and not False", True),
        ("1_024 * 2 ** -1", 512.0),
    ],
)
def test_dtypes_targets_and_lists(text, expected):
    assert evaluate(text, dtype=DTYPES["bf16"], target="sm_90a", tile=(128, 64)) == expected


KERNEL = """
from cutlass import Int32, Int64, cute


@cute.kernel
def put(out, value: Int64):
    out[0] = value


@cute.jit
def echo(out, value: Int64, a: Int32, b: Int32, x=None, y=None, bias=None):
    put(out, value).launch(grid=1, block=1)
"""
_rng = random.Random(1)
EXPRESSIONS = [
    *("a // b", "a % b", "ceil_div(a, b)", "gcd(a, b)", "a >> 1", "b and a // b", "a or b"),
    *("a % b if b else -1", "a / b > 0.5", "0 < b < 9 // b", "(a > 0) + (b > 0)", "a ** 3"),
    *(text for text in (generate(_rng, 4) for _ in range(30)) if in_python(text, a=5, b=11)),
]
PAIRS = [(a, b) for a in (-7, -1, 0, 2, 3, 8) for b in (-3, -1, 0, 1, 2, 7)]
HEAD = """
entry: kernel.py:echo
targets: sm_90a
args:
  out: {output: i64, shape: [1]}
  a: {scalar: i32}
  b: {scalar: i32}
"""


def chosen_by_case(expressions):
    return json.dumps(
        " ".join(f"{e} if case == {i} else" for i, e in enumerate(expressions)) + " 0"
    )


@pytest.fixture(scope="module")
def folder(build_once, tmp_path_factory):
    cases = f"matrix: {{case: {list(range(len(EXPRESSIONS)))}}}"
    either = chosen_by_case([f"({text})" for text in EXPRESSIONS])
    documents = [
        f"name: value\n{cases}{HEAD}  value: {{scalar: i64, value: {either}}}\n",
        f"name: when\n{cases}{HEAD}  value: {{scalar: i64, value: 0}}\nwhen: {either}\n",
        f"name: derived\ndims: {{m: {{}}}}\nmatrix: {{biased: [false, true]}}{HEAD}"
        "  x: {input: f32, shape: [m]}\n"
        "  y: {input: f32, shape: ['ceil_div(m, a)', m % 3 + b]}\n"
        "  bias: {scalar: i32, if: biased}\n"
        "  value: {scalar: i64, value: m if bias == null else m + bias}\n",
    ]
    files = {"kernel.py": KERNEL, "spec.yaml": "---\n".join(documents)}
    return build_once("expressions", write_files(tmp_path_factory.mktemp("expressions"), files))


def launched_value(kernel, *arguments):
    """None if the call is refused."""
    try:
        why = kernel.explain(raw("i64", 1), *arguments, device="sm_90")
    except runtime.Error:
        return None
    return struct.unpack("<q", why.launches[0].params[-1])[0]


@pytest.mark.parametrize("case", range(len(EXPRESSIONS)), ids=EXPRESSIONS)
def test_value_and_when_equal_pythons_at_run_time(folder, case):
    bundle = runtime.load(folder)
    value, when = (bundle[name].select(case=case) for name in ("value", "when"))
    for a, b in PAIRS:
        expected = in_python(EXPRESSIONS[case], a=a, b=b)
        assert launched_value(value, a, b) == expected, (a, b)
        assert (launched_value(when, a, b) is not None) == bool(expected), (a, b)


def test_a_value_past_64_bits_refuses_the_call_and_does_not_wrap(folder):
    cube = runtime.load(folder)["value"].select(case=EXPRESSIONS.index("a ** 3"))
    assert launched_value(cube, 2**21 - 1, 0) == (2**21 - 1) ** 3
    assert launched_value(cube, 2**21, 0) is None


def test_a_derived_extent_takes_exactly_what_python_computes(folder):
    kernel = runtime.load(folder)["derived"]
    for m, a, b in [(1, 1, 1), (7, 2, 1), (8, 4, 2), (9, 4, 3)]:
        shapes = [(rows, columns) for rows in range(1, 6) for columns in range(1, 6)]
        taken = [s for s in shapes if launched_value(kernel, a, b, raw("f32", m), raw("f32", *s))]
        assert taken == [(math.ceil(m / a), m % 3 + b)]


def test_an_absent_scalar_is_null(folder):
    kernel, tensors = runtime.load(folder)["derived"], (raw("f32", 3), raw("f32", 3, 1))
    assert launched_value(kernel, 1, 1, *tensors) == 3
    assert launched_value(kernel, 1, 1, *tensors, 10) == 13
