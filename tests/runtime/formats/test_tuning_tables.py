"""Following a table, shipping one, and dropping its losers."""

import json
import shutil

import pytest

import runtime
from builder._bundle.substitution import takes_all_calls
from runtime._formats.tuning_table import load_table
from tests.support.arrays import raw
from tests.support.commands import files_in, run_builder, run_runtime, write_files
from tests.support.docs import code_blocks
from tests.support.recording_driver import Gpu
from tests.support.stored import stored_variants

KERNEL = """
    import cutlass
    from cutlass import cute

    THREADS = {"tiled_too": 64}

    @cute.kernel
    def fill(out):
        out[0] = 1.0

    @cute.jit
    def host(out, style: cutlass.Constexpr, stream):
        n, grid, cluster, shared = out.shape[0], (1, 1, 1), None, 0
        if cutlass.const_expr(style in ("tiled", "tiled_too")):
            grid = (cute.ceil_div(n, 128), 1, 1)
        if cutlass.const_expr(style in ("tall", "tall_too")):
            grid = (1, n, 1)
        if cutlass.const_expr(style == "clustered"):
            grid, cluster = (n, 1, 1), (2, 1, 1)
        if cutlass.const_expr(style == "hungry"):
            shared = n
        if cutlass.const_expr(style == "roomy"):
            shared = 150_000
        if cutlass.const_expr(style == "dividing"):
            grid = (1 + 1 // (n - 7) % 2, 1, 1)
        block = THREADS.get(style, 32)
        fill(out).launch(grid=grid, block=block, cluster=cluster, smem=shared, stream=stream)
"""
SPEC = """
    name: styles
    entry: kernel.py:host
    targets: sm_80
    tune:
      style: [plain, short, odd, odd_too, tiled, tiled_too, tall, tall_too, hungry, roomy, dividing]
    dims: {n: {}}
    args:
      out: {output: f32, shape: [n]}
      style: {const: style}
      stream: stream
    when:
      - style != 'short' or n <= 4096
      - style not in ('odd', 'odd_too') or n % 2 == 1
    ---
    name: clusters
    entry: kernel.py:host
    targets: sm_90a
    tune:
      style: [plain, clustered]
    dims: {n: {}}
    args:
      out: {output: f32, shape: [n]}
      style: {const: style}
      stream: stream
"""


@pytest.fixture(scope="module")
def styles(build_once, tmp_path_factory):
    files = {"kernel.py": KERNEL, "styles.yaml": SPEC}
    return build_once("styles", write_files(tmp_path_factory.mktemp("styles"), files))


def variants_of(bundle, kernel):
    return {str(*v.entry.params.values()): v for v in stored_variants(runtime.load(bundle)[kernel])}


def write_table(folder, bundle, kernel, *wins, feature="x.shape[0]", measured=None):
    """Each win is (the winner's value on the one axis, a size) and perhaps a GPU's name."""
    hashes = {value: variant.hash for value, variant in variants_of(bundle, kernel).items()}
    entries = [
        {
            "kernel": kernel,
            "gpu": gpu[0] if gpu else Gpu().name,
            "variant": hashes.get(value, value),
            "sizes": {feature: size},
            "microseconds": {hashes[rival]: 1.0 for rival in measured or hashes},
        }
        for value, size, *gpu in wins
    ]
    (folder / "table.json").write_text(json.dumps({"format": 1, "entries": entries}))
    return folder / "table.json"


def launched(bundle, driver, *sizes, device=None):
    for size in sizes:
        bundle["accumulate"](*(raw("f32", size, device=device) for _ in range(3)), stream=0)
    return [launch.function.split("_")[2] for launch in driver.launches()]


def test_a_call_follows_the_nearest_size_in_log_scale(probe_bundle, driver, evaluator, tmp_path):
    table = write_table(tmp_path, probe_bundle, "accumulate", ("slow", 4), ("quick", 400))
    bundle = runtime.load(probe_bundle, tuning=table, evaluator=evaluator)
    wanted = ["slow", "slow", "quick", "quick"]
    assert launched(bundle, driver, *[1, 40, 41, 10**6] * 2) == wanted * 2


def test_each_gpu_model_follows_its_own_entries(probe_bundle, driver, evaluator, tmp_path):
    driver.reset(Gpu(name="A"), Gpu(name="B"), Gpu(name="C"))
    table = write_table(tmp_path, probe_bundle, "accumulate", ("slow", 4, "A"), ("quick", 4, "B"))
    bundle = runtime.load(probe_bundle, tuning=table, evaluator=evaluator)
    found = [launched(bundle, driver, 4, device=ordinal) for ordinal in range(3)]
    assert found == [["slow"], ["quick"], ["wrong"]]


def test_stale_entries_are_reported_and_not_used(probe_bundle, driver, evaluator, tmp_path):
    table = write_table(tmp_path, probe_bundle, "accumulate", ("0" * 32, 4), ("quick", 400))
    with pytest.warns(RuntimeWarning, match="1 of the 2 tuning entries"):
        bundle = runtime.load(probe_bundle, tuning=table, evaluator=evaluator)
    assert launched(bundle, driver, 4) == ["quick"]


