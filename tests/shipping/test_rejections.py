"""No command that writes a bundle lets a variant run that tuning found wrong."""

import json
import math
import shutil
from dataclasses import replace

import pytest

import runtime
from builder._bundle.contents import read_contents
from runtime._formats.tuning_table import Rejection, Winner, encode_table
from tests.shipping.tools import GPU_NAME, untar, vectors, with_table_file
from tests.support.arrays import raw
from tests.support.commands import run_runtime
from tests.support.crafted import write_bundle
from tests.support.projects import Project, run_here, spec
from tests.support.recording_driver import Gpu

H100 = runtime.Device("sm_90", name=GPU_NAME)
GONE = "0" * 32


def succeed(*arguments):
    outcome = run_here(*arguments)
    assert outcome.status == 0, outcome.stderr
    return outcome


def scale(bundle, threads, target="sm_90a", dtype="f32"):
    variants = runtime.load(bundle)["scale"].select(dtype=dtype, threads=threads).variants
    return next(variant.hash for variant in variants if variant.target == target)


def entry(winner, wrong=(), size=8, gpu=GPU_NAME, kernel="scale", slower=()):
    times = {winner: 1.0} | dict.fromkeys(slower, 2.0) | dict.fromkeys(wrong, math.inf)
    return Winner(kernel, gpu, winner, {"x.shape[0]": size}, times)


def table(folder, entries=(), rejected=()):
    (folder / "table.json").write_bytes(encode_table(entries, rejected))
    return folder / "table.json"


def ship(bundle, folder, entries=(), rejected=(), options=()):
    succeed("tuning", bundle, table(folder, entries, rejected), "--out", folder / "tuned", *options)
    return folder / "tuned"


def served(loaded, kernel="scale", size=8, device=H100):
    variant = loaded[kernel].explain(*vectors("f32", size), device=device).variant
    return variant.params["threads"], variant.target


def packed(bundle, folder, *options):
    result = succeed("pack", bundle, "--format=tar", "--out", folder / "subset.tar", *options)
    return runtime.load(untar(folder / "subset.tar", folder / "subset")), result.stderr


def calls(folder, kernel, size):
    tensor = {"dtype": "f32", "shape": [size]}
    record = {"kernel": kernel, "args": {"x": tensor, "out": tensor}}
    (folder / "calls.jsonl").write_text(json.dumps(record))
    return "--calls", folder / "calls.jsonl"


@pytest.mark.parametrize("known_by", ["stale entry", "list"])
def test_neither_evaluator_launches_it_even_if_it_is_selected(
    bundle, tmp_path, driver, evaluator, known_by
):
    driver.reset(Gpu(name=GPU_NAME), Gpu(name="Other"))
    wrong = [scale(bundle, 256, target) for target in ("sm_90a", "sm_80")]
    if known_by == "list":
        tuned = ship(bundle, tmp_path, [], [Rejection("scale", GPU_NAME, each) for each in wrong])
    else:
        tuned = ship(bundle, tmp_path, [entry(GONE, wrong)])
    kernel = runtime.load(tuned, evaluator=evaluator)["scale"]
    here, there = ([raw("f32", 8, device=device) for _ in "xy"] for device in (0, 1))
    for _ in range(2):  # The second time, the native launcher has routes.
        kernel(*there, stream=0)
        kernel(*here, stream=0)
        kernel.select(threads=256)(*there, stream=0)
        assert not kernel.select(threads=256).supports(*here)
        with pytest.raises(runtime.CallError, match="gave a wrong result"):
            kernel.select(threads=256)(*here, stream=0)
        assert [launch.block[0] for launch in driver.launches()] == [256, 128, 256]


def test_another_table_does_not_undo_it(bundle, tmp_path):
    wrong, right = scale(bundle, 256), scale(bundle, 128)
    tuned = ship(bundle, tmp_path, [entry(right, [wrong])])
    other = table(tmp_path, [entry(wrong, slower=[right])])
    assert served(runtime.load(bundle, tuning=other)) == (256, "sm_90a")
    assert served(runtime.load(tuned, tuning=other)) == (128, "sm_90a")
    for source in (tuned, bundle):  # The bundle that is read, then the one that is replaced.
        succeed("tuning", source, other, "--out", tuned)
        assert served(runtime.load(tuned)) == (128, "sm_90a")
    assert f"rejected: {wrong[:12]} of scale on" in run_runtime("inspect", tuned).stdout

    assert "fits 0. Choose from" in run_here("tuning", tuned, other, "--lift", right).stderr
    succeed("tuning", tuned, other, "--lift", wrong[:12])
    assert served(runtime.load(tuned)) == (256, "sm_90a")


