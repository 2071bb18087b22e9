"""A full recorder loses nothing unsaid, and files of calls are read as people save them."""

import json

import pytest

import runtime
from runtime._arguments import recorder
from runtime._arguments.call_file import read_calls
from tests.support.arrays import raw
from tests.support.commands import write_files
from tests.support.projects import KERNEL

SPEC = """
name: step
entry: kernel.py:step
targets: sm_90a
tune: {special: [true, false]}
dims: {n: {}}
args:
  out: {output: i32, shape: [n]}
  seed: {scalar: i32}
  stream: stream
when: seed != 700 and (seed == 500 or not special)
"""
STEP = """
@cute.jit
def step(out, seed: cutlass.Int32, stream):
    put(out, 1).launch(grid=1, block=1, stream=stream)
"""


@pytest.fixture
def bundle(build_once, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_DISTINCT_CALLS", 100)
    specs = write_files(tmp_path / "specs", {"kernel.py": KERNEL + STEP, "step.yaml": SPEC})
    return runtime.load(build_once("recording", specs))


@pytest.mark.parametrize("where", [{}, {"device": "sm_90"}])
def test_a_scalar_that_always_changes_crowds_nothing_out(driver, bundle, where):
    with bundle.record() as recording:
        for seed in range(1000):
            bundle["step"].supports(raw("i32", 8), seed, **where)
        bundle["step"].supports(raw("i32", 9), 1, **where)
    calls = [json.loads(line)["args"] for line in recording.dumps().splitlines()]
    assert not recording.overflowed
    assert len(calls) < 200
    assert {0, 500, 700, 999} <= {call["seed"] for call in calls}
    assert [9] in [call["out"]["shape"] for call in calls]
    assert [call["args"]["seed"] for call in recording.misses] == [700]


def test_a_file_that_lacks_calls_is_not_taken_as_whole(bundle, tmp_path):
    with bundle.record() as recording:
        for n in range(1, 206):
            bundle["step"].supports(raw("i32", n), 1, device="sm_90")
        bundle["step"].supports(raw("f32", 1), 1, device="sm_90")
    assert recording.overflowed
    assert len(recording.dumps(misses_only=True).splitlines()) == 1
    with pytest.warns(RuntimeWarning, match="lost 5 calls"):
        (tmp_path / "calls").write_text(recording.dumps())
    with pytest.raises(runtime.BundleError, match=r"calls:202: .* lost 5 of them"):
        read_calls(tmp_path / "calls")


def test_calls_in_an_array_know_their_lines_and_sizes_may_have_a_point(tmp_path):
    call = json.dumps({"kernel": "k", "args": {"x": {"dtype": "f32", "shape": [8.0]}}})
    (path := tmp_path / "calls").write_text(f"[\n{call} ,\n\n {call}]\n{call}")
    found = [(call.where, call.args["x"].shape) for call in read_calls(path)]
    assert found == [(f"{path}:{line}", (8,)) for line in (2, 4, 5)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("```json", "found '```json'"),
        ('{"kernel": "k"}', "`args` to be an object, got no such key"),
        ('{"kernel": null, "args": {}}', "`kernel` to be a name, got null"),
        ('{"kernel": "k", "args": {"x": 1, "x": 2}}', "'x' is given twice"),
    ],
)
def test_a_bad_call_is_named_with_its_cause(tmp_path, text, words):
    (tmp_path / "calls").write_text(f"\n{text}")
    with pytest.raises(runtime.BundleError, match=f"calls:2: .*{words}"):
        read_calls(tmp_path / "calls")
