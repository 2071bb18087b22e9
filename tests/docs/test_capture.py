"""Runs the commands of docs/guides/capture.md."""

import shutil
import subprocess

from tests.support.commands import ROOT
from tests.support.docs import code_blocks, shell_environment

PAGE = "docs/guides/capture.md"


def test_the_guide_ends_in_a_program_that_compiles_nothing(tmp_path):
    folder = shutil.copytree(ROOT / "examples/replay", tmp_path / "replay")
    script = "\n".join(['cubinet() { python -m cubinet "$@"; }', *code_blocks(PAGE, "sh")])
    options = {"cwd": folder, "env": shell_environment(), "capture_output": True, "text": True}
    result = subprocess.run(["bash", "-ec", script], **options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines().count("ready") == 4
    assert len(list(folder.glob("specs/Scale_*.yaml"))) == 2
