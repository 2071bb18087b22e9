"""What a build compiles again, and that the result equals a clean build's."""

import dataclasses
import gc
import json
import shutil
from pathlib import Path

import pytest

import runtime
from builder._build.cache import Built, Cache
from builder._inputs import toolchain
from builder._inputs.hashes import FileHashes
from builder._workers.pool import run_locally
from tests.support.arrays import raw
from tests.support.commands import files_in, run_builder, run_python, write_files
from tests.support.projects import Project, expand_text, live_files, spec
from tests.support.stored import stored_variants

FILES = {
    "plain.yaml": spec("plain", targets="[sm_80, sm_90a]"),
    "helped.yaml": spec("helped", "[1, 2, 3]", "helped.py:make", more="init: {value: value}"),
    "helped.py": """
        import pathlib
        import helper
        from kernel import adding

        OFFSET = int(pathlib.Path(__file__).with_name("offset.txt").read_text())

        def make(value):
            if value == 2:
                import rare
                return adding(rare.AMOUNT)
            return adding(helper.AMOUNT + OFFSET)
    """,
    "helper.py": "AMOUNT = 10\n",
    "rare.py": "AMOUNT = 20\n",
    "offset.txt": "0\n",
}
HELPED = [("helped", value) for value in (1, 2, 3)]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("incremental"), FILES)
    assert set(project.build().values()) == {"it is not in the cache"}
    return project


@pytest.fixture
def project(original, tmp_path):
    """A built project, in a folder that its cache has never seen."""
    root = tmp_path / "dossier à part"
    shutil.copytree(original.root, root)
    return Project(root, {})


def variants_in(folder):
    return sorted(str(v) for kernel in runtime.load(folder).values() for v in kernel.variants)


def test_an_unchanged_build_compiles_nothing_writes_nothing_and_imports_no_dsl(project):
    project.write({"unused.py": "", "helper.py": FILES["helper.py"]})
    before = {path: path.stat().st_mtime_ns for path in project.out.rglob("*")}
    result = run_python("-X", "importtime", "-m", "builder", *project.arguments())
    assert "7 variants: 7 in the cache, 0 to compile" in result.stderr
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "yaml" in imported
    assert not imported & {"cutlass", "torch", "numpy", "llvmlite", "distributed", "tqdm"}
    assert {path: path.stat().st_mtime_ns for path in project.out.rglob("*")} == before


def test_a_helper_rebuilds_exactly_its_users_and_the_result_equals_a_clean_build(project, tmp_path):
    project.write({"rare.py": "AMOUNT = 21\n"})
    assert project.build() == {("helped", 2): "rare.py changed"}
    project.write({"helper.py": "AMOUNT = 11\n"})
    lines = project.run("--why").stderr.splitlines()
    assert [line for line in lines if line.endswith("changed")] == [
        f"helped[value={value}] for sm_90a: helper.py changed" for value in (1, 2, 3)
    ]
    elsewhere = shutil.copytree(project.specs, tmp_path / "elsewhere")
    (tmp_path / "link").symlink_to(elsewhere)
    flags = ["--out", "clean", "--cache", "cache", "-j", 3]
    run_builder("build", "../link", *flags, cwd=project.root)
    assert live_files(project.out) == files_in(project.root / "clean")


def test_a_data_file_counts_and_going_back_compiles_nothing(original, project):
    project.write({"offset.txt": "1\n"})
    assert project.build() == dict.fromkeys(HELPED, "offset.txt changed")
    assert runtime.load(project.out).digest != runtime.load(original.out).digest
    project.write({"offset.txt": "0\n"})
    assert project.build() == {}
    assert live_files(project.out) == files_in(original.out)


def test_a_new_axis_value_compiles_only_itself_and_a_comment_nothing(project):
    text = spec("plain", "[3, 1, 2]", targets="sm_90a")
    project.write({"plain.yaml": f"# A note.\n{text}"})
    assert project.build() == {("plain", 3): "it is not in the cache"}
    assert [v.params["value"] for v in runtime.load(project.out)["plain"].variants] == [3, 1, 2]


