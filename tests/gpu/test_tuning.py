import json

import pytest

import runtime
from runtime.tuning import tune
from tests.support.commands import run_runtime
from tests.support.docs import code_blocks

torch = pytest.importorskip("torch")


def floats(count):
    return torch.randn(count, device="cuda")


def test_a_wrong_first_variant_is_rejected_and_the_table_is_followed(probe_bundle, tmp_path):
    table = tmp_path / "table.json"
    flags = ("--only", "accumulate", "--size", "n=8,1000", "--table", table, "--json")
    results = json.loads(run_runtime("tune", probe_bundle, *flags, status=1).stdout)["results"]
    assert len(results) == 2
    for result in results:
        wrong, slow, quick = result["variants"]
        assert "disagrees" in wrong["rejected"]
        assert (slow["rejected"], quick["rejected"]) == (None, None)
        assert result["winner"] == quick["hash"]
    for evaluator in ("native", "python"):
        kernel = runtime.load(probe_bundle, tuning=table, evaluator=evaluator)["accumulate"]
        x, total, out = floats(100), floats(100), floats(100)
        wanted = total + 2 * x
        assert kernel.explain(x, total, out).variant.params == {"manner": "quick"}
        kernel(x, total, out)
        torch.testing.assert_close(out, wanted)


def test_rmsnorm_is_tuned_and_followed(shipped_bundle, tmp_path):
    table, axes = tmp_path / "table.json", ("dtype=bf16", "hidden=4096", "early_weight=false")
    flags = ["--only", "rmsnorm", "--size", "m=1,512", *(f"--select={axis}" for axis in axes)]
    report = run_runtime("tune", shipped_bundle, *flags, "--table", table, "--json").stdout
    results = json.loads(report)["results"]
    kernel = runtime.load(shipped_bundle, tuning=table)["rmsnorm"]
    assert len(results) == 4
    for result in results:
        x = torch.ones(result["sizes"]["x.shape[0]"], 4096, dtype=torch.bfloat16, device="cuda")
        extra = (x, x.clone()) if result["variants"][0]["params"]["fused"] else ()
        assert kernel.explain(x, x[0], x.clone(), *extra).variant.hash == result["winner"]
        assert all(variant["microseconds"] > 0 for variant in result["variants"])


def test_an_index_kernel_is_tuned_only_on_supplied_inputs(probe_bundle, tmp_path):
    path = tmp_path / "table.json"
    flags = ("--only", "gather", "--size", "rows=9", "--size", "n=9", "--table", path)
    assert "--inputs" in run_runtime("tune", probe_bundle, *flags, status=1).stderr
    assert not path.exists()

    table, out = floats(500), torch.zeros(300, device="cuda")
    indices = torch.randint(500, (300,), dtype=torch.int32, device="cuda")
    inputs = [({"table": table, "indices": indices, "out": out}, {"out": table[indices.long()]})]
    (result,) = tune(runtime.load(probe_bundle)["gather"], inputs, path, rtol=0, atol=0)
    assert (result.winner.params, result.rejected) == ({"delay": 0}, {})
    assert not out.any()
    tuned = runtime.load(probe_bundle, tuning=path)["gather"]
    assert tuned.explain(table, indices, out).variant.hash == result.winner.hash


def test_the_example_in_the_docs_runs(probe_bundle, tmp_path, monkeypatch, capsys):
    (tmp_path / "artifacts").symlink_to(probe_bundle.absolute())
    monkeypatch.chdir(tmp_path)
    exec("\n".join(code_blocks("docs/guides/tuning.md", "python")), {})
    assert capsys.readouterr().out.count("gather[delay=0] for sm_90a {}") == 2
