"""`tune` from end to end, on a simulated GPU whose clock the kernels' stand-ins advance."""

import json
import shlex
import textwrap

import pytest

import runtime
from tests.support.arrays import raw
from tests.support.commands import run_python, run_runtime, run_script, write_files
from tests.support.docs import code_blocks
from tests.support.simulated_gpu import compile_simulator

INPUTS = """
    from tests.support import simulated_gpu

    def inputs(kernel):
        tensor = simulated_gpu.gpu.tensor
        args = {"table": tensor([5, 6, 7]), "indices": tensor([2, 0], "i32"), "out": tensor([0, 0])}
        yield args, {"out": tensor([7, 5])}

    def mistaken(kernel):
        for args, _ in inputs(kernel):
            yield args, {"out": simulated_gpu.gpu.tensor([7, 6])}

    def broken(kernel):
        return 1 / 0

    def shapeless(kernel):
        return [3]
"""


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    return compile_simulator(tmp_path_factory.mktemp("simulator"))


@pytest.fixture
def tune(simulator, probe_bundle, tmp_path):
    write_files(tmp_path, {"inputs.py": INPUTS})

    def run(flags, status=0, bundle=probe_bundle):
        command = ("-m", "tests.support.simulated_gpu", simulator, "tune", bundle)
        result = run_python(*command, *shlex.split(flags), status=status, cwd=tmp_path)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


def entries(folder):
    return json.loads((folder / "tuning.json").read_text())["entries"]


def hashes(bundle, kernel):
    return {str(*v.params.values()): v.hash for v in runtime.load(bundle)[kernel].variants}


def test_the_fastest_right_variant_wins_though_the_first_is_wrong(tune, probe_bundle, tmp_path):
    result = tune("--only accumulate --size n=8,40", status=1)
    assert "manner=wrong: it disagrees with accumulate[manner=slow]" in result.stdout
    manner = hashes(probe_bundle, "accumulate")
    times = {manner["slow"]: 60, manner["quick"]: 15, manner["wrong"]: "inf"}
    common = {"kernel": "accumulate", "gpu": "Recording H100", "variant": manner["quick"]}
    wanted = [{**common, "sizes": {"x.shape[0]": n}, "microseconds": times} for n in (8, 40)]
    assert entries(tmp_path) == wanted
    assert sorted(path.name for path in tmp_path.iterdir()) == ["inputs.py", "tuning.json"]


def test_a_table_is_merged_into(tune, probe_bundle, tmp_path):
    manner = hashes(probe_bundle, "accumulate")

    def entry(variant, size, gpu="Recording H100", kernel="accumulate"):
        sizes = {"x.shape[0]": size}
        return {
            "kernel": kernel,
            "gpu": gpu,
            "variant": variant,
            "sizes": sizes,
            "microseconds": {},
        }

    kept = [entry("0", 8, gpu="Other"), entry(manner["slow"], 99), entry("0", 8, kernel="zebra")]
    replaced = [entry(manner["slow"], 8), entry(manner["wrong"], 5), entry("stale", 6)]
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "entries": kept + replaced}))
    tune("--only accumulate --size n=8", status=1)
    (new,) = (found for found in entries(tmp_path) if found not in kept)
    assert (new["variant"], len(entries(tmp_path))) == (manner["quick"], 4)


def test_recorded_calls_give_the_sizes(tune, tmp_path):
    def call(count, dtype="f32"):
        args = {name: {"dtype": dtype, "shape": [count]} for name in ("x", "total", "out")}
        return json.dumps({"kernel": "accumulate", "args": args}) + "\n"

    (tmp_path / "calls.jsonl").write_text(call(5) + call(5) + call(6, "f16") + call(0) + call(7))
    result = tune("--calls calls.jsonl --only accumulate --json", status=1)
    assert [x["sizes"]["x.shape[0]"] for x in json.loads(result.stdout)["results"]] == [5, 7]
    assert "calls.jsonl:3: skipped" in result.stderr
    assert "x.shape[0]=0 is left out: it launches nothing" in result.stderr


