"""Targets that only some versions of the compiler know."""

import pytest
from cutlass import CUDA_VERSION

import runtime
from runtime._formats.targets import compiler_problem, find_target
from tests.support.commands import run_builder
from tests.support.projects import Project, spec


@pytest.mark.parametrize(
    ("target", "minors"),
    [("sm_100f", [0, 3, 7]), ("sm_103f", [3, 7]), ("sm_107a", [7]), ("sm_101f", [1])],
)
def test_a_family_runs_on_later_minors_but_thor_stands_alone(target, minors):
    assert [minor for minor in (0, 1, 3, 7) if find_target(target).runs_on((10, minor))] == minors


@pytest.mark.parametrize(
    ("target", "cuda", "advice"),
    [
        ("sm_110a", (12, 9), "sm_101a"),
        ("sm_101f", (13, 0), "sm_110f"),
        ("sm_107a", (12, 9), "sm_100f"),
        ("sm_107f", (13, 4), "sm_100f"),
    ],
)
def test_the_advice_names_a_target_that_this_compiler_has(target, cuda, advice):
    assert advice in compiler_problem(find_target(target), cuda)
    assert compiler_problem(find_target(advice), cuda) == ""


@pytest.mark.parametrize("target", ["sm_101a", "sm_107a", "sm_110a"])
def test_each_builds_or_is_refused_in_plain_words(tmp_path, target):
    project = Project(tmp_path, {"a.yaml": spec(values=1, targets=[target])})
    problem = compiler_problem(find_target(target), (CUDA_VERSION.major, CUDA_VERSION.minor))
    result = run_builder("build", project.specs, "--out", project.out, status=int(bool(problem)))
    if problem:
        assert problem in result.stderr
    else:
        assert [v.target for v in runtime.load(project.out)["fill"].variants] == [target]
