"""What only a new process can show: first launches, forks, and errors that ruin a context."""

import concurrent.futures
import textwrap

import pytest

from tests.support.commands import run_script

PRELUDE = """
import gc, os, sys
import runtime
shipped, probes = (runtime.load(path) for path in sys.argv[1:3])
"""
WITH_TORCH = """
import torch
from tests.gpu.support import *
"""
SCRIPTS = {
    "no compiler and no child process": WITH_TORCH
    + """
import importlib.util
def libraries():
    return {line.split()[-1] for line in open("/proc/self/maps") if ".so" in line}
x, weight, out = random(2, 4096), random(4096), poisoned(2, 4096)
expected, before, events = rmsnorm_reference(x, weight), libraries(), []
starts = ("subprocess.Popen", "os.exec", "os.fork", "os.posix_spawn", "os.system", "os.mkdir")
sys.addaudithook(lambda event, args: event in starts and events.append(event))
shipped.preload()
shipped["rmsnorm"](x, weight, out)
new = [name for name in libraries() - before if not "cuda/bindings" in name]
assert not [name for name in new if any(w in name for w in ("jit", "nvvm", "nvrtc", "cute"))], new
assert not events and "cutlass" not in sys.modules and os.environ["CUDA_DISABLE_JIT"] == "1"
assert_rounded_from(out, expected)
""",
    "first launch in capture, and the bundle dropped before replay": WITH_TORCH
    + """
x, weight, copy, out = random(5, 7168), random(7168), poisoned(5, 7168), poisoned(5, 7168)
def work():
    shipped["tile_copy"](x, copy)
    gc.collect()
    shipped["rmsnorm"](copy, weight, out)
graph = captured(work)
del shipped, probes
gc.collect()
x.normal_()
graph.replay()
assert_rounded_from(out, rmsnorm_reference(x, weight))
""",
    "after preload, a first launch releases a spinning kernel": WITH_TORCH
    + """
flag, seen, one = integers(0), integers(0), integers(1)
spinning, releasing = torch.cuda.Stream(), torch.cuda.Stream()
probes.preload()
torch.cuda.synchronize()
from runtime._cuda.driver import driver
driver().api.cuModuleLoadData = None
probes["spin"](flag, seen, 3_000_000_000, stream=spinning)
probes["prompt_copy"].select(waits=True)(one, flag, stream=releasing)
torch.cuda.synchronize()
assert seen.item() == 1
""",
    "sixteen threads load a cold kernel once": WITH_TORCH
    + """
import concurrent.futures, threading
from runtime._cuda.driver import driver
api, loads = driver().api, []
load = api.cuModuleLoadData
api.cuModuleLoadData = lambda image: (loads.append(1), load(image))[1]
src, dst, start = random(16, 8, 64), poisoned(16, 8, 64), threading.Barrier(16)
pairs = list(zip(src, dst))
def work(pair):
    start.wait(60)
    shipped["tile_copy"](*pair)
list(concurrent.futures.ThreadPoolExecutor(16).map(work, pairs, timeout=60))
assert torch.equal(dst, src) and len(loads) == 1
""",
    "fork before a load works, and after one is refused": """
from cuda.bindings import driver as cuda
kernel = probes["cooperative"]
assert cuda.cuDeviceGetCount()[0] == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED
def launch():
    cuda.cuInit(0)
    cuda.cuCtxSetCurrent(cuda.cuDevicePrimaryCtxRetain(0)[1])
    address = cuda.cuMemAlloc(4)[1]
    cuda.cuMemsetD32(address, 0, 1)
    kernel(runtime.Tensor(address, "i32", (1,)), 3, stream=0)
    result = bytearray(4)
    cuda.cuMemcpyDtoH(result, address, 4)
    return result[0] == 3
def refused():
    try:
        kernel(runtime.Tensor(256, "i32", (1,)), 3, stream=0)
    except runtime.DeviceError as error:
        return "forked" in str(error)
def in_child(work):
    if not (child := os.fork()):
        os._exit(0 if work() else 1)
    return os.waitpid(child, 0)[1] == 0
assert in_child(launch) and launch() and in_child(refused)
""",
    "a sticky error is named, and nothing is tried again": """
from cuda.bindings import driver as cuda
from runtime._cuda.contexts import find_context
nowhere = runtime.Tensor(0x1000, "i32", (1,), device=0)
probes["cooperative"](nowhere, 1, stream=0)
cuda.cuCtxSetCurrent(find_context(0).handle)
assert cuda.cuCtxSynchronize()[0] == cuda.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
for _ in range(2):
    try:
        probes["cooperative"](nowhere, 1, stream=0)
    except runtime.DriverError as error:
        assert error.sticky and error.code == 700 and "Restart" in str(error), error
    else:
        raise AssertionError("it launched")
""",
}


@pytest.fixture(scope="module")
def outcomes(shipped_bundle, probe_bundle, tmp_path_factory):
    """The processes run side by side, since each spends seconds on importing torch."""
    env = {"CUDA_DISABLE_JIT": "1", "HOME": tmp_path_factory.mktemp("home")}

    def run(script):
        source = textwrap.dedent(PRELUDE + script)
        return run_script(source, shipped_bundle, probe_bundle, env=env, status=None, timeout=120)

    with concurrent.futures.ThreadPoolExecutor(len(SCRIPTS)) as pool:
        return dict(zip(SCRIPTS, pool.map(run, SCRIPTS.values()), strict=True))


@pytest.mark.parametrize("name", SCRIPTS)
def test_in_a_fresh_process(outcomes, name):
    assert outcomes[name].returncode == 0, outcomes[name].stderr
