"""Captures tests/kernels/captured, builds it, and replays it into the recording driver."""

import json
import shutil
import signal
import struct
import sys

import pytest

import runtime
from tests.support.commands import ROOT, files_in, run_python
from tests.support.recording_driver import FRAMEWORK_STREAM

BORROW = """
import numpy
from tests.support.arrays import DLPackOnly
function, x = borrowed(DLPackOnly(array := numpy.zeros(300, "f4")))
"""
EVERYTHING = (
    f"{BORROW}in_child('spawn', minted); scale(); in_script(); counting(); direct(); probe(); "
    "widths()"
)
WORKSPACES = """
from cutlass.cute.experimental import host_runtime
from tests.kernels.probes.real_kernels import store_tile, two_workspaces
table, stream = make_fake_compact_tensor(cutlass.Int64, (2,)), make_fake_stream()
function = cute.compile(two_workspaces, table, cutlass.Float32(0), stream)
arguments = from_dlpack(__import__("numpy").zeros(2, "i8")), 0.0, CUstream(0)
needs = [function.get_aux_func(host_runtime.QueryDeviceWorkspaceFunc, store_tile)(*arguments)]
if hasattr(host_runtime, "QueryWorkspaceRequirementsFunc"):  # since the DSL 4.9
    query = function.get_aux_func(host_runtime.QueryWorkspaceRequirementsFunc)
    needs += [*query(*arguments), query.get_workspace_argument_count()]
print(type(function).__name__, needs)
"""
# Runs statements in the application, each in a fork of its own, and reports on each.
HARNESS = """
import json, os, struct
from pathlib import Path
import runtime
from tests.support.recording_driver import RecordingDriver

def launches():
    return [[x.grid, x.block, x.stream, [p.hex() for p in x.params]] for x in driver.launches()]

def tensor(address, size=512):
    return runtime.Tensor(address, "f32", [size], device=0)

for name, source in json.loads(os.environ["CASES"]).items():
    if not os.fork():
        driver, result = RecordingDriver(os.environ["DRIVER"]), None
        driver.reset()
        driver.use_device(0)
        try:
            exec(source)
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
        print("RESULT", json.dumps([name, result]), flush=True)
        os._exit(0)
    os.wait()
"""
CHANGES = {
    "library.BIAS = 2.0": "library.BIAS: expected 1.0, found 2.0",
    "library.BIAS = 1": "library.BIAS: expected 1.0, found 1",
    "library.Scale.threads = 64": "library.Scale.threads: expected 128, found 64",
    "library.shift = lambda value: value": "library.shift: expected library.shift:",
    "library.TABLE[5] = 1": "library.TABLE: expected list",
    "library.Pair.__annotations__['alpha'] = int": "the bases and fields of library.Pair",
    "library.float = abs": "library.float: expected nothing",
    "cute.ceil_div = lambda a, b: a": "found ceil_div from __main__.<lambda>",
    "cute.ceil_div = cute.round_up": "the DSL's functions in cutlass.cute: expected its own",
    "library.shift.__defaults__ = (1,)": "library.shift: expected",
    "library.shift.__code__ = library.capped.__code__": "found library.capped",
    "library.Scale.kernel.__wrapped__.__annotations__['alpha'] = int": "library.Scale.kernel",
    "cutlass.Float32.__mul__ = lambda a, b: a": "Float32",
    "os.environ['LIBRARY_ROWS'] = '2'": "$LIBRARY_ROWS has changed",
    "os.environ['CUTE_DSL_LINEINFO'] = '1'": "CUTE_DSL_LINEINFO: expected nothing, found 1",
}
OTHER_ARGUMENTS = {
    "scale(library.Scale(2.5, library.capped(30.0)))": "self.factor: expected 1.5, found 2.5",
    "scale(library.Scale(1.5, library.capped(50.0)))": "limit: expected 30.0, found 50.0",
    "scale(rounds=3)": "rounds: expected 2, found 3",
    "scale(align=8)": "x.align: expected 16, found 8",
    "scale(options='--enable-tvm-ffi --opt-level 1')": "found ['--opt-level 1']",
    "scale(options='--enable-tvm-ffi --gpu-arch sm_80')": "target: expected sm_90a, found sm_80",
    "scale(library.Scale(1.5, sys.stdin))": "self.activation is a TextIOWrapper",
    "widths(library.Widths)": "expected library:Wider, found library:Widths",
    "library.Wider.extra = 3; widths()": "library.Wider.extra: expected 2, found 3",
    "counting()": "its trace changes library.COUNTS",
    "scale(kernel := library.Scale(1.5, library.capped(30.0))); scale(kernel)": "an object again",
    "scale().export_to_c": "the program uses `export_to_c`",
    "scale()(tensor(4), tensor(64), library.Pair(1.0, None))": "aligned to 16 bytes",
}
CALLS = {
    "plain": """
function = minted()
function(tensor(0x1000), out=tensor(0x1000), pair=library.Pair(cutlass.Float32(2), None), stream=7)
function(tensor(0x1000, 0), tensor(0, 0), library.Pair(2.0, None), 7, 5)
result = launches()
""",
    "torch": """
import torch
from tests.support.arrays import on_gpu
x, function = on_gpu(torch.zeros(256)).requires_grad_(), scale()
for _ in range(2):
    function(x, x, library.Pair(1.0, None))
result = [launches(), x._version]
""",
    "borrowed": BORROW
    + "function(x, x, library.Pair(1.0, None), CUstream(9)); result = [launches(), x.data_ptr]",
    "widths": """
import torch
from tests.support.arrays import on_gpu
pairs = on_gpu(torch.empty(5, dtype=torch.float4_e2m1fn_x2))
type(pairs).device = torch.device("cuda", 0)
widths()(0x7000, 0x8000, pairs)
result = launches()
""",
    "script": "in_script()(pointer(0x7000), 4); result = launches()",
    "direct": "library.fill(pointer(0x7000), 9); result = launches()",
    "null": "f = in_script(); f(pointer(0), 0xFFFFFFFF); f(pointer(0), 3.0); result = launches()",
    "bound": "in_script().to(None)(pointer(0x7000), 4); result = launches()",
    "probe": "result = probe().artifacts.CUBIN[:4].hex()",
}


