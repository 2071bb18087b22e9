"""A table decides alike in every form, and the work of following it hardly grows with its size."""

import itertools
import json
import math
import random
import sys

import pytest

import runtime
from runtime._dispatch.preferences import Preferences
from runtime._formats.shipped_table import ShippedTable
from runtime._formats.store import open_store
from runtime._formats.timings import arrange, log_scale
from runtime._formats.tuning_table import Rejection, Winner, encode_table, load_table
from tests.shipping.tools import GPU_NAME, bundle_in, untar, vectors, with_table_file
from tests.support.commands import run_runtime
from tests.support.projects import live_files, run_here

H100 = runtime.Device("sm_90", name=GPU_NAME)


def random_entries(bundle, count, generator, kernels=("scale", "special"), top=5000):
    loaded, entries = runtime.load(bundle), []
    groups = {}
    for name in kernels:
        for variant in loaded[name].variants:
            key = (name, variant.params.get("dtype"), variant.params.get("size"))
            groups.setdefault(key, []).append(variant.hash)
    for _ in range(count):
        (name, *_), rivals = generator.choice(list(groups.items()))
        timed = sorted(generator.sample(rivals, generator.randint(1, len(rivals))))
        times = {rival: generator.randint(1, 9) / 2 for rival in timed}
        sizes = {"x.shape[0]": generator.randint(1, top)}
        entries.append(Winner(name, GPU_NAME, min(times, key=times.get), sizes, times))
    return entries


def ship(bundle, folder, entries, rejected=()):
    folder.mkdir(exist_ok=True)
    (folder / "table.json").write_bytes(encode_table(entries, rejected))
    assert run_here("tuning", bundle, folder / "table.json", "--out", folder / "tuned").status == 0
    return folder / "tuned"


def choice(loaded, kernel, dtype, size, alpha=1.0):
    try:
        return str(loaded[kernel].explain(*vectors(dtype, size), alpha=alpha, device=H100).variant)
    except runtime.CallError:
        return None


def pack_for(bundle, folder, calls):
    with (folder / "calls.jsonl").open("w") as file:
        for kernel, dtype, size, alpha in calls:
            tensor = {"dtype": dtype, "shape": [size]}
            args = {"x": tensor, "out": tensor, "alpha": alpha}
            print(json.dumps({"kernel": kernel, "args": args}), file=file)
    options = ("--format=tar", "--calls", folder / "calls.jsonl", "--out", folder / "subset.tar")
    assert run_here("pack", bundle, *options).status == 0
    return folder / "subset.tar"


