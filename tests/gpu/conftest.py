"""The GPU tests take bundles that `scripts/build-gpu-bundles` made elsewhere."""

import ctypes
import functools
import os
from pathlib import Path

import pytest

import runtime
from tests.support.commands import ROOT

BUNDLES = Path(os.environ.get("CUBINET_GPU_BUNDLES", ROOT / "build/gpu"))


@functools.cache
def _why_no_gpu():
    try:
        if hasattr(ctypes.CDLL("libcuda.so.1"), "take_log"):
            return "the recording driver is loaded; run tests/gpu in a process of its own"
    except OSError:
        return "there is no NVIDIA driver"
    os.environ["CUDA_DISABLE_JIT"] = "1"
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # a hardware queue for each simulated rank
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # JAX would take most of the GPU.
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    return "" if torch.cuda.get_device_capability() == (9, 0) else "the bundles are for Hopper"


def pytest_runtest_setup(item):
    if reason := _why_no_gpu():
        pytest.skip(reason)


@pytest.fixture(scope="session")
def prebuilt():
    """`prebuilt("probes")` gives the path of something that was built elsewhere."""

    def find(name):
        if not (BUNDLES / name).exists():
            pytest.fail(f"{BUNDLES / name} is missing; scripts/build-gpu-bundles makes it")
        return BUNDLES / name

    return find


@pytest.fixture(scope="session")
def shipped_bundle(prebuilt):
    return prebuilt("shipped")


@pytest.fixture(scope="session")
def probe_bundle(prebuilt):
    return prebuilt("probes")


@pytest.fixture
def capped(prebuilt, monkeypatch, max_cluster):
    """The default build, as on a GPU whose clusters end at the test's `max_cluster` blocks."""
    monkeypatch.setenv("CUBINET_MAX_CLUSTER", str(max_cluster))
    return runtime.load(prebuilt("default"))


@pytest.fixture(autouse=True)
def _seeded_and_synchronised():
    import torch

    torch.manual_seed(0)
    yield
    torch.cuda.synchronize()
