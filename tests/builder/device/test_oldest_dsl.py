"""The shipped kernels on the oldest DSL. Other tests build a larger sample on the newest."""

import importlib.metadata

import pytest

from builder._spec.selection import Selection, select
from builder._workers.outcome import Failure
from builder._workers.pool import run_locally
from runtime._jit.versions import KNOWN_VERSIONS
from tests.support.commands import ROOT

if not importlib.metadata.version("nvidia-cutlass-dsl").startswith(f"{KNOWN_VERSIONS[0]}."):
    pytest.skip("scripts/test-oldest runs this", allow_module_level=True)

# Other values of these axes change only constants.
SIZES = ("hidden", "sources", "threads", "width", "world")


def traits(job):
    return {job.target, *(f"{a}={value}" for a, value in job.params.items() if a not in SIZES)}


def covering(jobs):
    """A few jobs that between them have each target and each value of each axis."""
    missing = set().union(*map(traits, jobs))
    while missing:
        best = max(jobs, key=lambda job: len(traits(job) & missing))
        missing -= traits(best)
        yield best


KERNELS = {each.spec.name: each.jobs for each in select([ROOT / "specs"], Selection())}


@pytest.mark.parametrize("name", KERNELS)
def test_a_sample_builds_and_passes_the_plan_check(name):
    results = list(run_locally(list(covering(KERNELS[name])), 1, 500, None))
    failures = [f"{job}: {got.message}" for job, got in results if isinstance(got, Failure)]
    assert results and not failures, "\n".join(failures)
