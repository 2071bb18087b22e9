"""Each kernel of tests/kernels/captured/habits.py hits, until what it reads is changed."""

import json
import shutil
import sys

import pytest

from tests.support.commands import ROOT, run_python

# Each statement runs in a fork of its own.
HARNESS = """
import json, os, sys
import habits, library
from habits import *
from cutlass.base_dsl.runtime import cuda

# What the DSL finds on an H100, from which it derives a carveout.
cuda.get_compute_capability_major_minor = lambda *_: (9, 0)
cuda.get_device_attribute = lambda *_: 233472

for source in json.loads(sys.argv[1]):
    if not os.fork():
        *before, last = source.split("; ")
        try:
            exec("; ".join(before))
            result = type(eval(last)).__name__
        except Exception as error:
            result = str(error)
        print("RESULT", json.dumps([source, result]), flush=True)
        os._exit(0)
    os.wait()
"""
CHANGES = {
    "singleton": ("shared().tile = 2", "the cached result of habits.shared"),
    "cached": (
        "environ['HABITS_WIDTH'] = '2'; width(); del environ['HABITS_WIDTH']",
        "the cached result of habits.width",
    ),
    "optional": ("sys.path.append(os.path.abspath('extra'))", "what `import fast_path` finds"),
    "version": ("library.__version__ = '2'", "the members of library"),
    "subclass": ("SETTINGS.tile = 2", "habits.SETTINGS"),
    "enum": ("Kind.WIDE.tile = 2", "habits.Kind.WIDE"),
    "factory": ("FALLBACKS.default_factory = exact", "habits.FALLBACKS"),
    "dispatch": ("bits.register(int, lambda _: 2)", "habits.bits"),
    "level": ("LOG.setLevel('DEBUG')", "Logger at level 10"),
    "imported": ("library.BIAS = 2.0", "library.BIAS"),
    "getter": ("library.BIAS = 2.0", "library.BIAS"),
    "context": ("habits.MODE = contextvars.ContextVar('mode', default=2)", "found mode=2"),
    "lambda": ("habits.ACTIVATION = exact", "habits.ACTIVATION"),
    "table": (
        "import inspect; function = inspect.unwrap(cutlass.memory.SmemAllocator.capacity_in_bytes)"
        "; function.__globals__['SMEM_CAPACITY_MAP']['sm_90'] = 1",
        "SMEM_CAPACITY_MAP",
    ),
    "namespace": ("SPACE.tile = 2", "habits.SPACE"),
    "memo": ("MEMO['tile'] = 2", "habits.MEMO"),
    "rank": ("habits.RANK = 2", "habits.RANK"),
}
HITS = [
    *(f"compiled('{name}')" for name in (*CHANGES, "attributes")),
    "compiled('enum', cute.compile[cute.FrontendNext])",
    "shared(); compiled('singleton')",
    "width(); compiled('cached')",
]
MISSES = {f"{change}; compiled('{name}')": reason for name, (change, reason) in CHANGES.items()}


def run(project, command, statements, rank=0):
    program = ("--", sys.executable, "harness.py", json.dumps(list(statements)))
    env = {"CUTE_DSL_ARCH": "sm_90a", "LOCAL_RANK": rank}
    output = run_python("-m", "cubinet", *command, *program, env=env, cwd=project).stdout
    return dict(json.loads(line[7:]) for line in output.splitlines() if line.startswith("RESULT"))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = shutil.copytree(ROOT / "tests/kernels/captured", tmp_path_factory.mktemp("h") / "app")
    (folder / "harness.py").write_text(HARNESS)
    (folder / "extra").mkdir()
    (folder / "extra/fast_path.py").write_text("TILE = 2")
    capture = ("capture", "--out", "specs")
    run(folder, capture, ["compiled('rank')", "compiled('enum')"], rank=1)
    run(folder, capture, HITS)
    built = run_python("-m", "cubinet", "build", "specs", "--out", "bundle", cwd=folder)
    assert "always be a miss" not in built.stderr
    return folder


@pytest.fixture(scope="module")
def strict(project):
    return run(project, ("run", "bundle", "--strict", "--verify"), [*HITS, *MISSES])


@pytest.mark.parametrize("statement", HITS)
def test_it_hits_while_nothing_has_changed(strict, statement):
    assert strict[statement] == "Replayed"


@pytest.mark.parametrize(("statement", "reason"), MISSES.items())
def test_a_change_is_a_miss(strict, statement, reason):
    assert "is a miss" in strict[statement]
    assert reason in strict[statement]


def test_each_rank_hits_and_only_a_kernel_that_differs_has_two_specs(project):
    statements = ["compiled('rank')", "compiled('enum')", "compiled('memo')"]
    results = run(project, ("run", "bundle", "--strict", "--verify"), statements, rank=1)
    assert list(results.values()) == ["Replayed"] * 3
    assert len(list(project.glob("specs/Store_2_*.yaml"))) == 1
