"""library_program.py gives the same bits under the JIT and under a strict replay.

These need the DSL, quack and FlashAttention. CUBINET_REPLAY_FOLDER names a folder in which
`benchmarks.replay` has already captured and built.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import replay

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("cutlass", "quack", "flash_attn"))),
    reason="the DSL, quack or FlashAttention is not installed",
)
PARTS = min(8, os.cpu_count())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if ready := os.environ.get("CUBINET_REPLAY_FOLDER"):
        return Path(ready)
    replay.capture_and_build(made := tmp_path_factory.mktemp("replay"), PARTS)
    return made


def assert_same_bits(replayed, folder):
    jit = replay.read_reports(folder / "captured")
    assert replayed
    assert {name: case["error"] for name, case in replayed.items() if "error" in case} == {}
    repeatable = [name for name in replayed if jit[name]["repeats"]]
    assert len(repeatable) >= 0.9 * len(replayed)
    assert [name for name in repeatable if replayed[name]["bits"] != jit[name]["bits"]] == []


def test_every_compile_is_captured(folder):
    assert not (folder / "specs/not-captured.txt").exists()
    assert len(list(folder.glob("specs/*.yaml"))) >= 40


def test_a_strict_replay_gives_the_jits_bits(folder):
    replayed = replay.run_program(folder / "replay", PARTS, replay.strictly(folder))
    assert replayed.keys() == replay.read_reports(folder / "captured").keys()
    assert_same_bits(replayed, folder)


def test_both_ranks_under_torchrun(folder):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    subprocess.run(
        [*replay.strictly(folder), *torchrun, "-m", replay.PROGRAM, folder / "rank"], check=True
    )
    for rank in range(2):
        assert_same_bits(json.loads((folder / f"rank.{rank}.json").read_text()), folder)
