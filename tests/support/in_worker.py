"""Compiles variants as a worker does, but in forks of one process, which saves an import each."""

import functools
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.commands import ROOT, run_python


class Outcome(NamedTuple):
    job: Any
    compiled: Any  # None if the compile itself failed
    plan: Any
    error: str


@functools.cache
def outcomes(spec):
    """By kernel name, or by "name-value-..." where there are axes. All are for one target."""
    with tempfile.TemporaryDirectory() as folder:
        run_python("-m", __name__, ROOT / spec, folder)
        return {p.name: Outcome(*pickle.loads(p.read_bytes())) for p in Path(folder).iterdir()}


def _build(job):
    from builder._compile import worker

    compiled = plan = None
    make_plan = worker.make_plan

    def keep(job, result):
        nonlocal compiled, plan
        compiled = result
        plan = make_plan(job, result)
        return plan

    worker.make_plan = keep
    outcome = worker._Worker(job, None).build(job).outcome
    return job, compiled, plan, getattr(outcome, "message", "")


def _main(spec, folder):
    from builder._spec.discovery import load_specs
    from builder._spec.expansion import expand

    jobs = [job for each in load_specs([Path(spec)]) for job in expand(each).jobs]
    os.environ.update(CUTE_DSL_ARCH=str(jobs[0].target), CUDA_VISIBLE_DEVICES="")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    import builder._compile.worker  # noqa: F401

    for job in jobs:
        path = Path(folder, "-".join([job.kernel, *map(str, job.params.values())]))
        path.write_bytes(pickle.dumps((job, None, None, "the worker crashed")))
        if (child := os.fork()) == 0:
            path.write_bytes(pickle.dumps(_build(job)))
            os._exit(0)
        os.waitpid(child, 0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
