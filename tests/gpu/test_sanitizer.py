"""The shipped kernels under compute-sanitizer."""

import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("torch")

from tests.gpu import rows
from tests.support.commands import ROOT


def sanitized(tool, bundle, job):
    program = shutil.which("compute-sanitizer")
    if not program:
        pytest.skip("compute-sanitizer is not on the PATH")
    options = ["--tool", tool, "--kernel-name", "kns=cutlass_", "--error-exitcode", "9"]
    options += ["--print-limit", "5"]
    if tool == "memcheck":  # cuda-bindings asks the driver for functions that it may not have.
        options += ["--padding", "4096", "--report-api-errors", "no"]
    # Without torch's cache, each tensor is an allocation of its own.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(
        [program, *options, sys.executable, "-m", "tests.gpu.sanitized", bundle, *job.split()],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=200,
    )
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    return result


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(
    ("job", "max_cluster"),
    [
        *((f"row_kernel {name}", 16) for name in rows.NAMES),
        ("gemm_kernels", 16),
        ("decode_kernels", 16),
        ("gemv_kernels", 16),
        ("tile_copy", 16),
        ("collectives", 16),
        ("collectives", 1),
    ],
)
def test_no_error_is_found(shipped_bundle, monkeypatch, tool, job, max_cluster):
    monkeypatch.setenv("CUBINET_MAX_CLUSTER", str(max_cluster))
    result = sanitized(tool, shipped_bundle, job)
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-2000:]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_no_error_is_found_in_tiles_of_the_flexible_gemm(prebuilt, tool):
    result = sanitized(tool, prebuilt("forced_gemm"), "gemm_tiles")
    assert result.returncode == 0, result.stdout[:3000] + result.stderr[-2000:]


@pytest.mark.parametrize(
    ("tool", "bundle", "job", "report"),
    [
        ("memcheck", "shipped", "overrun", "Invalid __global__ read"),
        ("racecheck", "probes", "race", "Race reported"),
        ("synccheck", "probes", "outside_mask", "Barrier error"),
    ],
)
def test_each_tool_catches_its_control(prebuilt, tool, bundle, job, report):
    result = sanitized(tool, prebuilt(bundle), job)
    assert report in result.stdout and result.returncode, (
        result.stdout[:3000] + result.stderr[-2000:]
    )
