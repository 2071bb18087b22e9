"""A u64 means in a spec's expressions what it means in Python, or the refusal says why not."""

import itertools
import json

import pytest

from builder._lift.guard import compile_guard
from runtime._errors import Refusal
from runtime._formats.interpreter import run
from runtime._formats.operations import unsigned
from tests.support.projects import expand_text

HEAD = """
name: k
entry: kernel.py:fill
targets: sm_90a
args:
  seed: {scalar: u64}
  other: {scalar: u64}
  n: {scalar: i32}
"""
SEEDS = (0, 7, 2**63 - 1, 2**63, 2**63 + 7, 2**64 - 1)
CALLS = list(itertools.product(SEEDS, SEEDS, (-3, 0, 7)))


def guard_of(folder, text):
    """A function from a call's scalars to the last variable."""
    (job,) = expand_text(folder, HEAD + text).jobs
    program = compile_guard(job.recipe)

    def evaluate(seed, other, n):
        variables = [seed, 1, other, 1, unsigned(n, 32), 1]
        variables += [0] * len(job.recipe.signature.computed)
        run(program, variables)
        return variables[-1]

    return evaluate


def in_python(text, seed, other, n):
    return eval(text, {"seed": seed, "other": other, "n": n})


@pytest.mark.parametrize(
    "text",
    [
        *("seed > 0", "seed <= other", "seed != n", "n < seed", "seed <= n", "seed > -1"),
        *("seed == 0xFFFFFFFFFFFFFFFF", "n < 2**63", "seed % 10 == 5", "seed >> 62 == 2"),
        *("seed > 1e19", "seed / 2 > 1e18", "seed % 4 - 2 > n", "seed < 100 and seed + n > 5"),
    ],
)
def test_conditions(tmp_path, text):
    evaluate = guard_of(tmp_path, f"when: {json.dumps(text)}")
    for call in CALLS:
        if in_python(text, *call):
            evaluate(*call)
        else:
            with pytest.raises(Refusal, match="expected `when: "):
                evaluate(*call)


@pytest.mark.parametrize(
    "text",
    [
        *("seed", "seed ^ other", "seed | 1", "seed & n", "seed // 3", "seed >> 32"),
        *("min(seed, other)", "max(seed, 9)", "seed if n > 0 else 5", "seed or other"),
    ],
)
def test_computed_values(tmp_path, text):
    evaluate = guard_of(tmp_path, f"  mixed: {{scalar: u64, value: {json.dumps(text)}}}")
    assert [evaluate(*call) for call in CALLS] == [in_python(text, *call) for call in CALLS]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("when: seed + 1 > n", r"when: expected a value below 2\*\*63 from seed, .* `\+`"),
        ("  mixed: {scalar: i64, value: seed ^ n}", r"mixed: expected .* from seed, .* `\^`"),
        ("  mixed: {scalar: i64, value: seed}", "mixed: expected a value that i64 can hold"),
    ],
)
def test_signed_arithmetic_on_a_large_one_is_refused_by_name(tmp_path, text, words):
    evaluate = guard_of(tmp_path, text)
    evaluate(2**62, 0, 1)
    with pytest.raises(Refusal, match=words):
        evaluate(2**63, 0, 1)