def cubinet(*arguments, **options):
    return run_python("-m", "cubinet", *arguments, **options)


def app(project, *statements):
    return "--", sys.executable, project / "app.py", *statements


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured") / "project"
    shutil.copytree(ROOT / "tests/kernels/captured", folder)
    cubinet("capture", "--out", folder / "specs", "--target", "sm_90a", *app(folder, EVERYTHING))
    warnings = cubinet("build", folder / "specs", "--out", folder / "bundle").stderr
    assert "always be a miss in a replay: its trace changes library.COUNTS" in warnings
    return folder


@pytest.fixture(scope="module")
def replayed(project, driver_folder):
    def run(cases, *flags, folder=project):
        env = {
            "CASES": json.dumps(cases),
            "DRIVER": driver_folder / "libcuda.so.1",
            "CUTE_DSL_ARCH": "sm_90a",
        }
        output = cubinet("run", project / "bundle", *flags, *app(folder, HARNESS), env=env).stdout
        return dict(json.loads(x[7:]) for x in output.splitlines() if x.startswith("RESULT"))

    return run


@pytest.fixture(scope="module")
def strict(replayed):
    changes = {change: f"scale(); {change}; scale()" for change in CHANGES}
    return replayed(changes | {source: source for source in OTHER_ARGUMENTS} | CALLS, "--strict")


@pytest.mark.parametrize(("case", "reason"), (CHANGES | OTHER_ARGUMENTS).items())
def test_a_strict_miss_says_what_differs(strict, case, reason):
    assert strict[case].startswith("ReplayError: ")
    assert reason in strict[case]


def test_a_call_takes_keywords_defaults_and_the_dsls_scalars(strict):
    (grid, block, stream, params), *_ = strict["plain"]
    assert (grid, block, stream) == ([8, 2, 3], [64, 1, 1], 7)
    assert params[-1] == struct.pack("f", 2).hex()


