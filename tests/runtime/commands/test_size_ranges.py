"""Ranges of sizes in a file of calls and in `--size`."""

import itertools
import json
import random

import pytest

import runtime
from runtime._arguments.call_file import read_calls
from runtime._arguments.size_ranges import read_values
from runtime._commands.runs import runs_of
from tests.support.commands import run_builder, run_runtime
from tests.support.crafted import Crafter
from tests.support.docs import code_blocks
from tests.support.uncompiled import uncompiled_bundle

SPEC = {
    "tune": {"vector": [8, 1]},
    "dims": {"m": {"max": 100}, "n": {"multiple_of": "vector"}},
    "args": {
        "x": {"input": "f32", "shape": ["m", "n"]},
        "out": {"output": "f32", "shape": ["m + 1"]},
        "k": {"scalar": "i32", "max": 5, "default": 0},
    },
}
FAST, SLOW = (f"k[vector={n}] for sm_90a" for n in (8, 1))


def call(m, n, rows, **more):
    args = {"x": {"dtype": "f32", "shape": [m, n]}, "out": {"dtype": "f32", "shape": [rows]}}
    return {"kernel": "k", "args": args | more.pop("args", {}), **more}


@pytest.fixture
def bundle(probe_bundle, tmp_path):
    return uncompiled_bundle(Crafter(probe_bundle), tmp_path / "k", SPEC)


@pytest.fixture
def covers(bundle, tmp_path):
    def run(calls, *options, status=0, bundle=bundle):
        (tmp_path / "calls").write_text("\n".join(map(json.dumps, calls)))
        command = ("covers", bundle, "calls", "--device", "sm_90", *options)
        return run_runtime(*command, status=status, cwd=tmp_path)

    return run


def runs(result):
    found = (run for each in json.loads(result.stdout)["calls"] for run in each.get("runs", ()))
    return [(run["sizes"], run["except"], run["count"], run.get("variant")) for run in found]


def test_a_fall_to_a_slow_form_is_seen_however_the_range_is_given(covers):
    expected = [({"n": "1..64"}, {"n": "8..64:8"}, 56, SLOW), ({"n": "8..64:8"}, {}, 8, FAST)]
    for calls, options in (
        ([call(3, "n", 4, sizes={"n": "1..64"})], ()),
        ([call(3, "n", 4, sizes={"n": [5]})], ("--size", "n=1..64")),
        ([call(3, "n", 4)], ("--size", "n=33..64", "--size", "n=1,2..32")),
        ([call(3, 4096, 4)], ("--size", "n=1..64")),
    ):
        assert runs(covers(calls, *options, "--json")) == expected
    assert covers([call(3, "1..64", 4)]).stdout.splitlines() == [
        "calls:1:",
        f"  x.shape[1]=1..64 except 8..64:8  {SLOW}",
        f"  x.shape[1]=8..64:8               {FAST}",
        "64 of 64 calls are covered on sm_90.",
    ]


def test_misses_among_two_sizes_and_a_single_call(covers):
    calls = [call("m", 8, "m + 1", sizes={"m": "99..102"}, args={"k": 1}), call(1, 8, 2)]
    result = covers(calls, "--size", "k=5..6", "--json", status=1)
    assert runs(result) == [
        ({"m": "99..100", "k": "5"}, {}, 2, FAST),
        ({"m": "99..100", "k": "6"}, {}, 2, None),
        ({"m": "101..102", "k": "5..6"}, {}, 4, None),
    ]
    ranged, single = json.loads(result.stdout)["calls"]
    assert (ranged["covered"], "at most 5, got 6" in ranged["reason"]) == (False, True)
    assert single == {"where": "calls:2", "kernel": "k", "covered": True, "variant": FAST}
    text = covers(calls, status=1).stdout
    assert "MISS. At m=101:" in text and text.endswith("3 of 5 calls are covered on sm_90.\n")


