"""What can be shown of specs/ and builder.device with no GPU: coverage, launches and PTX."""

import ast
import itertools
import json
import re

import pytest

import runtime
from tests.support.arrays import raw
from tests.support.commands import ROOT, run_builder, write_files
from tests.support.docs import code_blocks, section
from tests.support.sampling import ROW_DTYPES, ROW_KERNELS, row_arguments

H100 = runtime.Device("sm_90", sm_count=132)
LIBRARY = sorted((ROOT / "builder/device").glob("[a-z]*.py"))


@pytest.fixture(scope="module")
def bundle(sampled_bundle):
    return runtime.load(sampled_bundle)


def test_the_default_build_has_general_variants_for_each_target_and_dtype():
    report = json.loads(run_builder("check", ROOT / "specs", "--json").stdout)
    variants = {kernel["name"]: kernel["variants"] for kernel in report["kernels"]}
    forms = {
        "sm_80": ["narrow", "wide", "unaligned"],
        "sm_90a": ["packed", "narrow", "wide", "odd", "unaligned", "one_block"],
        "sm_100f": ["narrow", "wide", "one_block"],
        "sm_120f": ["narrow", "wide", "one_block"],
    }
    expected = {
        (target, dtype, form)
        for target, dtype in itertools.product(forms, ["bf16", "f16", "f32"])
        for form in forms[target]
    }
    for name in ROW_KERNELS:
        general = {
            (variant["target"], variant["params"]["dtype"], variant["params"]["form"])
            for variant in variants[name]
            if variant["params"]["hidden" if "norm" in name else "width"] == 0
        }
        own = {("sm_90a", dtype, "packed_vectors") for dtype in ("bf16", "f16")}
        assert general == (expected | own if name == "layernorm" else expected), name


@pytest.mark.parametrize("name", ROW_KERNELS)
@pytest.mark.parametrize(
    ("sm", "built_for"), [(80, 80), (86, 80), (90, 90), (103, 100), (121, 120)]
)
def test_the_default_build_takes_any_width_on_any_target(bundle, name, sm, built_for):
    device, dtype = f"sm_{sm}", ROW_DTYPES[built_for]
    for n in (1, 8, 255, 4096, 4104, 8192, 8200, 50_257, 262_144, 1 << 20, 1 << 24):
        for m in (1, 100, 40_000):
            (launch,) = (
                bundle[name].explain(*row_arguments(name, dtype, m, n), device=device).launches
            )
            most = 6 if name == "layernorm" else 4  # rows that a thread takes
            turns = most if n <= 8 else 1
            assert launch.grid[0] * launch.block[1] * turns >= m
            assert launch.pdl == (device not in ("sm_80", "sm_86"))
            assert launch.cluster in (None, (1, launch.grid[1], 1)) and launch.grid[1] <= 16
            if n == 262_144:
                assert (launch.cluster is not None) == launch.pdl


def test_softmax_has_its_own_variant_for_a_few_wide_rows(tmp_path):
    text = (ROOT / "specs/softmax/softmax.yaml").read_text()
    text = re.sub(
        r"default_build:\n  - .*", "default_build:\n  - width == 151936 and dtype == bf16", text
    )
    kernel = (ROOT / "specs/softmax/kernel.py").read_text()
    write_files(tmp_path, {"spec.yaml": text, "kernel.py": kernel})
    run_builder("build", "spec.yaml", "--target", "sm_90a", cwd=tmp_path)
    softmax = runtime.load(tmp_path / "artifacts")["softmax"]
    for m, lanes in [(1, 608), (16, 608), (17, 256)]:
        why = softmax.explain(*row_arguments("softmax", "bf16", m, 151_936), device=H100)
        assert why.launches[0].block == (lanes, 1, 1)


def test_split_k_refuses_a_workspace_that_is_too_small(bundle):
    given = raw("bf16", 16, 4096), raw("bf16", 128, 4096), raw("bf16", 16, 128)
    taken = [
        bundle["gemm_split_k"].supports(*given, raw("f32", n), device=H100) for n in (2055, 2056)
    ]
    assert taken == [False, True]


def ptx_of(folder, specs, name, target, *settings, full=False):
    flags = [f"--variant={setting}" for setting in settings] or ["--out", folder / "bundle"]
    options = ["--only", name, "--target", target, "--ptx", folder / "ptx", *["--full"] * full]
    run_builder("build", ROOT / specs, *options, *flags)
    return [path.read_text() for path in (folder / "ptx").rglob("*.ptx")]


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("gather4", r"cp\.async\.bulk\.tensor\.2d\S*tile::gather4"),
        ("read_tensor_memory", r"tcgen05\.ld\."),
    ],
)
def test_the_blackwell_functions_emit_their_instructions(tmp_path, name, instruction):
    (ptx,) = ptx_of(tmp_path, "tests/kernels/device", name, "sm_100a")
    assert re.search(instruction, ptx)


