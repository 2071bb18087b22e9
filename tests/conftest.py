"""Fixtures for the tests that need no GPU: real bundles, and the recording driver."""

import contextlib
import ctypes
import fcntl
import os
from pathlib import Path

import pytest

import runtime
from runtime._arguments import torch_tensors
from runtime._cuda.router import Router
from tests.support import arrays
from tests.support.commands import ROOT, run_builder
from tests.support.recording_driver import RecordingDriver, compile_driver
from tests.support.sampling import sampled_specs


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """One folder for the whole run, which xdist's workers share."""
    if inherited := os.environ.get("CUBINET_TEST_RUN"):  # A test runs pytest again.
        return Path(inherited)
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _private_cache(run_folder):
    """CUBINET_TEST_CACHE keeps compiled variants between runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBINET_CACHE", os.environ.get("CUBINET_TEST_CACHE", f"{run_folder}/cache"))
        yield


@pytest.fixture(scope="session")
def build_once(run_folder):
    """`build_once(name, *arguments)` gives a bundle's folder. Do not change what is in it."""

    def build(name, *arguments, **options):
        out = run_folder / "bundles" / name
        with (run_folder / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (out / "manifest.json").exists():
                run_builder("build", *arguments, "--out", out, **options)
        return out

    return build


@pytest.fixture(scope="session")
def shipped_bundle(build_once):
    """Two of the shipped kernels, in few variants. On a GPU, this is all of them."""
    return build_once("shipped", ROOT / "tests/kernels/small")


@pytest.fixture(scope="session")
def sampled_bundle(build_once, tmp_path_factory):
    """Every kernel of specs/, in a sample of its default variants."""
    specs = sampled_specs(tmp_path_factory.mktemp("sampled") / "specs")
    return build_once("sampled", specs, timeout=1200)


@pytest.fixture(scope="session")
def probe_bundle(build_once):
    return build_once("probes", ROOT / "tests/kernels/probes")


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    return compile_driver(tmp_path_factory.mktemp("driver")).parent


@pytest.fixture(scope="session")
def driver_env(driver_folder):
    """The environment that gives a child process the recording driver."""
    return {"LD_LIBRARY_PATH": str(driver_folder)}


@pytest.fixture(scope="session")
def _loaded_driver(driver_folder):
    try:
        loaded = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return RecordingDriver(driver_folder / "libcuda.so.1")
    if not hasattr(loaded, "take_log"):
        pytest.skip("the real driver is loaded; run tests/gpu in a process of its own")
    return RecordingDriver()


@pytest.fixture
def driver(_loaded_driver):
    """The recording driver, with one H100 and no context."""
    _loaded_driver.reset()
    return _loaded_driver


@pytest.fixture
def allocator(monkeypatch):
    """Has outputs made on the CPU. It lists the streams that were entered to make them."""
    import torch

    streams = []
    monkeypatch.setattr(torch_tensors, "empty_on_current_stream", lambda: arrays.empty)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "stream", lambda x: contextlib.nullcontext(streams.append(x)))
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda handle, _: handle)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: 0)
    return streams


@pytest.fixture
def python_calls(monkeypatch):
    """Lists the calls that the native launcher has handed to Python."""
    entries = []
    for name in ("_call_in_python", "_supports_in_python"):
        method = getattr(Router, name)
        counted = lambda *args, method=method: (entries.append(method), method(*args))[1]  # noqa: E731
        monkeypatch.setattr(Router, name, counted)
    return entries


@pytest.fixture(params=["native", "python"])
def evaluator(request):
    return request.param


@pytest.fixture
def shipped(shipped_bundle, evaluator):
    return runtime.load(shipped_bundle, evaluator=evaluator)


@pytest.fixture
def probes(probe_bundle, evaluator):
    return runtime.load(probe_bundle, evaluator=evaluator)
