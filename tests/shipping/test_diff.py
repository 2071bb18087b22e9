import json
import shutil

import runtime
from tests.shipping.tools import SPECS, packed_subset, with_table
from tests.support.commands import run_builder


def diff(old, new):
    return json.loads(run_builder("diff", old, new, "--json").stdout)


def test_identical_bundles(bundle):
    assert runtime.load(bundle).digest in run_builder("diff", bundle, bundle).stdout
    report = diff(bundle, bundle)
    assert report["identical"]
    assert report["variants"] == {"added": [], "removed": [], "changed": [], "unchanged": 20}


def test_variants_and_signatures(bundle, changed_bundle):
    report = diff(bundle, changed_bundle)
    variants = report["variants"]
    offsets = [
        [v["params"]["offset"] for v in variants[k]] for k in ("removed", "added", "changed")
    ]
    assert offsets == [[2, 2], [7, 7], [1, 1]]
    assert variants["changed"][0]["changes"]["signature.dims.n.max"] == [2**31 - 1, 999]
    assert list(report["kernels"]["changed"]) == ["shift"]
    assert list(report["kernels"]["changed"]["shift"]) == ["sources.shift.yaml"]
    text = run_builder("diff", bundle, changed_bundle).stdout
    assert "- shift[offset=2] for sm_100:" in text
    assert "+ shift[offset=7] for sm_100a:" in text
    assert "signature.dims.n.max: 2147483647 -> 999" in text
    assert "2 added, 2 removed, 2 changed, 16 unchanged" in text


def test_the_gate_on_compiled_kernels(bundle, changed_bundle):
    text = run_builder("diff", bundle, changed_bundle, "--fail-on-break", status=1).stdout
    assert "expected n to be at most 999, got 1000" in text
    assert "expected offset to be one of 1, 7, got 2" in text
    run_builder("diff", bundle, bundle, "--fail-on-break")


def test_registers_and_bytes(bundle, tmp_path):
    kernel = shutil.copytree(SPECS, tmp_path / "specs") / "kernel.py"
    heavier = " + ".join(f"x[(index * {k}) % x.shape[0]].to(cutlass.Float32)" for k in range(2, 20))
    kernel.write_text(kernel.read_text().replace("+ self.offset", f"+ {heavier}"))
    options = ("--only", "shift", "--target", "sm_100a")
    run_builder("build", kernel.parent, "--out", tmp_path / "new", *options)
    report = diff(packed_subset(bundle, tmp_path, *options), tmp_path / "new")
    changes = report["variants"]["changed"][0]["changes"]
    for old, new in (changes["registers"], changes["cubin_bytes"]):
        assert 0 < old < new
    assert report["bytes"][1] == sum(p.stat().st_size for p in tmp_path.glob("new/**/*.*"))


def test_kernels_and_tuning_tables(bundle, tmp_path):
    wins = [("scale", "sm_80", {"dtype": "f32", "threads": 128}, 1)]
    old = packed_subset(bundle, tmp_path, "--only", "s*")
    text = run_builder("diff", old, with_table(bundle, tmp_path / "new", wins)).stdout
    assert "+ kernel by_size\n+ kernel per_model\n" in text
    assert "~ tuning table: none -> " in text


def test_a_missing_bundle_is_named(bundle, tmp_path):
    assert f"a bundle at {tmp_path}" in run_builder("diff", bundle, tmp_path, status=1).stderr