def test_every_test_kernel_of_the_library_builds(build_once):
    assert len(runtime.load(build_once("device", ROOT / "tests/kernels/device"))) == 12


def test_softmax_exponentiates_a_kept_chunk_once(tmp_path):
    (ptx,) = ptx_of(tmp_path, "specs/softmax", "softmax", "sm_90a", "dtype=bf16", "width=128256")
    elements_of_a_thread = 32
    assert elements_of_a_thread < ptx.count("ex2.approx") < 2 * elements_of_a_thread


def test_f16_rows_are_all_asked_for_before_any_is_converted(tmp_path):
    settings = ["dtype=f16", "hidden=256", "fused=true", "biased=true", "early_weight=false"]
    (ptx,) = ptx_of(tmp_path, "specs/layernorm", "layernorm", "sm_90a", *settings, full=True)
    assert ptx.rindex("ld.global.v4") < ptx.index("cvt.f32.f16")


ALIAS_FENCE = "fence.proxy.alias"
SENDERS = {
    "lamport_publish": ["routing=null"],
    "all_reduce_relay": [],
    "tail_collect": [],
    "query_send": ["dtype=bf16"],
    "kv_send": ["dtype=bf16"],
}


@pytest.mark.parametrize("target", ["sm_90a", "sm_100f"])
@pytest.mark.parametrize("name", SENDERS)
def test_multicast_variants_use_multimem(tmp_path, name, target):
    settings = ["world=8", "transport=multicast", *SENDERS[name]]
    texts = ptx_of(tmp_path, "specs/collectives", name, target, *settings)
    assert texts and all("multimem.st.relaxed.sys.global.v4.f32" in ptx for ptx in texts)
    assert all(ALIAS_FENCE in ptx[ptx.rindex("multimem.st.relaxed") :] for ptx in texts)


def test_a_signal_by_multicast_is_fenced_from_its_data(tmp_path):
    name, setting = "store_and_signal", "transport=multicast"
    (ptx,) = ptx_of(tmp_path, "tests/kernels/device", name, "sm_90a", setting)
    data, signal = ptx.rindex("multimem.st.relaxed"), ptx.index("multimem.st.release.sys")
    assert ALIAS_FENCE in ptx[data:signal]


RECEIVERS = {
    "lamport_copy": ["sources=1"],
    "all_reduce_norm": ["sources=1"],
    "all_reduce_mix": ["sources=2"],
    "tail_collect": ["world=2"],
    "query_collect": ["world=2", "dtype=bf16"],
    "kv_collect": ["world=2", "dtype=bf16"],
}


@pytest.mark.parametrize("name", RECEIVERS)
def test_what_came_by_multicast_is_fenced_after_the_poll(tmp_path, name):
    settings = ["transport=multicast", *RECEIVERS[name]]
    texts = ptx_of(tmp_path, "specs/collectives", name, "sm_100f", *settings)
    assert texts
    for ptx in texts:
        assert ALIAS_FENCE in ptx[ptx.rindex("%globaltimer") :]


@pytest.mark.parametrize("name", [*RECEIVERS, "kv_send"])
def test_stores_to_each_peer_need_no_fence_and_build_for_sm_120(tmp_path, name):
    settings = RECEIVERS.get(name, RECEIVERS["kv_collect"])
    texts = ptx_of(tmp_path, "specs/collectives", name, "sm_120f", *settings)
    assert texts and not any(ALIAS_FENCE in ptx or "multimem" in ptx for ptx in texts)


@pytest.mark.parametrize("transport", ["multicast", "peers"])
def test_only_the_multicast_projection_uses_multimem(tmp_path, transport):
    settings = ["world=8", f"transport={transport}", "rows=16", "early_weight=false"]
    (ptx,) = ptx_of(tmp_path, "specs/gemm", "tail_project", "sm_90a", *settings)
    assert ("multimem.st.relaxed.sys.global.f32" in ptx) == (transport == "multicast")
    assert (ALIAS_FENCE in ptx.rpartition("multimem.st")[2]) == (transport == "multicast")


@pytest.mark.parametrize(("count", "kind"), [(1, "f32"), (2, "v2.f32"), (4, "v4.f32")])
def test_multimem_stores_come_in_three_sizes(tmp_path, count, kind):
    settings = [f"count={count}", "multicast=true"]
    (ptx,) = ptx_of(tmp_path, "tests/kernels/device", "copy_words", "sm_100a", *settings)
    assert f"multimem.st.relaxed.sys.global.{kind} " in ptx


