import json

import pytest

import runtime
from tests.support.commands import run_runtime

torch = pytest.importorskip("torch")


def test_doctor_finds_the_gpu_and_loads_the_bundle(shipped_bundle):
    report = json.loads(run_runtime("doctor", shipped_bundle, "--json").stdout)
    passed = {x["check"]: x["detail"] for x in report["checks"] if x["status"] == "ok"}
    assert torch.cuda.get_device_name(0) in passed["cuda:0"]
    assert passed["bundle on cuda:0"].startswith("loaded")


def test_recorded_calls_are_judged_as_the_gpu_judged_them(shipped_bundle, tmp_path):
    bundle, calls = runtime.load(shipped_bundle), tmp_path / "calls.jsonl"
    with bundle.record() as recorder:
        x = torch.randn(3, 4096, dtype=torch.bfloat16, device="cuda")
        bundle["rmsnorm"](x, x[0], torch.empty_like(x))
        with pytest.raises(runtime.CallError):
            bundle["rmsnorm"](x.double(), x[0].double(), x.double())
    calls.write_text(recorder.dumps())
    result = run_runtime("covers", shipped_bundle, calls, "--device", "sm_90", "--json", status=1)
    assert [call["covered"] for call in json.loads(result.stdout)["calls"]] == [True, False]
