"""The runtime, a bundle's wheel and cuda-bindings are all that a kernel needs to run."""

import json
import os
import shutil

import pytest

from tests.support.commands import ROOT
from tests.support.serving import bare_environment, container, pip

SURROUNDINGS = """
import importlib.metadata, importlib.util, json, os, sys
names = [d.name.lower().replace("_", "-") for d in importlib.metadata.distributions()]
modules = ["cutlass", "numpy", "pip", "torch", "tvm_ffi", "yaml"]
print(json.dumps({
    "distributions": sorted(set(names)),
    "importable": [name for name in modules if importlib.util.find_spec(name)],
    "root": os.geteuid() == 0,
    "writable": os.access(sys.prefix, os.W_OK) or os.access(".", os.W_OK),
    "variables": [os.environ.get("HOME"), os.environ.get("PATH")],
}))
"""


@pytest.fixture(scope="module")
def clean(prebuilt):
    wheels = sorted(prebuilt("wheels").resolve().glob("*.whl"))
    with container() as made:
        python = bare_environment(made.root / "serve", made.base_python)
        # The machine's own pip settings may pin other versions, or name an index.
        settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_CONSTRAINT": ""}
        pip(python, "install", "--no-index", "--no-cache-dir", *wheels, env=settings)
        shutil.copy(ROOT / "examples/raw_memory.py", made.root)
        made.seal()
        yield made


def test_the_environment_holds_nothing_else(clean):
    result = clean.run(clean.root / "serve/bin/python", "-c", SURROUNDINGS)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == {
        "distributions": ["cubinet", "cubinet-kernels-sm-90a", "cuda-bindings", "cuda-pathfinder"],
        "importable": [],
        "root": False,
        "writable": False,
        "variables": [None, ""],
    }


# The last case tells a fault of ours from a GPU that other users may not open.
@pytest.mark.parametrize(
    ("evaluator", "as_nobody"), [("native", True), ("python", True), ("native", False)]
)
def test_rmsnorm_runs_on_raw_memory(clean, evaluator, as_nobody):
    before = clean.state()
    env = {"CUBINET_EVALUATOR": evaluator} | ({} if as_nobody else {"PYTHONDONTWRITEBYTECODE": "1"})
    command = (clean.root / "serve/bin/python", "raw_memory.py")
    result = clean.run(*command, env=env, as_nobody=as_nobody)
    assert result.returncode == 0, result.stderr
    assert f"rmsnorm matches the reference ({evaluator} evaluator" in result.stdout
    assert clean.state() == before
