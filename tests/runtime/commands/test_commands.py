"""`inspect`, `verify`, `doctor` and `covers`."""

import json
import shlex
import shutil

import pytest

import runtime
from runtime._formats.family import Family, bundle_files
from runtime._formats.store import open_store
from tests.support.arrays import raw
from tests.support.commands import ROOT, files_in, run_python, run_runtime, run_script
from tests.support.docs import code_blocks
from tests.support.stored import stored_variants


def report(*arguments, **options):
    return json.loads(run_runtime(*arguments, "--json", **options).stdout)


@pytest.fixture
def copy(probe_bundle, tmp_path):
    return shutil.copytree(probe_bundle, tmp_path / "copy")


def test_inspect_shows_signatures_and_plans(probe_bundle):
    text = run_runtime("inspect", probe_bundle, "--plan").stdout
    assert runtime.load(probe_bundle).digest in text
    for words in (
        "accumulate(x, total, out, scale=None)",
        "total: inout f32[n], compact, align 16",
        "scale: scalar f32, default computed",
        "axis manner: tuned",
        "branches reached",
        "map0 = encode a tensor map",
        "= sdiv.i32 n.value, divisor.value",
        *(
            line.strip(" .")
            for line in code_blocks("docs/reference/commands.md", "text")[0].splitlines()
        ),
    ):
        assert words in text


def test_inspect_narrows_and_reports_json(probe_bundle):
    found = report("inspect", probe_bundle, "--only", "spread*", "--select", "negate=True")
    (kernel,) = found["kernels"]
    (variant,) = kernel["variants"]
    assert (variant["params"], variant["signature"]["scalars"][0]["default"]) == (
        {"negate": True},
        10,
    )
    assert variant["functions"][0]["registers"] > 0
    assert "tuning.py" in kernel["provenance"]["sm_90a"]["sources"]


