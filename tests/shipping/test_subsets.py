"""A subset takes its calls exactly as the whole bundle does."""

import json

import pytest

import runtime
from tests.shipping.tools import GPU_NAME, packed_subset, refused, vectors, with_table

pytestmark = pytest.mark.filterwarnings("error")  # A stale tuning entry warns.


def call(kernel, dtype, size, select=None, **scalars):
    tensor = {"dtype": dtype, "shape": [size]}
    args = {"x": tensor, "out": tensor, **scalars}
    return {"kernel": kernel, "select": select or {}, "args": args}


def calls_file(folder, *calls):
    (folder / "calls.jsonl").write_text("".join(json.dumps(item) + "\n" for item in calls))
    return folder / "calls.jsonl"


def for_calls(bundle, folder, *calls, options=()):
    path = calls_file(folder, *calls)
    return runtime.load(packed_subset(bundle, folder, "--calls", path, *options))


def labels(loaded):
    return {str(variant) for kernel in loaded.values() for variant in kernel.variants}


def h100(sm_count=132):
    return runtime.Device("sm_90", name=GPU_NAME, sm_count=sm_count)


def test_by_target_and_by_kernel(bundle, tmp_path):
    options = ("--only", "s*e,shift", "--target", "sm_80", "--target", "sm_100a")
    subset, whole = runtime.load(packed_subset(bundle, tmp_path, *options)), runtime.load(bundle)
    assert labels(subset) == {x for x in labels(whole) if x.endswith(("sm_80", "sm_100a"))}
    assert subset.digest != whole.digest
    assert len(list(tmp_path.glob("subset/cubins/*"))) == 6


def test_a_subset_of_everything_is_the_bundle(bundle, tmp_path):
    tuned = with_table(
        bundle, tmp_path / "b", [("scale", "sm_80", {"dtype": "f32", "threads": 128}, 9)]
    )
    subset = runtime.load(packed_subset(tuned, tmp_path, "--only", "*"))
    assert subset.digest == runtime.load(tuned).digest


def test_calls_from_a_recorder_keep_their_rivals_on_every_target(bundle, tmp_path):
    whole = runtime.load(bundle)
    with whole.record() as recorder:
        assert whole["scale"].supports(*vectors("f32", 100), device="sm_90")
        assert whole["scale"].supports(*vectors("bf16", 5000), device="sm_90")
    subset = for_calls(bundle, tmp_path, *recorder.calls)
    kept = ("f32, threads=256", "f32, threads=128", "bf16, threads=128")
    assert labels(subset) == {
        f"scale[dtype={k}] for {t}" for k in kept for t in ("sm_80", "sm_90a")
    }


def test_a_selected_tune_value_needs_no_rival(bundle, tmp_path):
    chosen = call("scale", "f32", 8, {"threads": 128})
    subset = for_calls(bundle, tmp_path, chosen, options=("--target", "sm_80"))
    assert labels(subset) == {"scale[dtype=f32, threads=128] for sm_80"}


def test_each_gpu_keeps_its_target_and_select_is_still_needed(bundle, tmp_path):
    shift = for_calls(bundle, tmp_path, call("shift", "f32", 8, {"offset": 2}))["shift"]
    assert {variant.params["offset"] for variant in shift.variants} == {2}
    for gpu, target in (("sm_100", "sm_100a"), ("sm_103", "sm_100")):
        assert (
            shift.select(offset=2).explain(*vectors("f32", 8), device=gpu).variant.target == target
        )
    with pytest.raises(runtime.CallError, match=r"select\(offset="):
        shift.explain(*vectors("f32", 8), device="sm_100")


@pytest.mark.parametrize("kernel", ["per_model", "by_size"])
def test_gpus_of_different_sizes_keep_their_variants(bundle, tmp_path, kernel):
    subset, whole = for_calls(bundle, tmp_path, call(kernel, "f32", 120)), runtime.load(bundle)
    picks = [
        [str(b[kernel].explain(*vectors("f32", 120), device=h100(n)).variant) for n in (114, 132)]
        for b in (subset, whole)
    ]
    assert picks[0] == picks[1]
    assert len(set(picks[0])) == 2


def test_a_general_variant_goes_where_a_special_one_takes_the_call(bundle, tmp_path):
    subset = for_calls(bundle, tmp_path, call("special", "f32", 1024))
    assert {variant.params["size"] for variant in subset["special"].variants} == {1024}


