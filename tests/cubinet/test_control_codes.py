"""No input can send a control code to the terminal."""

import json
import shutil

import pytest

from tests.support.commands import ROOT, run_python
from tests.support.projects import spec, write_spec

CODES = "\x1b[2J\x07\x9b\u202e"


@pytest.mark.parametrize(
    "words",
    [
        ["check", "spec.yaml"],
        ["check", CODES],
        ["check", "spec.yaml", f"--{CODES}"],
        ["init", f"new{CODES}"],
        ["inspect", f"bundle{CODES}"],
        ["covers", f"bundle{CODES}", "calls.jsonl", "--device", "sm_90"],
    ],
)
def test_control_codes_are_spelt_out(tmp_path, words):
    write_spec(tmp_path, spec(more=f"{json.dumps(CODES)}: 1"))
    shutil.copytree(ROOT / "tests/data/format-1/bundle", tmp_path / f"bundle{CODES}")
    (tmp_path / "calls.jsonl").write_text(json.dumps({"kernel": "tile_copy", "args": {CODES: 1}}))
    result = run_python("-m", "cubinet", *words, cwd=tmp_path, status=None)
    text = result.stdout + result.stderr
    assert r"\x1b[2J\x07\x9b\u202e" in text
    assert text.replace("\n", "").isprintable()