def test_the_shells_variables_do_not_reach_a_worker_but_the_specs_do(tmp_path):
    entry = """
        import os
        from kernel import fill
        assert os.environ["ASKED"] == "1" and os.environ["CUTE_DSL_ARCH"] == "sm_90a"
        assert "STRAY" not in os.environ and os.environ["CUDA_VISIBLE_DEVICES"] == ""
    """
    text = spec(values=1, entry="entry.py:fill", more="env: {ASKED: 1}")
    project = Project(tmp_path, {"a.yaml": text, "entry.py": entry})
    assert len(project.build(env={"STRAY": "1", "CUTE_DSL_ARCH": "sm_80"})) == 1
    assert project.build(env={"STRAY": "2"}) == {}


def test_files_outside_the_specs_folder_are_followed_however_they_are_found(tmp_path):
    files = {
        "pkg/__init__.py": "",
        "pkg/sibling.py": "",
        "pkg/entry.py": """
            import pathlib, sys
            sys.path.append(str(pathlib.Path(__file__).parents[1] / "extra"))
            import appended, searched
            from kernel import fill
            from . import sibling
        """,
        "extra/appended.py": "",
        "lib/searched.py": "",
    }
    write_files(tmp_path, files)
    project = Project(tmp_path, {"a.yaml": spec(values=1, entry="../pkg/entry.py:fill")})
    env = {"PYTHONPATH": f"{Path(runtime.__file__).parents[1]}:{tmp_path}/lib"}
    assert len(project.build(env=env)) == 1
    assert project.build(env=env) == {}
    edited = ("pkg/sibling.py", "extra/appended.py", "lib/searched.py")
    write_files(tmp_path, dict.fromkeys(edited, "# edited"))
    assert project.build(env=env) == {
        ("fill", 1): "../extra/appended.py changed, ../pkg/sibling.py changed, searched.py changed"
    }


@pytest.fixture(scope="module")
def product(tmp_path_factory):
    (job,) = expand_text(tmp_path_factory.mktemp("product"), spec(values=1)).jobs
    ((_, product),) = run_locally([job], 1, 500, None)
    return product


@pytest.fixture
def job(tmp_path, product):
    """One that is in the cache."""
    (job,) = expand_text(tmp_path, spec(values=1)).jobs
    Cache(tmp_path / "cache").add(job, product)
    assert isinstance(Cache(tmp_path / "cache").find(job), Built)
    return job


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("py:fill", "py:other", "its spec changed"),
        ("i32", "u32", "its spec changed"),
        ("[1]", "[2]", "its spec changed"),
        ("[1]", "[1], align: 8", "its spec changed"),
        ("[1]", "[1], param: other", "its spec changed"),
        ("output", "input", "its spec changed"),
        ("const: value", "const: value * 1.0", "its spec changed"),
        ("const: value", "const: value == 1", "its spec changed"),
        ("args:", "init: {}\nargs:", "its spec changed"),
        ("args:", "when: sm_count > 9\nargs:", "its spec changed"),
        ("args:", "pdl_without_wait: true\nargs:", "its spec changed"),
        ("args:", "options: --opt-level 1\nargs:", "its options changed"),
        ("args:", "env: {A: 1}\nargs:", "its environment keys changed"),
        ("args:", "device: {sm_count: 132}\nargs:", "its device facts changed"),
        ("args:", "inputs: []\nargs:", "its declared inputs changed"),
        ("sm_90a", "sm_90", "it is not in the cache"),
        ("value: 1", "value: true", "it is not in the cache"),
    ],
)
def test_each_part_of_a_spec_is_in_the_key(tmp_path, job, old, new, reason):
    (changed,) = expand_text(tmp_path, spec(values=1).replace(old, new)).jobs
    assert Cache(tmp_path / "cache").find(changed) == reason