def test_a_winner_is_used_behind_a_more_specific_variant_that_refuses(bundle, tmp_path):
    (winner,) = runtime.load(bundle)["special"].select(size=0, threads=128).variants
    tuned = ship(bundle, tmp_path, [Winner("special", GPU_NAME, winner.hash, {}, {})])
    call = ("special", "f32", 1024, -1.0)
    subset = untar(pack_for(tuned, tmp_path, [call]), tmp_path / "subset")
    assert choice(runtime.load(bundle), *call) != str(winner)
    assert choice(runtime.load(tuned), *call) == choice(runtime.load(subset), *call) == str(winner)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_what_reading_every_entry_does(bundle, tmp_path, seed):
    generator = random.Random(seed)
    features = ["x.shape[0]", "out.shape[0]", "alpha.value"][: seed + 1]
    entries = [
        entry._replace(sizes={f: generator.randint(-20, 2000 // 4**seed) for f in features})
        for entry in random_entries(bundle, 4000, generator, ["special"])
    ]
    shipped = ShippedTable(open_store(ship(bundle, tmp_path, entries)))
    assert sorted(map(repr, shipped.entries())) == sorted(map(repr, entries))
    forms = [Preferences(arrange(entries)), Preferences(shipped.timings("special", GPU_NAME))]
    for _ in range(12):
        point = {feature: generator.randint(-30, 2500 // 4**seed) for feature in features}
        nearest, ranges = forms[0].snap(point.get)
        for feature, size in point.items():
            gap = min(abs(log_scale(e.sizes[feature]) - log_scale(size)) for e in entries)
            assert size <= 0 or abs(log_scale(nearest[feature]) - log_scale(size)) == gap
            assert ranges[feature][0] <= size <= ranges[feature][1]
        wanted = {}
        for entry in entries:
            distance = sum(abs(log_scale(entry.sizes[f]) - log_scale(nearest[f])) for f in features)
            for variant, time in (entry.microseconds | {entry.variant: -math.inf}).items():
                wanted[variant] = min(wanted.get(variant, (math.inf, 0)), (distance, time))
        for form in forms:
            assert form.snap(point.get) == (nearest, ranges)
            assert {v: rank[:2] for v, rank in form.ranks(wanted, nearest).items()} == wanted


@pytest.mark.parametrize(("seed", "count"), list(enumerate([3, 6, 12, 40, 300, 600] * 4)))
def test_a_subset_and_a_separate_table_decide_as_the_bundle(bundle, tmp_path, seed, count):
    generator = random.Random(seed)
    entries = random_entries(bundle, count, generator)
    wrong = generator.sample(entries, seed % 3)
    rejected = [Rejection(entry.kernel, GPU_NAME, entry.variant) for entry in wrong]
    entries = [entry for entry in entries if entry.variant not in {w.variant for w in wrong}]
    tuned = ship(bundle, tmp_path, entries, rejected)
    kinds = [("scale", "f32"), ("scale", "bf16"), ("special", "f32")]
    every = itertools.product(kinds, (3, 700, 1024, 1024, 4500), (1.0, -1.0))
    calls = [(*kind, size, alpha) for kind, size, alpha in generator.sample(list(every), 3)]
    subset = runtime.load(untar(pack_for(tuned, tmp_path, calls), tmp_path / "subset"))
    whole, separate = runtime.load(tuned), runtime.load(bundle, tuning=tmp_path / "table.json")
    for call in calls:
        assert choice(subset, *call) == choice(whole, *call) == choice(separate, *call)


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def test_the_work_hardly_grows_with_the_table(bundle, tmp_path):
    def work(count):
        folder = tmp_path / str(count)
        rivals = [v.hash for v in runtime.load(bundle)["special"].select(size=0).variants]
        times = dict.fromkeys(rivals, 1.5)
        sizes = range(1, count + 1)
        entries = [
            Winner("special", GPU_NAME, rivals[n % 2], {"x.shape[0]": n}, times) for n in sizes
        ]
        tuned = ship(bundle, folder, entries)
        separate = runtime.load(bundle, tuning=folder / "table.json")
        flat = with_table_file(bundle, folder / "flat", encode_table(entries))
        calls = [("special", "f32", size, 1.0) for size in range(500, 530)]
        choice(separate, *calls[0])
        store = open_store(tuned)
        choice(runtime.Bundle(store), *calls[0])
        read = sum((tuned / f"tuning/{d}.json").exists() for d, _ in store._parsed)
        few = lines_run(lambda: pack_for(flat, folder, calls[:1]))
        return {
            "pages read": read,
            "first call": lines_run(lambda: choice(runtime.load(tuned), *calls[0])),
            "new sizes": lines_run(lambda: [choice(separate, *call) for call in calls[1:]]),
            "pack": lines_run(lambda: pack_for(tuned, folder, calls)),
            "more calls, one file": lines_run(lambda: pack_for(flat, folder, calls)) - few,
        }

    work(300)  # Imports are work too.
    small, large = work(1000), work(16_000)
    assert {
        name: large[name] / small[name] for name in small if large[name] > 3 * small[name]
    } == {}


def test_pages_are_verified_packed_and_pruned(bundle, tmp_path):
    tuned = ship(bundle, tmp_path, random_entries(bundle, 3000, random.Random(0)))
    files = live_files(tuned)
    assert run_here("pack", tuned, "--format=tar", "--out", tmp_path / "all.tar").status == 0
    assert bundle_in(untar(tmp_path / "all.tar", tmp_path / "all")) == files
    assert f"{len(files)} files" in run_runtime("verify", tuned).stdout
    root = tuned / f"tuning/{open_store(tuned).manifest.tuning}.json"
    with pytest.raises(runtime.BundleError, match="expected a whole tuning table"):
        load_table(root)
    page = next(name for name, content in files.items() if b'"microseconds"' in content)
    (tuned / page).write_bytes(b"{}")
    assert f"{page} is damaged" in run_runtime("verify", tuned, status=1).stderr


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"kernel": ["k"]}, "kernel"),
        ({"gpu": "a\nb"}, "gpu"),
        ({"sizes": {"x.shape[0]": True}}, "sizes"),
        ({"sizes": {"x.shape[0]": 1 << 63}}, "sizes"),
        ({"sizes": {"x.size": 1}}, "sizes"),
        ({"sizes": []}, "sizes"),
        ({"microseconds": {"a": "soon"}}, "microseconds"),
        ({"microseconds": {"a": None}}, "microseconds"),
        ({"more": 1}, "expected an object"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, change, place):
    good = Winner("k", "g", "a", {"x.shape[0]": 1}, {"a": 1.0})._asdict()
    (tmp_path / "table").write_text(json.dumps({"format": 1, "entries": [good, good | change]}))
    with pytest.raises(runtime.BundleError, match=rf"entries\.1\W+{place}"):
        load_table(tmp_path / "table")
