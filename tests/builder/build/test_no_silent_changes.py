"""Ways in which a build could differ from its sources or its spec without a word."""

import json
import os
import py_compile
import struct

import llvmlite.binding as llvm
import pytest

import runtime
from builder._errors import SpecError
from runtime._formats.tuning_table import Winner, encode_table, load_table
from tests.support.arrays import raw
from tests.support.commands import ROOT, run_builder, write_files
from tests.support.in_worker import outcomes
from tests.support.projects import Project, expand_text, run_here, spec

ENTRY = """
    import json, pathlib
    from cutlass import Int32, cute
    import helper
    try:
        from overrides import DEPTH
    except ImportError:
        DEPTH = 1
    here = pathlib.Path(__file__).parent
    linked = cute.ffi(name="g", params_types=[Int32], return_type=Int32, source=str(here / "g.bc"))

    @cute.kernel
    def put(out):
        out[0] = linked(cute.arch.thread_idx()[0])

    @cute.jit
    def host(out, value, stream):
        height = json.loads((here / "height.json").read_text())
        put(out).launch(grid=(helper.WIDTH, height, DEPTH), block=1, stream=stream)
"""


def bitcode(amount):
    body = f"define i32 @g(i32 %a) {{\n %r = add i32 %a, {amount}\n ret i32 %r }}"
    return llvm.parse_assembly(f'target triple = "nvptx64-nvidia-cuda"\n{body}').as_bitcode()


def test_the_cache_follows_bitcode_data_byte_code_and_new_modules(tmp_path):
    source = write_files(
        tmp_path / "src", {"entry.py": ENTRY, "helper.py": "WIDTH = 2", "height.json": "3"}
    )
    (source / "g.bc").write_bytes(bitcode(1111))
    project = Project(tmp_path, {"a.yaml": spec(values=1, entry="../src/entry.py:host")})

    def rebuilt():
        reasons = list(project.build().values())
        why = runtime.load(project.out)["fill"].explain(raw("i32", 1), device="sm_90")
        return reasons, why.launches[0].grid

    assert rebuilt() == (["it is not in the cache"], (2, 3, 1))
    assert rebuilt() == ([], (2, 3, 1))
    (source / "g.bc").write_bytes(bitcode(2222))
    write_files(source, {"height.json": "4"})
    assert rebuilt() == (["../src/g.bc changed, ../src/height.json changed"], (2, 4, 1))

    py_compile.compile(source / "helper.py")
    status = (source / "helper.py").stat()
    write_files(source, {"helper.py": "WIDTH = 5"})
    os.utime(source / "helper.py", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rebuilt()[1] == (5, 4, 1)
    project.write({"overrides.py": "DEPTH = 6"})
    assert rebuilt() == (["what `import overrides` finds changed"], (5, 4, 6))
    write_files(source, {"helper/__init__.py": "WIDTH = 7"})
    assert rebuilt()[1] == (7, 4, 6)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("derived_field", "computes with a run-time scalar"),
        ("derived_flag", "computes with a run-time scalar"),
        ("cut_constant-2.7", "Int32, which cannot hold 2.7"),
        ("cut_constant-4294967297", "Int32, which cannot hold 4294967297"),
        ("no_module", "set PYTHONPATH=."),
    ],
)
def test_what_would_be_fixed_or_cut_at_build_time_is_refused(name, words):
    assert words in outcomes("tests/kernels/guests/silent_refused.yaml")[name].error


def test_python_annotations_an_integer_stream_and_float_bounds(build_once, driver):
    folder = build_once("silent_built", ROOT / "tests/kernels/guests/silent_built.yaml")
    kernel = runtime.load(folder)["python_types"]
    kernel(raw("f32", 1), 0.1, 7, True, stream=9)
    (launch,) = driver.launches()
    assert launch.stream == 9
    assert b"".join(launch.params[1:]) == struct.pack("<fi?", 0.1, 7, True)
    taken = [kernel.supports(raw("f32", 1), eps, 7, True) for eps in (9e-7, 1e-6, 0.1, 0.11)]
    assert taken == [False, True, True, False]


HEAD = "name: k\nentry: kernel.py:fill\ntargets: sm_90a\n"


def test_none_on_an_axis_equals_none_in_an_expression(tmp_path):
    text = HEAD + "matrix: {act: [none, relu]}\nwhere: act != none\nargs: {}"
    assert [job.params for job in expand_text(tmp_path, text).jobs] == [{"act": "relu"}]


def test_a_name_that_is_both_an_axis_and_a_scalar_is_refused_in_when(tmp_path):
    text = HEAD + "matrix: {s: [8]}\nargs: {s: {scalar: i32}}\nwhen: s <= 8"
    with pytest.raises(SpecError, match=r"spec.yaml:6: when: 's' is both"):
        expand_text(tmp_path, text)


@pytest.mark.parametrize(
    ("more", "role"),
    [("", "inferred"), ("where: a != b", "selected"), ("when: a != b", "selected")],
)
def test_only_a_variant_that_is_there_settles_a_tie(tmp_path, more, role):
    text = HEAD + (
        "matrix: {a: [false, true], b: [false, true]}\ndims: {m: {}, n: {}}\n"
        f"args: {{x: {{output: f32, shape: ['64 if a else m', '64 if b else n']}}}}\n{more}"
    )
    assert [axis.role for axis in expand_text(tmp_path, text).interface.axes] == [role, role]


def test_files_of_the_users_are_never_replaced_or_pruned(tmp_path):
    project = Project(tmp_path, {"a.yaml": spec(values=1)})
    write_files(project.out, {"manifest.json": "// mine\n{}"})
    assert "is not a bundle's" in run_here(*project.arguments()).stderr
    assert (project.out / "manifest.json").read_text() == "// mine\n{}"
    (project.out / "manifest.json").unlink()
    write_files(project.out, {"previous/2024.json": '{"mine": 1}'})
    project.run()
    assert run_here("prune", project.out, "--keep", 0).status == 0
    assert (project.out / "previous/2024.json").exists()
    project.run("--shard", "1/2", "--out", tmp_path / "shard")
    with pytest.raises(runtime.BundleError, match="one shard of a build"):
        runtime.load(tmp_path / "shard")


def test_a_partial_build_drops_the_tuning_entries_that_it_makes_stale(tmp_path):
    project = Project(tmp_path, {"a.yaml": spec("a", 1), "b.yaml": spec("b", 1)})
    project.run()
    bundle = runtime.load(project.out)
    entries = [Winner(name, "GPU", bundle[name].variants[0].hash, {}, {}) for name in bundle]
    (tmp_path / "table").write_bytes(encode_table(entries))
    run_builder("tuning", project.out, tmp_path / "table")
    project.write({"a.yaml": spec("a", 2)})
    assert "Tune them again" in project.run("--only", "a").stderr
    digest = json.loads((project.out / "manifest.json").read_text())["tuning"]
    assert load_table(project.out / f"tuning/{digest}.json").entries == (entries[1],)