def test_installed_bundles_are_listed_and_found_by_name(probe_bundle, tmp_path):
    (tmp_path / "my_kernels.cubinet").symlink_to(probe_bundle)
    env = {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    assert report("inspect", env=env)["installed"]["my_kernels"] == [
        f"{tmp_path}/my_kernels.cubinet"
    ]
    assert report("verify", "my-kernels", env=env)["digest"] == runtime.load(probe_bundle).digest


def test_verify_reads_every_file(shipped_bundle):
    found = report("verify", shipped_bundle)
    assert (found["ok"], found["files"]) == (
        True,
        len(bundle_files(open_store(shipped_bundle))) + 1,
    )


def test_verify_reports_all_damage(copy):
    bundle = runtime.load(copy)
    plan, cubin = (variant.entry for variant in stored_variants(bundle["gather"]))
    index = open_store(copy).manifest.kernels["encoded_tma"]["sm_90a"]
    behind_it = stored_variants(bundle["encoded_tma"])[-1].entry  # for sm_100a
    damaged = [f"plans/{plan.plan}.json", f"index/{index}.json", f"cubins/{behind_it.cubin}.cubin"]
    for name in damaged:
        (copy / name).write_bytes((copy / name).read_bytes()[:-1])
    damaged.append(f"cubins/{cubin.cubin}.cubin")
    (copy / damaged[-1]).unlink()
    problems = report("verify", copy, status=1)["problems"]
    assert [sum(name in problem for problem in problems) for name in damaged] == [1, 1, 1, 1]
    assert len(problems) == 4


def test_verify_goes_on_past_a_damaged_page(shipped_bundle, tmp_path):
    copy = shutil.copytree(shipped_bundle, tmp_path / "copy")
    index = next(iter(Family(open_store(copy), "rmsnorm").indexes.values()))
    for branch in index.root.branches[:2]:
        (copy / f"index/{branch.page}.json").write_text("{}")
    assert run_runtime("verify", copy, status=1).stderr.count("is damaged") == 2


def test_doctor_loads_the_bundle_and_launches_nothing(probe_bundle, driver_env, tmp_path):
    entry = {"kernel": "gather", "gpu": "X", "variant": "0", "sizes": {}, "microseconds": {}}
    (tmp_path / "table.json").write_text(json.dumps({"format": 1, "entries": [entry]}))
    env = {**driver_env, "CUBINET_EVALUATOR": "python"}
    text = run_runtime("doctor", probe_bundle, "--table", tmp_path / "table.json", env=env).stdout
    for words in (
        "warning  launcher: Python",
        "ok       cuda:0: Recording H100 (sm_90), 132 SMs",
        "warning  bundle: 1 of the 1 tuning entries",
        "ok       bundle on cuda:0: loaded",
        "not tuned for it: accumulate, assumed_clusters, gather",
    ):
        assert words in text


def test_doctor_names_the_gpu_that_the_bundle_lacks(probe_bundle, driver_env):
    script = """
        import sys
        from runtime._commands import main
        from tests.support.recording_driver import Gpu, RecordingDriver

        driver = RecordingDriver()
        driver.reset(Gpu(), Gpu(), Gpu(8, 0, name="Old"))
        status = main(["doctor", sys.argv[1]])
        assert not driver.launches()
        sys.exit(status)
    """
    text = run_script(script, probe_bundle, env=driver_env, status=1).stdout
    assert "failed   bundle on cuda:2" in text and "no cubin runs on Old (sm_80)" in text
    assert "bundle on cuda:1" not in text


def test_doctor_reports_a_missing_gpu_and_damage_together(copy):
    next((copy / "cubins").iterdir()).write_bytes(b"")
    found = report("doctor", copy, status=1, env={"CUDA_VISIBLE_DEVICES": ""})
    assert [x["check"] for x in found["checks"] if x["status"] == "failed"] == ["driver", "bundle"]


def test_covers_agrees_with_what_was_recorded(probe_bundle, tmp_path):
    bundle, (x, y, z) = runtime.load(probe_bundle), (raw("f32", 9) for _ in range(3))
    spread = bundle["spread-2.0"].select(negate=True)
    with bundle.record() as recorder:
        answers = [
            spread.supports(x, [y, z], 3, device="sm_90"),
            spread.supports(x, [y, raw("f32", 9, offset=4)], device="sm_90"),
            spread.supports(x, [y], device="sm_90"),
            bundle["accumulate"].supports(x, y, z, float("inf"), device="sm_90"),
        ]
    calls = tmp_path / "calls.jsonl"
    calls.write_text(recorder.dumps() + '{"kernel": "gone", "args": {}}')
    found = report("covers", probe_bundle, calls, "--device", "sm_90", status=1)["calls"]
    assert answers == [True, False, False, True]
    assert [call["covered"] for call in found] == [*answers, False]
    assert (found[1]["where"], "aligned to 16" in found[1]["reason"]) == (f"{calls}:2", True)
    text = run_runtime("covers", probe_bundle, calls, "--device", "sm_80", status=1).stdout
    assert text.endswith("0 of 5 calls are covered on sm_80.\n")


def test_covers_asks_for_the_device_facts_that_it_needs(probe_bundle, tmp_path):
    args = {"out": {"dtype": "i64", "shape": [3]}, "x": {"dtype": "f32", "shape": [4]}}
    (tmp_path / "calls").write_text(json.dumps({"kernel": "echo_device", "args": args}))
    command = ("covers", probe_bundle, tmp_path / "calls", "--device", "sm_90")
    assert "Pass --sm-count" in run_runtime(*command, status=2).stderr
    assert report(*command, "--sm-count", 132, "--active-clusters", "2=60")["covered"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('\n{"kernel": "gather", "args": {}}\n{"kernel": ', "calls:3: expected one JSON object"),
        ("\n", "expected at least one call"),
        ('{"kernel": "gather", "arg": {}}', "Did you mean 'args'?"),
        ('{"kernel": "gather", "args": {"device": 0}}', "no part of a recorded call"),
        ('{"kernel": "gather", "args": {"out": {"dtype": "f32"}}}', "out: Tensor shape"),
    ],
)
def test_a_bad_file_of_calls_is_explained(probe_bundle, tmp_path, text, words):
    (tmp_path / "calls").write_text(text)
    result = run_runtime("covers", probe_bundle, tmp_path / "calls", "--device", "sm_90", status=1)
    assert words in result.stderr


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("", 2, "COMMAND"),
        ("inspect nowhere", 1, "There is no nowhere/manifest.json here. No bundle named"),
        ("verify ./nowhere", 1, "Cannot open a bundle"),
        ("inspect --plan", 2, "need a bundle"),
        ("inspect {} --select colour=red", 2, "expected one of the axes"),
        ("inspect {} --select manner=quik", 2, "Did you mean 'quick'?"),
        ("covers {} calls --device hopper", 2, "expected a target such as"),
        ("covers {} calls --device sm_90", 1, "Cannot read the file of calls"),
    ],
)
def test_mistakes_get_a_message_and_a_status(probe_bundle, tmp_path, command, status, words):
    result = run_runtime(*shlex.split(command.format(probe_bundle)), status=status, cwd=tmp_path)
    assert words in result.stderr


def test_the_examples_in_the_docs_run_and_write_nothing(shipped_bundle, driver_env, tmp_path):
    (tmp_path / "artifacts").symlink_to(shipped_bundle)
    run_python("-c", code_blocks("docs/reference/commands.md", "python")[0], cwd=tmp_path)
    written = code_blocks("docs/reference/commands.md", "json")[0]
    assert (tmp_path / "calls.jsonl").read_text() == written.splitlines(keepends=True)[0]
    (tmp_path / "calls.jsonl").write_text(written)
    before = files_in(tmp_path), files_in(shipped_bundle)
    for line in code_blocks("docs/reference/commands.md", "sh")[0].splitlines():
        assert run_python("-m", *shlex.split(line), cwd=tmp_path, env=driver_env).stdout
    assert (files_in(tmp_path), files_in(shipped_bundle)) == before