@pytest.mark.parametrize("sizes", [1, 300], ids=["one file", "pages"])
def test_a_subset_keeps_a_rejection_whose_entry_it_drops(bundle, tmp_path, sizes):
    winner, wrong = scale(bundle, 128, "sm_80"), scale(bundle, 256)
    tuned = ship(bundle, tmp_path, [entry(winner, [wrong], n + 1) for n in range(sizes)])
    for options in (("--target=sm_90a",), ("--target=sm_90a", *calls(tmp_path, "scale", 8))):
        assert served(packed(tuned, tmp_path, *options)[0]) == (128, "sm_90a")
    subset, _ = packed(tuned, tmp_path, "--target=sm_90a", "--only=scale")
    with pytest.raises(runtime.CallError, match=f"wrong result.*--lift {wrong[:12]}"):
        subset["scale"].select(threads=256).explain(*vectors("f32", 8), device=H100)


def test_a_subset_keeps_what_serves_in_place_of_rejected_variants(bundle, tmp_path):
    special = runtime.load(bundle)["special"]
    fixed = [Rejection("special", GPU_NAME, v.hash) for v in special.select(size=1024).variants]
    options = calls(tmp_path, "special", 1024)
    subset, warnings = packed(ship(bundle, tmp_path, [], fixed), tmp_path, *options)
    assert subset["special"].explain(*vectors("f32", 1024), device=H100).variant.params["size"] == 0
    assert not warnings
    every = [Rejection("special", GPU_NAME, variant.hash) for variant in special.variants]
    _, warnings = packed(ship(bundle, tmp_path, [], every), tmp_path, *options)
    assert f"on {GPU_NAME}, tuning rejected the variants that take the calls at" in warnings


def install_wheel(bundle, folder, target):
    options = ("--format=wheel", "--name=k", "--json", "--target", target, "--out", folder)
    report = json.loads(succeed("pack", bundle, *options).stdout)
    shutil.unpack_archive(report["path"], folder / "site", "zip")


@pytest.mark.parametrize("form", ["format 1", "one file", "pages"])
def test_wheels_keep_it_alone_and_join_to_the_whole(bundle, tmp_path, monkeypatch, form):
    monkeypatch.syspath_prepend(tmp_path / "site")
    old, new, wrong = scale(bundle, 128, "sm_80"), scale(bundle, 128), scale(bundle, 256)
    entries = [entry(old, [wrong, GONE]), entry(new, size=4, gpu="Other")]
    if form == "format 1":
        tuned = with_table_file(bundle, tmp_path / "tuned", encode_table(entries))
    else:
        entries += [entry((old, new)[n % 2], size=n) for n in range(9, 400) if form == "pages"]
        tuned = ship(bundle, tmp_path, entries, [Rejection("shift", "Other", GONE, "why")])
    install_wheel(tuned, tmp_path, "sm_90a")
    assert served(runtime.load_package("k")) == (128, "sm_90a")
    for target in ("sm_80", "sm_100,sm_100a"):
        install_wheel(tuned, tmp_path, target)
        assert served(runtime.load_package("k"))[0] == 128
    assert runtime.load_package("k").digest == runtime.load(tuned).digest


def test_wheels_of_different_tunings_pool_what_they_know(bundle, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "site")
    wrong, old = scale(bundle, 256), scale(bundle, 128, "sm_80")
    entries = [entry(wrong, size=size) for size in range(1, 400)]
    install_wheel(ship(bundle, tmp_path, entries), tmp_path, "sm_90a")
    assert served(runtime.load_package("k")) == (256, "sm_90a")
    other = ship(bundle, tmp_path, [entry(old, size=900)], [Rejection("scale", GPU_NAME, wrong)])
    install_wheel(other, tmp_path, "sm_80")
    assert served(runtime.load_package("k")) == (128, "sm_90a")
    older = runtime.Device("sm_80", name=GPU_NAME)
    assert served(runtime.load_package("k"), device=older) == (128, "sm_80")


