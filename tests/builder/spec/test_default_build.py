"""`default_build` and `--full`."""

import json
import shutil

import pytest

import runtime
from tests.support.commands import run_builder
from tests.support.projects import run_here, spec, write_spec

SHORT = spec(values="[1, 2, 3]", more="default_build: value == 2")


def values_in(folder):
    return [variant.params["value"] for variant in runtime.load(folder)["fill"].variants]


def test_only_full_builds_the_rest_and_the_variants_are_the_same(tmp_path):
    path = write_spec(tmp_path / "specs", SHORT)
    run_builder("build", path, "--out", tmp_path / "short")
    run_builder("build", path, "--full", "--out", tmp_path / "long")
    assert (values_in(tmp_path / "short"), values_in(tmp_path / "long")) == ([2], [1, 2, 3])
    short, long = (runtime.load(tmp_path / name)["fill"] for name in ("short", "long"))
    assert short.variants[0].hash == long.select(value=2).variants[0].hash
    with pytest.raises(runtime.CallError, match=r"select\(value="):  # though only one is there
        short.explain(runtime.Tensor(256, "i32", (1,)), device="sm_90")


def test_check_counts_either_build(tmp_path):
    path = write_spec(tmp_path, SHORT)
    reports = [
        json.loads(run_builder("check", path, "--json", *x).stdout) for x in ([], ["--full"])
    ]
    assert [len(report["kernels"][0]["variants"]) for report in reports] == [1, 3]


def test_variant_reaches_what_the_default_build_leaves_out(tmp_path):
    result = run_builder("build", write_spec(tmp_path, SHORT), "--variant", "value=3")
    assert result.stderr.startswith("1 variants")


def test_a_default_build_of_nothing_is_an_error(tmp_path):
    result = run_here("check", write_spec(tmp_path, spec(more="default_build: value == 9")))
    assert result.status == 2 and "leaves out all 2" in result.stderr


def test_a_target_that_only_the_full_build_has_says_so(tmp_path):
    text = spec(targets="[sm_80, sm_90a]", more="default_build: sm == 90")
    result = run_here("check", write_spec(tmp_path, text), "--target", "sm_80")
    assert result.status == 2 and "or pass --full" in result.stderr


def test_shards_of_a_full_and_a_default_build_do_not_merge(tmp_path):
    path = write_spec(tmp_path / "specs", SHORT)
    run_builder("build", path, "--shard", "1/2", "--out", tmp_path / "1")
    run_builder("build", path, "--shard", "2/2", "--full", "--out", tmp_path / "2")
    run_builder("merge", tmp_path / "1", tmp_path / "2", "--out", tmp_path / "out", status=1)
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_familys_variants_stand_in_for_its_first_gpus_in_build_and_pack(tmp_path):
    both = spec("both", "[1]", targets="[sm_100a, sm_100f]")
    family = spec("family", "[1]", targets="[sm_90a, sm_100f]")
    path = write_spec(tmp_path / "specs", f"{both}---\n{family}")
    run_builder("build", path, "--target", "sm_100a", "--out", tmp_path / "built")
    run_builder("build", path, "--out", tmp_path / "whole")
    options = ("--format", "tar", "--target", "sm_100a", "--out", tmp_path / "packed.tar")
    run_builder("pack", tmp_path / "whole", *options)
    shutil.unpack_archive(tmp_path / "packed.tar", tmp_path / "packed")
    for name in ("built", "packed"):
        kernels = runtime.load(tmp_path / name).values()
        assert [[v.target for v in k.variants] for k in kernels] == [["sm_100a"], ["sm_100f"]]
