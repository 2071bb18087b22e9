"""The GPU tests cannot pass by having nothing to run."""

import importlib.util
import re

from tests.support.commands import ROOT, run_script

ON_A_GPU = """
    import sys, pytest
    from tests.gpu import conftest
    conftest._why_no_gpu = lambda: ""
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "tests/gpu/test_commands.py"]))
"""


def test_a_missing_bundle_fails_them(tmp_path):
    result = run_script(ON_A_GPU, status=1, env={"CUBINET_GPU_BUNDLES": tmp_path}, cwd=ROOT)
    assert "scripts/build-gpu-bundles makes it" in result.stdout
    assert "skipped" not in result.stdout and "passed" not in result.stdout


def test_what_only_a_gpu_runs_imports_modules_that_exist():
    """Some of it is in scripts that are held as text, which no linter reads."""
    files = [*ROOT.glob("tests/gpu/*.py"), *ROOT.glob("benchmarks/*.py")]
    text = "\n".join(path.read_text() for path in files)
    modules = set(re.findall(r"^ *from ((?:runtime|builder)[\w.]*) import", text, re.MULTILINE))
    assert len(modules) > 5 and all(map(importlib.util.find_spec, modules))
