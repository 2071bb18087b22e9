"""The native launcher leaks nothing, and is clean under AddressSanitizer and UBSan."""

import shutil
import subprocess
import sysconfig

from tests.support.commands import ROOT, run_python, run_script

LAUNCH_AND_COUNT = """
import contextlib, ctypes, gc, sys
import numpy, torch
import runtime
from tests.support.arrays import empty, on_gpu, raw
from runtime._arguments import torch_tensors
from tests.support.recording_driver import RecordingDriver

class Heap(ctypes.Structure):
    _fields_ = [(f"field{index}", ctypes.c_size_t) for index in range(10)]

mallinfo = ctypes.CDLL(None).mallinfo2
mallinfo.restype = Heap
driver = RecordingDriver()
driver["recording"] = 0
shipped, probes = map(runtime.load, sys.argv[1:])
rmsnorm, control = shipped["rmsnorm"], probes["control"]
groups = probes["echo_groups"].select(mode="PLAIN")
shapes = (2, 4096), (2, 4096), 4096
x, other, weight = (on_gpu(torch.zeros(shape, dtype=torch.float16)) for shape in shapes)
batched = on_gpu(torch.zeros(1, 2, 4096, dtype=torch.float16))
torch_tensors.allocate = lambda dtype, shape, strides, *_: empty(shape, strides, torch.float16)
plain, counts = raw("f16", 2, 4096), raw("i32", 4)
eps, options = numpy.float32(1e-5), {"pdl": False, "order_streams": False}
stream = type("Stream", (), {"cuda_stream": 2**40})()
side = type("Stream", (torch.Stream,), {"cuda_stream": 2**41})()
type(x).record_stream = lambda tensor, stream: None
listed = raw("i64", 32), [raw("f32", 13)], 2**40, 8
held = (x, batched, side, weight, plain, counts, eps, options, stream)
held += (listed[1], *listed[1], rmsnorm, None)

def work(rounds):
    for _ in range(rounds):
        rmsnorm(x, weight, x)
        rmsnorm(plain, weight, out=plain, eps=eps, stream=stream, options=options)
        control(counts, 103, stream=2**40)
        groups(*listed, table=counts, stream=0)
        rmsnorm.supports(x, x, x)
        rmsnorm(x, weight, x, other, other, eps)
        rmsnorm(batched, weight)
    for _ in range(rounds // 10):
        rmsnorm(batched, weight, residual=batched)
    for _ in range(rounds // 2000):
        with contextlib.suppress(runtime.CallError):
            rmsnorm(x, x, x)
        for _ in range(10):
            rmsnorm(x, weight, x, stream=side)
        runtime.load(sys.argv[2])["control"](counts, 1, stream=0)
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4,096 names alive, by their addresses.
    heap = mallinfo()
    return [heap.field7 + heap.field4, sys.getallocatedblocks(), *map(sys.getrefcount, held)]

before = work(40_000)
launches = driver["launch_count"]
after = work(200_000)
print(driver["launch_count"] - launches, *(b - a for a, b in zip(before, after)))
"""


def test_two_million_launches_leak_no_memory_and_no_references(
    shipped_bundle, probe_bundle, driver_env
):
    output = run_script(LAUNCH_AND_COUNT, shipped_bundle, probe_bundle, env=driver_env).stdout
    launches, heap_bytes, blocks, *references, nones = map(int, output.split())
    assert launches >= 2_000_000
    assert heap_bytes < 100_000 and blocks < 50 and abs(nones) < 50
    assert references == [0] * len(references)


def test_clean_under_the_sanitizers(shipped_bundle, probe_bundle, run_folder, tmp_path):
    for folder in ("runtime", "builder", "tests"):
        ignored = shutil.ignore_patterns("*.so")
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=ignored)
    flags = ["-O1", "-g", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror"]
    flags += ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    flags += [f"-I{sysconfig.get_path('include')}", "-o", tmp_path / "runtime/_native.abi3.so"]
    subprocess.run(["gcc", *flags, ROOT / "runtime/native/unity.c", "-lm"], check=True)

    def library(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    (tmp_path / "conftest.py").write_text(
        "import runtime._native, pathlib\n"
        "assert b'__asan_init' in pathlib.Path(runtime._native.__file__).read_bytes()\n"
    )
    env = {
        # Without libstdc++ from the start, ASan cannot intercept torch's exceptions.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=32",
        "PYTHONPATH": tmp_path,
        "CUBINET_TEST_RUN": run_folder,
        "CUBINET_FUZZ_RUNS": 150,
    }
    names = ("evaluators_agree", "calls", "frameworks", "serving", "damage")
    names += ("overlap", "streams", "torch_tensors", "leading_axes", "allocation", "cupy")
    files = [next(tmp_path.glob(f"tests/runtime/*/test_{name}.py")) for name in names]
    in_this_process = "not python and not fork and not sticky and not nobody and not damaged_file"
    options = ["-q", "-x", "-s", "-p", "no:cacheprovider", "-k", in_this_process]
    result = run_python("-m", "pytest", *options, *files, env=env, cwd=tmp_path)
    assert " passed" in result.stdout and " skipped" not in result.stdout
