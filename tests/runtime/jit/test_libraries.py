"""Real libraries' wrappers are captured, built and replayed into the recording driver."""

import json
import sys

import pytest

from tests.support.commands import run_python

pytest.importorskip("quack")


def test_a_strict_replay_launches_a_closure_and_a_class_made_at_run_time(driver_folder, tmp_path):
    cases = ("attention-softcap", "gemm_act-relu")
    rehearsal = ("-m", "tests.support.library_rehearsal", driver_folder / "libcuda.so.1")
    program = ("--", sys.executable, *rehearsal, tmp_path / "report", "--only", *cases)
    run_python("-m", "cubinet", "capture", "--out", tmp_path / "specs", *program)
    run_python("-m", "cubinet", "build", tmp_path / "specs", "--out", tmp_path / "bundle")
    output = run_python("-m", "cubinet", "run", tmp_path / "bundle", "--strict", *program).stdout
    report = json.loads((tmp_path / "report.0.json").read_text())
    assert [report[case].get("error") for case in cases] == [None, None]
    assert json.loads(output) == {"launches": 4 * len(cases)}