def test_a_call_takes_the_dsls_tensors_and_a_real_stream(strict):
    [(grid, _, stream, params)], address = strict["borrowed"]
    assert (grid, stream) == ([3, 1, 3], 9)
    assert params[0].startswith(struct.pack("Q", address).hex())


def test_a_call_has_no_rule_about_autograd_or_overlap(strict):
    launches, version = strict["torch"]
    assert [launch[:3] for launch in launches] == [[[2, 2, 3], [128, 1, 1], FRAMEWORK_STREAM]] * 2
    assert version == 0


def test_functions_of_the_script_and_direct_calls_launch_on_the_null_stream(strict):
    address = struct.pack("Q", 0x7000).hex()
    launches = [launch[2:] for launch in strict["script"] + strict["direct"]]
    assert launches == [[0, [address, struct.pack("i", n).hex()]] for n in (4, 5, 9)]


def test_without_tvm_ffi_a_pointer_may_be_null_and_scalars_are_cast(strict):
    passed = [params for *_, params in strict["null"][::2]]
    assert passed == [["00" * 8, struct.pack("i", n).hex()] for n in (-1, 3)]


def test_a_classmethod_gets_its_own_class_and_the_dsls_other_element_types(strict):
    assert [launch[:2] for launch in strict["widths"]] == [[[3, 3, 5], [2, 1, 1]]]


def test_workspace_queries_get_the_dsls_answers(project, tmp_path):
    program, env = app(project, WORKSPACES), {"CUTE_DSL_ARCH": "sm_90a"}
    real = cubinet("capture", "--out", tmp_path, *program, env=env).stdout.partition(" ")[2]
    cubinet("build", tmp_path, "--out", bundle := tmp_path / "bundle")
    assert cubinet("run", bundle, "--strict", *program, env=env).stdout == f"Replayed {real}"
    assert "size_in_bytes=32768" in real


def test_a_function_can_be_bound_to_a_device(strict):
    assert strict["bound"] == strict["script"]


def test_active_clusters_are_captured_and_guarded(project, driver_folder, tmp_path):
    env = {"CUTE_DSL_ARCH": "sm_90a", "DRIVER": driver_folder / "libcuda.so.1"}
    cases = {"here": "clustered()(pointer(0x7000)); result = launches()[0][0]"}
    cases["fewer"] = "os.environ['CUBINET_MAX_CLUSTER'] = '1'; clustered()"
    program = app(project, HARNESS)
    cubinet("capture", "--out", tmp_path, *program, env=env | {"CASES": '{"": "clustered()"}'})
    cubinet("build", tmp_path, "--out", bundle := tmp_path / "bundle")
    output = cubinet("run", bundle, "--strict", *program, env=env | {"CASES": json.dumps(cases)})
    assert '["here", [130, 1, 1]]' in output.stdout
    assert "active clusters of size 2: expected 65, found 0" in output.stdout
    (by_name,) = runtime.load(bundle).values()
    same, other = (runtime.Device("sm_90", sm_count=132, active_clusters={2: n}) for n in (65, 66))
    assert by_name.supports(0x7000, device=same)
    with pytest.raises(runtime.CallError, match=r"clusters\(2\) = 65, and this one has 66"):
        by_name.explain(0x7000, device=other)


def test_the_dsls_own_probe_gets_a_cubin(strict):
    assert bytes.fromhex(strict["probe"]) == b"\x7fELF"


def test_a_moved_project_hits_until_a_file_changes(project, replayed, tmp_path):
    moved = shutil.copytree(project, tmp_path / "moved")
    cases = {
        "moved": "result = repr(scale())",
        "data": "Path(library.__file__).with_name('offset.txt').write_text('7'); scale()",
        "source": "print(file=open(library.__file__, 'a'), flush=True); scale()",
    }
    results = replayed(cases, "--strict", folder=moved)
    assert results["moved"].startswith("<Replayed Scale_")
    assert "offset.txt has changed" in results["data"]
    assert "the source of library has changed" in results["source"]


