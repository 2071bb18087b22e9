"""Files stored in format 1 must open, and mean the same, in every later version.

Never regenerate tests/data/format-1. A new format gets a new folder beside it.
"""

import json

import pytest

import runtime
from tests.support.commands import ROOT, run_builder, run_runtime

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