def test_a_variants_place_in_its_spec_is_not_in_the_key(tmp_path, job):
    moved = dataclasses.replace(job, order=5, spec_path=tmp_path / "renamed.yaml")
    assert isinstance(Cache(tmp_path / "cache").find(moved), Built)


@pytest.mark.parametrize(
    ("file", "cuda"), [("_cutlass_ir.cu12.so", 12), ("dsl.py", 12), ("_cutlass_ir.cu13.so", 13)]
)
def test_other_compiler_bytes_under_the_same_version_miss(
    tmp_path, monkeypatch, job, product, file, cuda
):
    dsl = tmp_path / "cutlass"
    libs = write_files(dsl / "_mlir/_mlir_libs", {"_cutlass_ir.cu12.so": "one", "dsl.py": "one"})
    monkeypatch.setattr(toolchain, "dsl_folder", lambda: dsl)
    before = Cache(tmp_path / "cache")
    before.add(job, product)
    (libs / file).write_text("two")
    after = Cache(tmp_path / "cache")
    assert after.find(job) == "the compiler changed"
    assert after.toolchain.compiler.version == before.toolchain.compiler.version
    assert after.toolchain.cuda == cuda


def test_the_manifest_records_the_compilers_bytes_and_flavour(original):
    (recorded,) = json.loads((original.out / "manifest.json").read_text())["provenance"][
        "toolchains"
    ]
    actual = toolchain.identify(FileHashes(original.cache / "cubinet-hashes.json"))
    assert (recorded["compiler"], recorded["cuda"]) == (actual.compiler._asdict(), actual.cuda)


def test_another_builder_misses(tmp_path, monkeypatch, job):
    copy = shutil.copytree(toolchain._BUILDER, tmp_path / "builder")
    monkeypatch.setattr(toolchain, "_BUILDER", copy)
    assert isinstance(Cache(tmp_path / "cache").find(job), Built)
    (copy / "_lift/host.py").write_text("")
    assert Cache(tmp_path / "cache").find(job) == "the builder changed"
    monkeypatch.undo()
    monkeypatch.setattr(runtime, "__version__", "99")
    assert Cache(tmp_path / "cache").find(job) == "the builder changed"


@pytest.mark.parametrize("package", ["_BUILDER", "_RUNTIME"])
def test_every_module_of_both_packages_is_in_the_key(tmp_path, monkeypatch, package):
    copy = shutil.copytree(getattr(toolchain, package), tmp_path / "package")
    monkeypatch.setattr(toolchain, package, copy)
    monkeypatch.setattr(toolchain, "dsl_folder", lambda: tmp_path / "no compiler")
    seen = {toolchain.identify(FileHashes()).builder}
    modules = [
        path
        for path in copy.rglob("*.py")
        if path.parent != copy / "device" or path.stem == "__init__"
    ]
    for module in modules:
        module.write_text(module.read_text() + "# edited")
        seen.add(toolchain.identify(FileHashes()).builder)
    modules[0].rename(modules[0].with_name("moved.py"))
    seen.add(toolchain.identify(FileHashes()).builder)
    assert len(seen) == len(modules) + 2 > 40


def test_any_damaged_file_in_the_cache_is_a_miss_and_is_repaired(tmp_path, job, product):
    folder = tmp_path / "cache"
    files = [*folder.glob("objects/*"), *folder.glob("variants/*")]
    assert len(files) == 5
    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
        cache = Cache(folder, needs_ptx=True)
        assert isinstance(cache.find(job), str)
        cache.add(job, product)
        assert isinstance(Cache(folder, needs_ptx=True).find(job), Built)
    (folder / "cubinet-hashes.json").write_text("[1")
    assert isinstance(Cache(folder).find(job), Built)