def test_a_winner_that_refuses_the_call_is_passed_over(styles, tmp_path):
    table = write_table(tmp_path, styles, "styles", ("short", 8), feature="out.shape[0]")
    kernel = runtime.load(styles, tuning=table)["styles"]
    device = runtime.Device("sm_80", name=Gpu().name)
    found = [kernel.explain(raw("f32", n), device=device).variant.params for n in (4096, 4097)]
    assert found == [{"style": "short"}, {"style": "plain"}]


def test_a_shipped_table_is_followed_unless_another_is_named(probe_bundle, driver, tmp_path):
    table = write_table(tmp_path, probe_bundle, "accumulate", ("quick", 4), ("gone", 9))
    before, out = files_in(probe_bundle), tmp_path / "out"
    assert "1 stale" in run_builder("tuning", probe_bundle, table, "--out", out).stderr
    assert files_in(probe_bundle) == before
    assert launched(runtime.load(out), driver, 4) == ["quick"]
    assert len(runtime.load(out)["accumulate"].variants) == 3
    assert "tuned: accumulate on Recording H100, at 1 size" in run_runtime("inspect", out).stdout
    other = write_table(tmp_path, probe_bundle, "accumulate", ("slow", 4))
    assert launched(runtime.load(out, tuning=other), driver, 4) == ["slow"]


def test_a_table_for_another_build_is_not_shipped(probe_bundle, tmp_path):
    table = write_table(tmp_path, probe_bundle, "accumulate", ("gone", 4))
    result = run_builder("tuning", probe_bundle, table, "--out", tmp_path / "out", status=1)
    assert "none of its 1 entries" in result.stderr
    assert not (tmp_path / "out").exists()


def test_only_measured_losers_that_a_winner_replaces_are_dropped(styles, tmp_path):
    bundle = shutil.copytree(styles, tmp_path / "bundle")
    measured = ("plain", "short", "tall")
    table = write_table(
        tmp_path, styles, "styles", ("tall", 8), feature="out.shape[0]", measured=measured
    )
    report = json.loads(run_builder("tuning", bundle, table, "--drop-losers", "--json").stdout)
    assert report["dropped"] == ["styles[style=short] for sm_80"]
    assert report["spared"] == ["styles[style=plain] for sm_80"]
    assert variants_of(styles, "styles").keys() - variants_of(bundle, "styles").keys() == {"short"}
    assert run_runtime("verify", bundle).stdout.endswith(report["digest"] + "\n")


@pytest.mark.parametrize(
    ("keeper", "loser", "proven"),
    [
        ("plain", "short", True),
        ("plain", "odd", True),
        ("plain", "dividing", True),
        ("tiled", "plain", False),  # True, but the rule works out no arithmetic.
        ("tiled", "tiled_too", True),
        ("plain", "tiled", True),
        ("odd", "odd_too", True),
        ("tall", "tall_too", True),
        ("tall", "short", True),
        ("hungry", "short", False),  # Likewise.
        ("short", "plain", False),
        ("odd", "plain", False),
        ("tall", "plain", False),
        ("hungry", "plain", False),
        ("roomy", "plain", False),  # An sm_80 cubin also runs where blocks get only 99 KiB.
        ("dividing", "plain", False),
        ("clustered", "plain", False),
        ("plain", "clustered", True),
    ],
)
def test_what_can_be_proven(styles, keeper, loser, proven):
    variants = variants_of(styles, "clusters" if "clustered" in (keeper, loser) else "styles")
    plans = variants[keeper].plan, variants[loser].plan
    assert takes_all_calls(*plans, variants[keeper].target) == proven


def test_no_proof_is_contradicted_by_a_call(styles):
    kernel, variants = runtime.load(styles)["styles"], variants_of(styles, "styles")
    sizes = (1, 2, 7, 4096, 4097, 65535, 65536, 101376, 101377, 166913, 2**31 - 1)
    calls = [(raw("f32", n), device) for n in sizes for device in ("sm_80", "sm_86")]
    taken = {
        style: {c for c in calls if kernel.select(style=style).supports(c[0], device=c[1])}
        for style in variants
    }
    for keeper, ours in variants.items():
        for loser, theirs in variants.items():
            proven = takes_all_calls(ours.plan, theirs.plan, ours.target)
            assert not proven or taken[keeper] >= taken[loser], (keeper, loser)


def test_any_change_to_a_plan_that_may_refuse_spares_the_loser(probe_bundle):
    (variant,) = stored_variants(runtime.load(probe_bundle)["control"])
    plan, host = variant.plan, variant.plan.host
    assert takes_all_calls(plan, plan, variant.target)
    branch = next(n for n, step in enumerate(host.code) if step[0] == "branch")
    *head, if_set, if_clear = host.code[branch]
    swapped = (*host.code[:branch], (*head, if_clear, if_set), *host.code[branch + 1 :])
    for changed in (
        host._replace(code=swapped),
        host._replace(constants=tuple(n + 1 for n in host.constants)),
    ):
        assert not takes_all_calls(plan._replace(host=changed), plan, variant.target)


def test_the_table_in_the_docs_is_read(tmp_path):
    (tmp_path / "table.json").write_text(code_blocks("docs/reference/bundle-format.md", "json")[0])
    (entry,) = load_table(tmp_path / "table.json").entries
    assert list(entry.microseconds.values()) == [2.0, float("inf")]