def test_an_index_kernel_is_tuned_on_supplied_inputs(tune, probe_bundle, tmp_path):
    tune("--only gather --inputs inputs.py:inputs --rtol 0 --atol 0")
    (entry,) = entries(tmp_path)
    assert entry["variant"] == hashes(probe_bundle, "gather")["0"]
    assert entry["sizes"] == {"table.shape[0]": 3, "indices.shape[0]": 2}


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        ("--only gather --size n=4 --size rows=4", 1, "never tuned on random data"),
        ("--only gather --inputs inputs.py:inputs", 1, "Give both rtol and atol"),
        ("--only accumulate --size n=1 --lift abc", 2, "fits 0. There are none"),
        ("--only gather --inputs inputs.py:broken", 1, "inputs.py:13: ZeroDivisionError"),
        ("--only gather --inputs inputs.py:shapeless", 1, "a dict of arguments by name"),
        ("--only gather --inputs inputs.py:absent", 2, "defines no function 'absent'"),
        ("--only gather --inputs inputs.py", 2, "expected FILE.py:FUNCTION"),
        ("--only accumulate", 1, "Pass --size n="),
        ("--only accumulate --size n=2000000000", 1, "OUT_OF_MEMORY"),
        ("--only accumulate --size n=-1", 1, "got [-1]"),
        ("--only accumulate --size manner=1", 2, "use --select manner="),
        ("--only accumulate --size n=1,,2", 2, "expected NAME=N,N"),
        ("--only accumulate --size n=1 --rtol nan", 2, "--rtol: expected a finite number"),
        ("--only accumulate --size n=1 --table inputs.py", 1, "inputs.py is damaged"),
        ("--only accumulate --size n=1 --table no/table.json", 1, "not a writable folder"),
        ("--only floats", 1, "Nothing to tune"),
        ("--only acumulate", 2, "Did you mean 'accumulate'?"),
    ],
)
def test_what_cannot_be_tuned_is_explained(tune, tmp_path, flags, status, words):
    result = tune(flags, status)
    assert words in result.stdout + result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["inputs.py"]


def test_rejections_from_mistaken_expectations_hold_until_they_are_lifted(
    tune, probe_bundle, tmp_path
):
    flags = "--only gather --rtol 0 --atol 0 --inputs inputs.py:"
    assert "expected 6, got 5" in tune(flags + "mistaken", status=1).stdout
    assert tune(flags + "inputs", status=1).stdout.count("right here, but was rejected") == 2
    assert entries(tmp_path) == []
    quick, slow = hashes(probe_bundle, "gather")["0"], hashes(probe_bundle, "gather")["40000"]
    tune(flags + f"inputs --lift {slow[:12]}")
    table = json.loads((tmp_path / "tuning.json").read_text())
    assert [entry["variant"] for entry in table["entries"]] == [slow]
    assert [rejection["variant"] for rejection in table["rejected"]] == [quick]


def test_the_python_entry_leaves_aliased_inputs_alone(simulator, probe_bundle, tmp_path):
    script = """
        import sys
        from tests.support.simulated_gpu import install
        gpu = install(sys.argv[1])
        import runtime
        from runtime.tuning import tune

        x, total = gpu.tensor([1, 2]), gpu.tensor([3, 4])
        inputs = [({"x": x, "total": total, "out": total}, {"total": gpu.tensor([6, 9])})]
        (result,) = tune(runtime.load(sys.argv[2])["accumulate"], inputs, sys.argv[3])
        print(result.winner.params, len(result.rejected), gpu.view(total.address, 2)[:])
    """
    result = run_script(script, simulator, probe_bundle, tmp_path / "table.json")
    # Only where `out` is still `total` does the wrong variant's extra 1 reach `total`.
    assert result.stdout == "{'manner': 'wrong'} 2 [3.0, 4.0]\n"