def test_only_and_target_leave_the_rest_in_place(original, project):
    everything = variants_in(project.out)
    (project.specs / "helper.py").write_text("raise SystemError")
    project.write({"plain.yaml": FILES["plain.yaml"] + "where: value == 1"})
    project.run("--target", "sm_80")
    assert variants_in(project.out) == [v for v in everything if "plain[value=2]" not in v]
    project.write({"plain.yaml": spec("plain", "[1]", targets="sm_90a")})
    project.run("--only", "pl*")
    assert variants_in(project.out) == [*everything[:3], "plain[value=1] for sm_90a"]
    project.write(FILES)
    project.run("--only", "plain")
    assert live_files(project.out) == files_in(original.out)
    (project.specs / "helped.yaml").unlink()
    project.run()
    assert list(runtime.load(project.out)) == ["plain"]


def test_one_target_takes_the_others_along_after_an_edit(project):
    def plain():
        return {str(v.target): v.hash for v in runtime.load(project.out)["plain"].variants}

    library = project.root / "site-packages"
    env = {"PYTHONPATH": f"{Path(runtime.__file__).parents[1]}:{library}"}
    text = spec("plain", 1, "e.py:fill", "[sm_80, sm_90a]")
    entry = "import lib, kernel\nfill = kernel.adding(lib.AMOUNT)"
    project.write({"plain.yaml": text, "e.py": entry, "../site-packages/lib.py": "AMOUNT = 1"})
    project.run("--only", "plain", env=env)
    before = plain()
    assert project.build("--target", "sm_80", env=env) == {}
    write_files(library, {"lib.py": "AMOUNT = 2"})
    assert project.build("--target", "sm_80", env=env) == {("plain", 1): "lib.py changed"}
    assert len(plain().items() - before.items()) == 2
    project.write({"plain.yaml": text.replace(", sm_90a", "")})
    assert "plain for sm_90a is dropped" in project.run("--target", "sm_80", env=env).stderr
    assert list(plain()) == ["sm_80"]


def test_a_full_target_stays_full_and_merge_refuses_to_mix_versions(project):
    project.write({"plain.yaml": FILES["plain.yaml"] + "default_build: value == 1"})
    project.run("--target", "sm_80", "--shard", "1/1", "--out", project.root / "shard")
    refused = run_builder("merge", project.root / "shard", "--out", project.out, status=1)
    assert "plain for sm_90a was built from another plain.yaml" in refused.stderr
    assert project.build("--target", "sm_80") == {}
    assert variants_in(project.out)[3:] == [
        *("plain[value=1] for sm_80", "plain[value=1] for sm_90a", "plain[value=2] for sm_90a")
    ]


def test_a_build_repairs_a_damaged_bundle_from_the_cache(original, project):
    next(project.out.glob("cubins/*")).write_bytes(b"")
    next(project.out.glob("index/*")).unlink()
    (project.out / "manifest.json").write_text("{")
    assert project.build() == {}
    assert live_files(project.out) == files_in(original.out)


def test_prune_spares_the_last_bundle_and_any_that_a_server_has_open(project):
    def prune(*flags):
        return json.loads(run_builder("prune", project.out, "--json", *flags).stdout)

    project.write({"../out/README.md": "mine", "../out/cubins/notes.txt": "mine"})
    server = runtime.load(project.out)
    (project.specs / "helped.yaml").unlink()
    for values in ("[1]", "[2]"):
        project.write({"plain.yaml": spec("plain", values)})
        project.run()
    assert prune()["files"] == 0
    assert prune("--keep", 0)["kept_manifests"] == 1
    helped = server["helped"].select(value=3)
    assert helped.explain(raw("i32", 1), device="sm_90").launches
    assert stored_variants(helped)[0].read_cubin().startswith(b"\x7fELF")
    del server, helped
    gc.collect()
    before = files_in(project.out)
    planned = prune("--keep", 0, "--dry-run")
    assert files_in(project.out) == before
    assert prune("--keep", 0) == planned
    project.run("--out", project.root / "clean")
    mine = {"README.md": b"mine", "cubins/notes.txt": b"mine"}
    assert files_in(project.out) == files_in(project.root / "clean") | mine
