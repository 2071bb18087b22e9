"""Files stored in format 1 must open, and mean the same, in every later version.

Never regenerate tests/data/format-1. A new format gets a new folder beside it.
"""

import json
import shutil

import pytest

import runtime
from tests.support.commands import ROOT, run_builder, run_runtime
from tests.support.projects import Project, spec

DATA = ROOT / "tests/data/format-1"
DIGEST = "sha256:93a9b1f92981f2ef6654368fc1af937b7151ad3ddbf1d65f650d878905e34fa3"
CASES = json.loads((DATA / "explained.json").read_text())


def argument(data):
    if isinstance(data, dict):
        return runtime.Tensor(**data)
    return list(map(argument, data)) if isinstance(data, list) else data


def explained(bundle, case):
    kernel = bundle[case["kernel"]].select(**case["select"])
    arguments = {name: argument(data) for name, data in case["args"].items()}
    try:
        why = kernel.explain(**arguments, device=runtime.Device(**case["device"]))
    except runtime.CallError:
        return None
    launches = [
        {**launch._asdict(), "params": [param.hex() for param in launch.params]}
        for launch in why.launches
    ]
    result = {"params": why.variant.params, "target": why.variant.target, "hash": why.variant.hash}
    return json.loads(json.dumps({**result, "launches": launches}))


@pytest.mark.parametrize("case", CASES, ids=[case["kernel"] for case in CASES])
def test_the_bundle_explains_as_it_did(case):
    tuning = DATA / "tuning.json" if case["separate_table"] else None
    bundle = runtime.load(DATA / "bundle", digest=DIGEST, tuning=tuning)
    assert explained(bundle, case) == case["explained"]


def test_the_bundle_launches_what_it_explained(driver, evaluator):
    bundle = runtime.load(DATA / "bundle", evaluator=evaluator)
    cases = [case for case in CASES if case["kernel"] in ("control", "tile_copy", "echo_tensors")]
    for case in (
        case for case in cases if case["explained"] and case["device"]["target"] == "sm_90"
    ):
        arguments = {name: argument(data) for name, data in case["args"].items()}
        bundle[case["kernel"]](**arguments, stream=0)
        launched = [[param.hex() for param in launch.params] for launch in driver.launches()]
        assert launched == [launch["params"] for launch in case["explained"]["launches"]]


def test_the_bundle_is_whole():
    assert DIGEST in run_runtime("verify", DATA / "bundle").stdout


def test_its_specs_still_expand_to_its_variants():
    bundle = runtime.load(DATA / "bundle")
    kernels = json.loads(run_builder("check", DATA / "specs", "--json").stdout)["kernels"]
    assert {kernel["name"]: kernel["variants"] for kernel in kernels} == {
        name: [{"params": v.params, "target": v.target} for v in bundle[name].variants]
        for name in bundle
    }


# What the release that wrote format 1 gave for each target's share of the bundle.
SHARES = {
    "sm_90a": "sha256:c25a52e0c90cf93bfe89047c66787adf87127de04fe2fa97df3e27dfc61f7168",
    "sm_100a": "sha256:752d5833d86673cbc6d29406e5c989fbb50b5c2943f5147e17aced1294f1f7ee",
}


def test_its_wheels_keep_their_digests_and_join_to_its_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    for target, digest in SHARES.items():
        options = ("--format", "wheel", "--name", "old", "--target", target, "--json")
        report = json.loads(
            run_builder("pack", DATA / "bundle", "--out", tmp_path, *options).stdout
        )
        assert report["digest"] == digest
        shutil.unpack_archive(report["path"], tmp_path / "site", "zip")
    assert runtime.load_package("old").digest == DIGEST


def test_its_tuning_table_moves_to_a_rebuild(tmp_path):
    cases = [case for case in CASES if case["separate_table"]]
    run_builder("build", DATA / "specs", "--only", cases[0]["kernel"], "--out", tmp_path)

    def winners():
        return [explained(runtime.load(tmp_path), case)["params"] for case in cases]

    tuned = [case["explained"]["params"] for case in cases]
    assert winners() != tuned
    assert "--tuned-on" in run_builder("tuning", tmp_path, DATA / "tuning.json", status=1).stderr
    run_builder("tuning", tmp_path, DATA / "tuning.json", "--tuned-on", DATA / "bundle")
    assert winners() == tuned


def test_a_kernel_can_be_added_to_it(tmp_path):
    bundle = shutil.copytree(DATA / "bundle", tmp_path / "bundle")
    Project(tmp_path, {"a.yaml": spec(values=1)}).run("--only", "fill", "--out", bundle)
    run_runtime("verify", bundle)
    assert json.loads((bundle / "manifest.json").read_text())["format"] == 2
    for case in (case for case in CASES if not case["separate_table"]):
        assert explained(runtime.load(bundle), case) == case["explained"]
