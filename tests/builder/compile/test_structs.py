"""A struct's tensors are traced as it declares them, and their sizes are never fixed by mistake."""

import re

import pytest

from builder._lift.host import constant_in
from tests.support.in_worker import outcomes

SPEC = "tests/kernels/guests/structs.yaml"
ARRAY, TENSOR = 4, 32  # the byte at which each finds element 1 of an f32 [4, 8]


@pytest.mark.parametrize(
    ("kernel", "offsets"),
    [
        ("named_tuple", [ARRAY]),
        ("quoted", [ARRAY]),
        ("counted", [ARRAY]),
        ("tensor", [TENSOR]),
        ("nested", [ARRAY, TENSOR, ARRAY]),
    ],
)
def test_an_array_is_an_array_wherever_it_is_held(kernel, offsets):
    outcome = outcomes(SPEC)[kernel]
    assert not outcome.error
    loads = re.findall(r"ld\.global\S*\s+%\w+, \[%\w+\+(\d+)\]", outcome.compiled.ptx)
    assert list(map(int, loads)) == offsets


@pytest.mark.parametrize(
    "question",
    """equal shapes distinct number stride empty remainder divides order quotient
    numpy reflected array typed typed_first""".split(),
)
def test_a_question_whose_answer_depends_on_the_call_fails_by_name(question):
    error = outcomes(SPEC)[f"asking-{question}"].error
    assert re.match(r"structs.py:Asking compares.* size (h|g|q.strides\[0\]) when", error)
    assert "Use it in the @cute.jit function" in error


def test_a_size_that_is_kept_as_a_field_fails_by_name():
    assert re.match(
        r"structs.py:Keeping .*keeps the run-time size h", outcomes(SPEC)["keeping"].error
    )


@pytest.mark.parametrize("question", ["same", "fixed", "multiple"])
def test_what_the_spec_settles_is_answered(question):
    outcome = outcomes(SPEC)[f"asking-{question}"]
    assert not outcome.error
    host, variables = outcome.plan.host, len(outcome.plan.signature.variables)
    assert constant_in(host, host.sites[0].grid[0], variables) == 1 + True