def test_a_gpus_name_follows_the_table(bundle, covers, tmp_path):
    fast, slow = (variant.hash for variant in runtime.load(bundle)["k"].variants)
    entries = [
        {"kernel": "k", "gpu": "G", "variant": winner, "sizes": {"x.shape[1]": n}}
        | {"microseconds": {fast: 2.0, slow: 2.0, winner: 1.0}}
        for winner, n in ((slow, 8), (fast, 128))
    ]
    (tmp_path / "table").write_text(json.dumps({"format": 1, "entries": entries}))
    run_builder("tuning", bundle, tmp_path / "table")
    calls = [call(1, "n", 2, sizes={"n": "8..64:8"})]
    assert runs(covers(calls, "--gpu-name", "G", "--json")) == [
        ({"n": "8..32:8"}, {}, 4, SLOW),
        ({"n": "40..64:8"}, {}, 4, FAST),
    ]
    other = covers(calls, "--gpu-name", "H", "--json")
    assert (len(runs(other)), "no tuning entry" in other.stderr) == (1, True)


def test_the_example_in_the_docs(covers, shipped_bundle):
    example = json.loads(code_blocks("docs/reference/commands.md", "json")[1])
    assert "4096 of 4096 calls" in covers([example], bundle=shipped_bundle).stdout


def test_pack_and_tune_read_the_same_ranges(bundle, tmp_path):
    (tmp_path / "calls").write_text(json.dumps(call("m", "2*m", "m+1", sizes={"m": "1..3,100"})))
    shapes = [each.args["x"].shape for each in read_calls(tmp_path / "calls")]
    assert shapes == [(1, 2), (2, 4), (3, 6), (100, 200)]
    options = ("--format", "tar", "--out", tmp_path / "k.tar", "--calls", tmp_path / "calls")
    assert json.loads(run_builder("pack", bundle, *options, "--json").stdout)["variants"] == 2


@pytest.mark.parametrize(
    ("calls", "option", "status", "words"),
    [
        ([call("m", 8, 2)], "", 1, "calls:1: x.shape[0]: expected a number or one of"),
        ([call(1, 8, 2, sizes={"m": 3})], "", 1, "found it in none"),
        ([call(1, 8, 2, sizes=[3])], "", 1, "sizes: expected an object"),
        ([call("9..1", 8, 2)], "", 1, "in rising order"),
        ([call("1..9:0", 8, 2)], "", 1, "FIRST..LAST:STEP"),
        ([call("m", 8, 2, sizes={"m": []})], "", 1, "the size 'm': expected N"),
        ([call("-1..1", 8, 2)], "", 1, "Tensor shape"),
        ([call("1..1000", "1..1001", 2)], "", 1, "at most 262144 calls in all, got 1001000"),
        ([call(1, 8, 2)] * 2, "n=1..200000", 1, "calls:2: expected ranges that make at most"),
        ([call(1, 8, 2)], f"n=1..{10**18}", 2, "at most 262144 calls"),
        ([call(1, 8, 2)], "N=1..4", 2, "Did you mean 'n'?"),
        ([call(1, 8, 2)], "n=1-4", 2, "FIRST..LAST"),
    ],
)
def test_a_bad_range_is_explained(covers, calls, option, status, words):
    assert words in covers(calls, *(["--size", option] if option else []), status=status).stderr


@pytest.mark.parametrize("seed", range(40))
def test_runs_hold_each_size_once_with_its_outcome(seed):
    pick = random.Random(seed)
    sizes = {
        "m": read_values(f"1..{pick.randrange(1, 30)}"),
        "n": read_values("3..150,160..900:20"),
    }
    rules = [(pick.randrange(2), pick.randrange(2, 13), pick.randrange(200)) for _ in range(3)]
    outcomes = {
        point: next(
            (
                n
                for n, (i, step, low) in enumerate(rules)
                if point[i] % step == 0 and sum(point) > low
            ),
            None,
        )
        for point in itertools.product(*sizes.values())
    }
    found = []
    for run in runs_of(sizes, list(outcomes.values())):
        members = [
            sorted(set(read_values(each.values)) - set(each.without and read_values(each.without)))
            for _, each in run.sizes
        ]
        assert [(x[0], len(x)) for x in members] == [each[2:] for _, each in run.sizes]
        found += [(point, run.outcome) for point in itertools.product(*members)]
    assert sorted(found, key=lambda item: item[0]) == list(outcomes.items())


def test_nested_divisors_take_a_line_each():
    values = list(range(1, 4097))
    outcomes = [max(step for step in (1, 8, 64) if n % step == 0) for n in values]
    assert [run.outcome for run in runs_of({"n": values}, outcomes)] == [1, 8, 64]
