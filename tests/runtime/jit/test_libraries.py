"""Real libraries' wrappers are captured, built and replayed into the recording driver."""

import json
import sys

import pytest

from tests.support.commands import run_python

pytest.importorskip("quack")


@pytest.mark.parametrize("case", ["gemm_act-relu", "attention-softcap"])
def test_a_strict_replay_launches_every_call(case, driver_folder, tmp_path):
    rehearsal = ("-m", "tests.support.library_rehearsal", driver_folder / "libcuda.so.1")
    program = ("--", sys.executable, *rehearsal, tmp_path / "report", "--only", case)
    run_python("-m", "cubinet", "capture", "--out", tmp_path / "specs", *program)
    run_python("-m", "cubinet", "build", tmp_path / "specs", "--out", tmp_path / "bundle")
    output = run_python("-m", "cubinet", "run", tmp_path / "bundle", "--strict", *program).stdout
    assert "error" not in json.loads((tmp_path / "report.0.json").read_text())[case]
    assert json.loads(output) == {"launches": 4}