def exports(path):
    body = ast.parse(path.read_text()).body
    lists = [
        n.value
        for n in body
        if isinstance(n, ast.Assign) and ast.unparse(n.targets[0]) == "__all__"
    ]
    return ast.literal_eval(lists[0])


@pytest.mark.parametrize("path", LIBRARY, ids=lambda path: path.stem)
def test_every_export_is_on_the_reference_page_and_used_by_a_kernel(path):
    text = section("docs/reference/device.md", f"`{path.stem}`")
    users = [*(ROOT / "specs").rglob("*.py"), *(ROOT / "tests/kernels/device").glob("*.*")]
    users += (ROOT / "builder/device").glob("*.py")
    code = "".join(user.read_text() for user in users if user != path)
    for name in exports(path):
        assert re.search(rf"`{name}\b", text), name
        assert re.search(rf"{path.stem}\.{name}\b|{path.stem} import .*\b{name}\b", code), name


def test_the_example_on_the_reference_page_builds_for_any_target(tmp_path):
    (tmp_path / "kernel.py").write_text(code_blocks("docs/reference/device.md", "python")[0])
    text = (ROOT / "specs/softmax/softmax.yaml").read_text().replace("Softmax", "UnitRows")
    (tmp_path / "spec.yaml").write_text(
        re.sub(r"(?m)^  (wide_block|keeps): .*\n(    .*\n)*", "", text)
    )
    result = run_builder("build", tmp_path, "--variant", "width=0", "--variant", "dtype=f16")
    assert len(re.findall(r"(?m)^softmax +sm_\w+ +[46] ", result.stdout)) == 4


MISUSE = """
import cutlass
from cutlass import BFloat16, cute
from builder.device import bulk, copies, fragments, gather, rows, swizzle, words

def tile(*shape):
    layout = swizzle.tile_layout(BFloat16, shape)
    return swizzle.allocate(cutlass.memory.SmemAllocator(), BFloat16, layout)

def make(x, odd, half, indices, mistake, plan=rows.RowPlan("narrow")):
    eval(mistake)

@cute.kernel
def kernel(x, odd, half, indices, mistake: cutlass.Constexpr):
    make(x, odd, half, indices, mistake)

@cute.jit
def entry(x, odd, half, indices, mistake: cutlass.Constexpr, stream):
    kernel(x, odd, half, indices, mistake).launch(grid=1, block=128, stream=stream)
"""
MISTAKES = {
    "rows.Row(plan, odd, rows.SQUARES)": "multiple of 8 elements, but has 260",
    "rows.Row(plan, x, rows.SQUARES).reduce(half, half)": "must be BFloat16, not Float16",
    "rows.Row(plan, x, rows.SQUARES).reduce(x)": "go together",
    "rows.RowPlan('broad')": "form must be one of",
    "gather.read_indices(indices, 0, 8, tile(8, 64), 0, 128)": "does not divide the tile's 8",
    "gather.rows(x, indices, 4, tile(16, 64), 0, 128)": "start must be a multiple of 8",
    "bulk.store(cute.local_tile(x, (8, 64), (0, 0)), x)": "both ends contiguous",
    "bulk.add(x, half)": "f32, f16 or bf16 at both ends",
    "copies.tiled_1d(BFloat16, 32, 1, True)": "must have one of (4, 8, 16) bytes",
    "fragments.load(None, 'd', 0, x, x)": "role must be",
    "tile(8, 12)": "multiple of 16 bytes",
    "words.load_pinned(0, 3)": "1, 2 or 4 words",
}


def test_misuse_of_the_library_fails_the_build_and_says_why(tmp_path):
    shapes = {"x": ("bf16", [8, 256]), "odd": ("bf16", [8, 260]), "half": ("f16", [8, 256])}
    arguments = {name: {"inout": dtype, "shape": shape} for name, (dtype, shape) in shapes.items()}
    arguments |= {"indices": {"input": "i32", "shape": [8]}, "mistake": {"const": "mistake"}}
    spec = {"name": "misuse", "entry": "kernel.py:entry", "targets": "sm_90a"}
    spec |= {"matrix": {"mistake": list(MISTAKES)}, "args": arguments | {"stream": "stream"}}
    write_files(tmp_path, {"kernel.py": MISUSE, "spec.yaml": json.dumps(spec)})
    errors = run_builder("build", ".", status=1, cwd=tmp_path).stderr
    assert [words for words in MISTAKES.values() if words not in errors] == []