def test_with_no_driver_it_says_so(probe_bundle, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": ""}
    result = run_runtime("tune", probe_bundle, "--size", "n=1", status=1, cwd=tmp_path, env=env)
    assert "GPU" in result.stderr


def test_the_commands_in_the_docs_tune_and_ship(tune, shipped_bundle, tmp_path):
    (tmp_path / "artifacts").symlink_to(shipped_bundle)
    first, second = code_blocks("docs/guides/tuning.md", "sh")[0].splitlines()
    tune(first.removeprefix("cubinet tune artifacts"), bundle="artifacts")
    run_python("-m", *shlex.split(second), cwd=tmp_path)
    rmsnorm = runtime.load(tmp_path / "tuned")["rmsnorm"]
    device = runtime.Device("sm_90", name="Recording H100")
    for rows, threads in ((2, 256), (100, 128)):
        x, weight = raw("bf16", rows, 2048), raw("bf16", 2048)
        assert rmsnorm.explain(x, weight, x, device=device).variant.params["threads"] == threads


def test_the_python_in_the_docs_runs(simulator, probe_bundle, tmp_path):
    """The first block needs torch on a GPU, so tests/gpu runs it; here it has a stand-in."""
    (tmp_path / "artifacts").symlink_to(probe_bundle)
    start = f"from tests.support.simulated_gpu import install; install({str(simulator)!r})\n"
    script = start + textwrap.dedent(INPUTS) + code_blocks("docs/guides/tuning.md", "python")[1]
    assert "gather[delay=0] for sm_90a {}" in run_python("-c", script, cwd=tmp_path).stdout


RUNS = """
    import sys
    from tests.support.simulated_gpu import install
    gpu = install(sys.argv[1])
    import runtime
    from runtime.tuning import tune

    kernel, execute, spoiled = runtime.load(sys.argv[2])["accumulate"], gpu._execute, []
    manners = ("wrong", "slow", "quick")

    def stand_in(launch):
        manner = next(name for name in manners if name in launch.function)
        execute(launch)
        gpu.view(int.from_bytes(launch.params[2][:8], "little"), 1)[0] = 5 + (manner in spoiled)

    def arguments(size):
        return {name: gpu.tensor([0] * size) for name in ("x", "total", "out")}

    def run(*wrong, expected=True, fails=False, **axes):
        def inputs():
            yield (arguments(1), {"out": gpu.tensor([5])} if expected else {})
            if fails:
                raise KeyboardInterrupt

        spoiled[:] = wrong
        return tune(kernel.select(**axes), inputs(), "tuning.json")[0]

    def usable():
        tuned = runtime.load(sys.argv[2], tuning="tuning.json")["accumulate"]
        return [name for name in manners if tuned.select(manner=name).supports(**arguments(1))]

    gpu._execute = stand_in
"""


@pytest.mark.parametrize(
    ("steps", "printed"),
    [
        ("run('wrong'); print(run().winner.params['manner'])", "quick ['slow', 'quick']"),
        ("run('wrong'); run(manner='slow'); run(manner='wrong')", "['slow', 'quick']"),
        ("run('wrong'); run('quick')", "['slow']"),
        ("run('slow', manner='slow')", "['wrong', 'quick']"),
        ("print(run(*manners).winner)", "None []"),
        ("try: run('quick', fails=True)\nexcept KeyboardInterrupt: pass", "['wrong', 'slow']"),
        # Two that are known to be wrong agree with each other, and must not outvote the third.
        ("run('wrong', 'quick'); run('wrong', 'quick', expected=False)", "['slow']"),
    ],
)
def test_no_later_run_or_failure_loses_a_rejection(
    simulator, probe_bundle, tmp_path, steps, printed
):
    script = f"{textwrap.dedent(RUNS)}\n{steps}\nprint(usable())"
    result = run_python("-c", script, simulator, probe_bundle, cwd=tmp_path)
    assert result.stdout.split() == printed.split()


def test_a_rejection_outlives_the_stale_entry_of_an_old_table(tune, probe_bundle, tmp_path):
    manner = hashes(probe_bundle, "accumulate")
    old = {"kernel": "accumulate", "gpu": "Recording H100", "variant": "stale", "sizes": {}}
    old["microseconds"] = {manner["quick"]: "inf"}
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 1, "entries": [old]}))
    tune("--only accumulate --size n=8", status=1)
    table = json.loads((tmp_path / "tuning.json").read_text())
    assert [entry["variant"] for entry in table["entries"]] == [manner["slow"]]
    assert {each["variant"] for each in table["rejected"]} == {manner["quick"], manner["wrong"]}
