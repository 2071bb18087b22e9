"""Every variant can take some call, and no variant that can is refused."""

import itertools
import random

import pytest

from builder._errors import SpecError
from tests.builder.spec.test_expressions import generate, in_python
from tests.support.projects import expand_text

HEAD = "name: k\nentry: kernel.py:fill\ntargets: sm_90a\n"


def expand(tmp_path, tensor, dim="", more=""):
    text = f"{HEAD}dims: {{m: {{}}, n: {{{dim}}}}}\nargs:\n  x: {{{tensor}}}\n{more}\n"
    return expand_text(tmp_path, text)


@pytest.mark.parametrize(
    ("tensor", "dim", "more", "words"),
    [
        ("output: f32, shape: [8, 64], strides: [32, 1]", "", "", "overlap itself"),
        ("inout: f32, shape: [n, 4], strides: [0, 1], overlaps: any", "min: 2", "", "overlap"),
        ("output: f32, shape: [n, 64], strides: [32, 1]", "", "when: n > 1", "overlap itself"),
        ("input: f32, shape: [4, 8], strides: [1 << 30, 1]", "", "", "a span of at most"),
        ("input: f32, shape: [n, 65536]", "min: 65536", "", "a span of at most"),
        ("input: f32, shape: [n]", "max: 64", "when: n > 100", "when: "),
        ("input: f32, shape: [n]", "", "when: [n < 1000, n > 2000]", "when: "),
        ("input: f32, shape: [n]", "multiple_of: 8", "when: n % 4 == 1", "when: "),
        ("input: f32, shape: [n]", "multiple_of: 8", "when: n in [3, 12]", "when: "),
        ("input: f32, shape: [n]", "", "when: sm > 90", "when: "),
        ("input: f32, shape: [n, n - 5]", "max: 4", "", "x.shape"),
        ("input: f32, shape: [4, n], strides: [8 * n + 1, 1]", "", "", "x.strides"),
        ("input: f32, shape: [n]", "max: 4", "  n: {scalar: i32, min: 8}", "args.n"),
    ],
)
def test_a_variant_that_no_call_fits_is_an_error(tmp_path, tensor, dim, more, words):
    with pytest.raises(SpecError, match="no call can fit") as error:
        expand(tmp_path, tensor, dim, more)
    assert words in str(error.value)


@pytest.mark.parametrize(
    "tensor",
    [
        "input: f32, shape: [8, 64], strides: [32, 1]",
        "output: f32, shape: [n, 64], strides: [32, 1]",
        "output: f32, shape: [65536, 65536], strides: [_, 1], large: true",
    ],
)
def test_a_variant_that_few_calls_fit_is_kept(tmp_path, tensor):
    assert len(expand(tmp_path, tensor).jobs) == 1


def test_variants_that_when_rules_out_are_left_out_and_named(tmp_path):
    more = "tune: {least: [8, 128]}\nwhen: n >= least"
    expansion = expand(tmp_path, "input: f32, shape: [n]", "max: 64", more)
    assert [job.params for job in expansion.jobs] == [{"least": 8}]
    assert "k[least=128]" in expansion.spec.warnings[0]


@pytest.mark.parametrize("most", [12, 60])  # Every call is tried, or only their ranges.
def test_no_condition_that_can_hold_is_refused(tmp_path, most):
    rng, refused = random.Random(most), 0
    args = f"args:\n  a: {{scalar: i32, min: -9, max: {most}, multiple_of: 3}}\n"
    args += f"  b: {{scalar: i32, min: 1, max: {most}}}\n"
    for _ in range(300):
        text = f"{generate(rng, 3)} {rng.choice(['==', '<', '>'])} {rng.randint(-3, 70)}"
        try:
            expand_text(tmp_path, f'{HEAD}{args}when: "{text}"\n')
        except SpecError as error:
            if "no call can fit" in str(error):
                refused += 1
                calls = itertools.product(range(-9, most + 1, 3), range(1, most + 1))
                code = compile(text, "when", "eval")
                assert not any(in_python(code, a=a, b=b) for a, b in calls), text
    assert refused > 50


@pytest.mark.parametrize(
    ("keys", "dim", "multiple"),
    [
        ("f32, strides: [m * n, _, 1]", "", 4),
        ("f32, strides: [m * n, _, 1], align: 4", "", 1),
        ("f16, strides: [m * n, _, 1], align: 8", "", 4),
        ("f32, strides: [m * n, n, 1]", "multiple_of: 2", 2),
        ("f32, strides: [m * n, n, 1], align: 4", "multiple_of: 8", 8),
    ],
)
def test_a_derived_stride_is_as_strict_as_its_address_and_its_sources(
    tmp_path, keys, dim, multiple
):
    (job,) = expand(tmp_path, f"output: {keys}, shape: [2, m, n]", dim).jobs
    dims = {each.name: each for each in job.recipe.signature.dims}
    assert dims["x.strides[0]"].multiple_of == multiple
