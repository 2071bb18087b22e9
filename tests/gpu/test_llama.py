import importlib.util
import json

import pytest

from tests.support.commands import ROOT, run_python


def test_llama_gives_the_same_logits_in_every_mode(shipped_bundle):
    if not importlib.util.find_spec("transformers"):
        pytest.skip("transformers is not installed")
    result = run_python(ROOT / "examples/llama.py", shipped_bundle, "--json", timeout=150)
    print(result.stdout)
    report = json.loads(result.stdout.splitlines()[-1])
    assert (report["swapped"], report["matches"]) == (5, True)
    assert {"eager", "compiled", "CUDA graph"} <= {row["mode"] for row in report["modes"]}
    assert all(row["error_after"] < 0.05 for row in report["modes"])