def tunable(values="[1, 2]", when="n < 99"):
    text = spec(values=values, more=f"when: {when}\n").replace("matrix:", "tune:")
    return {"a.yaml": text.replace("args:", "dims: {n: {}}\nargs:").replace("[1]}", "[n]}")}


def value_served(bundle, **options):
    kernel = runtime.load(bundle, **options)["fill"]
    return kernel.explain(raw("i32", 1), device=H100).variant.params["value"]


def reject_the_first(bundle, folder):
    wrong, right = (variant.hash for variant in runtime.load(bundle)["fill"].variants)
    times = {right: 1.0, wrong: math.inf}
    return table(folder, [Winner("fill", GPU_NAME, right, {}, times)])


def test_it_outlives_every_rebuild_until_the_variant_changes(tmp_path):
    project = Project(tmp_path, tunable())
    project.run()
    succeed("tuning", project.out, reject_the_first(project.out, tmp_path), "--drop-losers")
    project.write(tunable("[1, 3]"))  # The entry that held the rejection goes stale.
    for flags in (("--only", "fill"), ("--target", "sm_90a"), ()):
        project.run(*flags)
        assert value_served(project.out) == 3
    for number in (1, 2):
        project.run("--shard", f"{number}/2", "--out", tmp_path / str(number))
    succeed("merge", tmp_path / "1", tmp_path / "2", "--out", project.out)
    assert value_served(project.out) == 3
    manifest = project.out / "manifest.json"
    manifest.write_text(manifest.read_text().replace("fill", "full"))
    assert "manifest.json is damaged" in project.run().stderr
    assert value_served(project.out) == 3
    kernel = (project.specs / "kernel.py").read_text()
    for more, value in ((" + 7", 1), ("", 3)):  # An edit, and its undoing.
        project.write({"kernel.py": kernel.replace("out[0] = value", f"out[0] = value{more}")})
        project.run()
        assert value_served(project.out) == value


@pytest.mark.parametrize("options", [(), ("--drop-losers",)])
def test_it_follows_the_cubin_through_edits_to_the_spec_until_it_is_lifted(tmp_path, options):
    project = Project(tmp_path, tunable())
    project.run()
    succeed("tuning", project.out, reject_the_first(project.out, tmp_path), *options)
    for when, flags in (("n < 98", ()), ("n < 97", ("--only", "fill"))):
        project.write(tunable(when=when))
        assert "stays rejected" in project.run(*flags).stderr
        assert value_served(project.out) == 2
    assert "stays rejected" not in project.run().stderr
    wrong = runtime.load(project.out)["fill"].select(value=1).variants[0].hash
    succeed("tuning", project.out, table(tmp_path), "--lift", wrong[:12])
    for when in ("n < 97", "n < 96"):
        project.write(tunable(when=when))
        project.run()
        assert value_served(project.out) == 1


def test_a_variant_is_known_by_its_name_in_either_format(tmp_path):
    project = Project(tmp_path, tunable())
    project.run()
    (part,) = read_contents(project.out).parts
    entries = tuple(entry._replace(hash=None) for entry in part.entries)
    old = write_bundle(tmp_path / "old", replace(part, entries=entries, format=1))
    with pytest.warns(RuntimeWarning, match="stale"):
        assert value_served(old, tuning=reject_the_first(project.out, tmp_path)) == 2
    assert value_served(project.out, tuning=reject_the_first(old, tmp_path)) == 2
    succeed("tuning", old, tmp_path / "table.json")
    project.write(tunable(when="(n) < (99)"))  # The plan's file changes, and not what it does.
    project.run("--out", old)
    assert value_served(old) == 2


def test_a_winner_that_is_wrong_on_one_model_replaces_no_loser(tmp_path):
    project = Project(tmp_path, tunable())
    project.run()
    loser, winner = (variant.hash for variant in runtime.load(project.out)["fill"].variants)
    wins = [Winner("fill", "Other", winner, {}, {winner: 1.0, loser: 2.0})]
    for rejected, value in (([], 2), ([Rejection("fill", GPU_NAME, winner)], 1)):
        tuned = ship(project.out, tmp_path, wins, rejected, ["--drop-losers"])
        assert len(runtime.load(tuned)["fill"].variants) == 1 + len(rejected)
        assert value_served(tuned) == value