def test_a_variant_that_refuses_stays_if_it_decides_what_is_tuned(bundle, tmp_path):
    wins = [("special", "sm_90a", {"size": 0, "threads": 128}, 1024)]
    tuned = with_table(bundle, tmp_path / "tuned", wins)
    calls = call("special", "f32", 1024, alpha=-1), call("special", "f32", 7)
    subset, whole = for_calls(tuned, tmp_path, *calls), runtime.load(tuned)
    for size in (1024, 7):
        picks = [
            b["special"].explain(*vectors("f32", size), alpha=-1, device=h100()).variant.params
            for b in (subset, whole)
        ]
        assert picks[0] == picks[1]


# In the whole table 100 is nearest 16, and so nearer 1. Without bf16's entry it is nearest 4096.
@pytest.mark.parametrize(("size", "threads", "count"), [(2, 256, 2), (100, 256, 3), (4000, 128, 2)])
def test_a_shipped_table_is_cut_down_and_decides_as_before(bundle, tmp_path, size, threads, count):
    wins = [
        ("scale", "sm_90a", {"dtype": "f32", "threads": 256}, 1),
        ("scale", "sm_80", {"dtype": "f32", "threads": 128}, 1),
        ("scale", "sm_90a", {"dtype": "bf16", "threads": 256}, 16),
        ("scale", "sm_90a", {"dtype": "f32", "threads": 128}, 4096),
        ("special", "sm_90a", {"size": 0, "threads": 128}, 8),
    ]
    tuned = with_table(bundle, tmp_path / "tuned", wins)
    subset = for_calls(tuned, tmp_path, call("scale", "f32", size), options=("--target", "sm_90a"))
    for loaded in (subset, runtime.load(tuned)):
        why = loaded["scale"].explain(*vectors("f32", size), device=h100())
        assert why.variant.params["threads"] == threads
    (table,) = tmp_path.glob("subset/tuning/*")
    assert len(json.loads(table.read_text())["entries"]) == len(labels(subset)) == count


def test_a_table_with_no_entry_left_is_dropped(bundle, tmp_path):
    wins = [("special", "sm_90a", {"size": 0, "threads": 128}, 8)]
    subset = packed_subset(with_table(bundle, tmp_path / "b", wins), tmp_path, "--only", "shift")
    assert json.loads((subset / "manifest.json").read_text())["tuning"] is None


def test_only_sets_the_other_kernels_calls_aside(bundle, tmp_path):
    calls = call("scale", "f32", 8), call("shift", "f16", 8)
    assert list(for_calls(bundle, tmp_path, *calls, options=("--only", "scale"))) == ["scale"]


@pytest.mark.parametrize(
    ("bad", "options", "message"),
    [
        (call("scale", "f16", 8), [], "no variant takes this call"),
        (call("per_model", "f16", 8), [], "no variant takes this call"),
        (call("by_size", "f16", 8), [], "no variant takes this call"),
        (call("scael", "f32", 8), [], "Did you mean 'scale'"),
        (call("scale", "f32", 8, beta=1), [], "no argument 'beta'"),
        (call("shift", "f32", 8), [], "select(offset="),
        (call("shift", "f32", 8, {"offset": 3}), [], "one of 1, 2"),
        (call("shift", "f32", 8, {"offset": 1}), ["--target", "sm_80"], "for the chosen targets"),
    ],
)
def test_an_uncovered_call_fails_the_pack(bundle, tmp_path, bad, options, message):
    path = calls_file(tmp_path, call("scale", "f32", 8), bad)
    error = refused(bundle, "tar", tmp_path / "k.tar", "--calls", path, *options, status=1)
    assert f"{path}:2: " in error
    assert message in error
    assert "does not cover 1 of 2 calls" in error
    assert not (tmp_path / "k.tar").exists()


@pytest.mark.parametrize(
    ("text", "message"), [("", "found none"), ("{", "calls.jsonl:1"), (None, "Cannot read")]
)
def test_a_bad_file_of_calls_is_wrong_usage(bundle, tmp_path, text, message):
    if text is not None:
        (tmp_path / "calls.jsonl").write_text(text)
    assert message in refused(
        bundle, "tar", tmp_path / "k.tar", "--calls", tmp_path / "calls.jsonl"
    )
