"""Real processes on torch's symmetric memory: one for each GPU, or two that share the only one."""

import os
import subprocess
import sys

import pytest

from tests.support.commands import ROOT
from tests.support.docs import code_blocks

torch = pytest.importorskip("torch")


def torchrun(*program, cwd=ROOT):
    gpus = torch.cuda.device_count()
    world = max(size for size in (2, 4, 8, 16) if size <= max(gpus, 2))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    if gpus < world:
        environment["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world}"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, *map(str, program)],
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr[:4000]
    return world, result.stdout


def test_every_operation_is_right_across_processes(shipped_bundle):
    world, printed = torchrun("-m", "tests.gpu.one_rank", shipped_bundle)
    assert all(f"rank {rank} is right" in printed for rank in range(world)), printed


def test_the_examples_in_the_manual_run(shipped_bundle, tmp_path, monkeypatch):
    across, simulated = code_blocks("docs/guides/collectives.md", "python")
    (tmp_path / "artifacts").symlink_to(shipped_bundle)
    (tmp_path / "serve.py").write_text(across)
    torchrun("serve.py", cwd=tmp_path)
    monkeypatch.chdir(tmp_path)
    exec(simulated, {})