def test_verify_traces_each_hit_and_finds_what_no_guard_sees(project):
    hidden = "import math; math.sqrt = lambda value: 5.0; scale()"
    command = app(project, "print(scale(), minted(), in_script())", hidden)
    env = {"CUTE_DSL_ARCH": "sm_90a"}
    result = cubinet("run", project / "bundle", "--strict", "--verify", *command, env=env, status=1)
    assert result.stdout.count("<Replayed") == 3
    assert "passed its guards, but expected the trace" in result.stderr


def test_misses_compile_and_are_written_down(project, tmp_path):
    twice = "kernel = library.Scale(1.5, library.capped(30.0)); scale(kernel); f = scale(kernel)"
    command = app(project, twice, "print(kernel.factor, type(f).__name__)")
    env = {"CUTE_DSL_ARCH": "sm_90a"}
    result = cubinet("run", project / "bundle", "--misses", tmp_path, *command, env=env)
    factor, kind = result.stdout.split()
    assert float(factor) == 6 and kind != "Replayed"  # as after two real traces
    assert "1 variants" in cubinet("check", tmp_path).stdout
    (spec,) = tmp_path.glob("Scale_*.yaml")
    assert "factor: 3.0" in spec.read_text()


def test_capturing_again_in_another_order_adds_only_what_is_new(project, tmp_path):
    again = shutil.copytree(project, tmp_path / "again")
    for spec in (again / "specs").glob("M*.yaml"):
        spec.unlink()
    statements = (
        f"import cubinet; cubinet.capture({str(again / 'specs')!r})",
        "in_child('fork', scale); minted()",
        "scale(library.Scale(1.5, library.capped(30.0)), options='--keep-ptx --dump-dir .')",
    )
    run_python(*app(again, *statements)[2:], env={"CUTE_DSL_ARCH": "sm_90a"}, cwd=tmp_path)
    assert "not captured: app.py:" in cubinet("check", again / "specs").stderr
    specs = files_in(again / "specs")
    assert b"the options that write files" in specs.pop("not-captured.txt")
    assert not any(b"PYTEST" in text for text in specs.values())
    assert specs == files_in(project / "specs")


def test_a_trace_that_the_builder_cannot_repeat_fails_by_name(project, tmp_path):
    edited = shutil.copytree(project, tmp_path / "edited")
    (edited / "offset.txt").write_text("2")
    only = ("--only", "Scale_*", "--out", tmp_path / "out")
    errors = cubinet("build", edited / "specs", *only, status=1).stderr
    assert "Scale_" in errors and "its trace differs from the one that the application" in errors
    assert "To leave a captured compile to the JIT, delete its spec." in errors


def test_a_captured_bundle_is_an_ordinary_one(project, driver, tmp_path):
    cubinet("pack", project / "bundle", "--format", "tar", "--out", tmp_path / "bundle.tar")
    shutil.unpack_archive(tmp_path / "bundle.tar", tmp_path / "unpacked")
    folder = next((tmp_path / "unpacked").rglob("manifest.json")).parent
    cubinet("verify", folder)
    bundle = runtime.load(folder)
    (name,) = (name for name in bundle if name.startswith("fill_twice"))
    bundle[name](0x7000, 4, stream=0)
    assert len(driver.launches()) == 2


@pytest.mark.parametrize("command", ["capture", "run"])
def test_the_program_keeps_its_streams_status_and_sitecustomize(project, tmp_path, command):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    start = [command, *(["--out", tmp_path] if command == "capture" else [project / "bundle"])]
    echo = "import sys; print(input(), sys.argv[1:], 'cutlass' in sys.modules); sys.exit(7)"
    env = {"PYTHONPATH": f"{ROOT}:{tmp_path}", "PYTHONUNBUFFERED": 1}
    words = ("--", sys.executable, "-c", echo, "--", "--strict")
    output = cubinet(*start, *words, input="hello", env=env, status=7).stdout
    assert output == "mine\nmine\nhello ['--', '--strict'] False\n"  # Cubinet's, then its own
    cubinet(*start, "--", "sh", "-c", "kill -TERM $$", status=-signal.SIGTERM)
    assert "expected a program" in cubinet(*start, "--", "no-such-program", status=2).stderr
