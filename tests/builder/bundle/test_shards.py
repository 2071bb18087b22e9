"""`--shard` and `merge` give a local build's bytes, or an error."""

import dataclasses
import json
import shutil

import pytest

import runtime
from builder._bundle.contents import Contents, parts_of
from builder._bundle.publish import publish
from runtime._formats.store import open_store
from tests.support.commands import files_in, run_builder
from tests.support.projects import Project, live_files, run_here, spec

FILES = {
    "a.yaml": spec("many", [*range(20)], "entry.py:make", more="init: {value: value}"),
    "b.yaml": spec("few", 1, targets="[sm_80, sm_90a]"),
    "entry.py": """
        from kernel import fill

        def make(value):
            if value == 19:
                import rare
            return fill
    """,
    "rare.py": "",
}


def shards_of(project, count, *flags, name="shard"):
    folders = [project.root / f"{name}-{number}-of-{count}" for number in range(1, count + 1)]
    for number, folder in enumerate(folders, 1):
        arguments = project.arguments("--shard", f"{number}/{count}", "--out", folder, *flags)
        assert run_here(*arguments).status == 0
    return folders


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("shards"), FILES)
    project.run()
    return project


@pytest.fixture
def project(original, tmp_path):
    shutil.copytree(original.root, tmp_path / "project")
    return Project(tmp_path / "project", {})


def test_shards_built_apart_merge_into_a_local_builds_bytes(original, tmp_path):
    machines = [Project(tmp_path / f"machine {n}", FILES) for n in (1, 2)]
    for number, machine in enumerate(machines, 1):
        assert "11 to compile" in machine.run("--shard", f"{number}/2").stderr
    out = tmp_path / "merged"
    result = run_builder("merge", machines[1].out, machines[0].out, "--out", out, "--json")
    assert files_in(out) == files_in(original.out)
    assert json.loads(result.stdout) == {
        "digest": runtime.load(out).digest,
        "shards": 2,
        "variants": 22,
    }


@pytest.mark.parametrize(("count", "flags"), [(1, []), (3, []), (5, ["--only", "few"])])
def test_any_count_works_even_with_empty_shards(project, count, flags):
    merged, local = project.root / "merged", project.root / "local"
    assert run_here("merge", *shards_of(project, count, *flags), "--out", merged).status == 0
    project.run("--out", local, *flags)
    assert files_in(merged) == files_in(local)


@pytest.mark.parametrize("flags", [["--only", "few"], ["--target", "sm_80"]])
def test_merging_a_subset_leaves_the_rest_in_place_as_its_build_would(original, project, flags):
    assert run_here("merge", *shards_of(project, 2, *flags), "--out", project.out).status == 0
    assert live_files(project.out) == files_in(original.out)


def refusal(project, *folders):
    before = files_in(project.out)
    status, _, stderr = run_here("merge", *folders, "--out", project.out)
    assert status == 1
    assert runtime.load(project.out).digest and before.items() <= files_in(project.out).items()
    return stderr


def test_a_missing_repeated_or_foreign_shard_is_refused(project):
    one, two, three = shards_of(project, 3)
    assert "missing: 2/3" in refusal(project, one, three)
    assert "1/3 is given twice" in refusal(project, one, one, three)
    assert "one of 2, not of 3" in refusal(project, one, shards_of(project, 2)[1], three)
    assert "found a whole bundle" in refusal(project, one, two, three, project.out)
    assert "Cannot open a bundle" in refusal(project, one, two, project.root / "lost")
    subset = shards_of(project, 3, "--only", "many", name="subset")
    assert "--only or --target differ" in refusal(project, one, subset[1], three)
    assert "missing: 5/5" in refusal(project, *shards_of(project, 5, "--only", "few")[:4])
    project.write({"b.yaml": spec("few", 1, targets="[sm_90a, sm_80]")})
    assert "their specs" in refusal(project, one, two, shards_of(project, 3, name="edited")[2])


def test_a_shard_from_other_sources_is_refused(project):
    first, _ = shards_of(project, 2, "--only", "few")
    project.write({"kernel.py": (project.specs / "kernel.py").read_text() + "# edited\n"})
    second = project.root / "edited"
    project.run("--only", "few", "--shard", "2/2", "--out", second)
    assert "kernel.py of few differs" in refusal(project, first, second)


def rewrite(folder, change_part=lambda part: part, **changes):
    store = open_store(folder)
    parts = [change_part(p) for kernel in store.manifest.kernels for p in parts_of(store, kernel)]
    publish(folder, lambda: Contents(parts, shard=store.manifest.provenance["shard"] | changes))


def test_a_shard_from_another_compiler_or_library_or_with_variants_lost_is_refused(project):
    one, two = shards_of(project, 2)
    rewrite(two, lambda part: dataclasses.replace(part, entries=part.entries[:1]))
    assert "Expected 22 variants in these shards, found 13" in refusal(project, one, two)
    rewrite(one, libraries={"quack/gemm.py": "1" * 64})
    rewrite(two, libraries={"quack/gemm.py": "2" * 64})
    assert "quack/gemm.py differs" in refusal(project, one, two)
    rewrite(two, toolchain="CuTe DSL 0.1")
    assert "CuTe DSL 0.1 is not" in refusal(project, one, two)
    rewrite(two, number="second")
    assert "is damaged" in refusal(project, one, two)


def test_a_shard_records_the_installed_files_that_it_imported(tmp_path):
    files = {
        "a.yaml": spec(values=1, entry="e.py:fill"),
        "e.py": "import yaml\nfrom kernel import *",
    }
    project = Project(tmp_path, files)
    project.run("--shard", "1/1")
    libraries = open_store(project.out).manifest.provenance["shard"]["libraries"]
    assert "yaml/__init__.py" in libraries
    assert "./e.py" not in libraries


def test_a_damaged_shard_publishes_nothing(project):
    one, two = shards_of(project, 2)
    next(two.glob("cubins/*")).write_bytes(b"cut")
    status, _, stderr = run_here("merge", one, two, "--out", project.root / "merged")
    assert (status, "is damaged" in stderr) == (1, True)
    assert not (project.root / "merged/manifest.json").exists()


def test_a_shard_and_a_whole_bundle_are_never_taken_for_each_other(project):
    assert "holds a whole bundle" in project.run("--shard", "1/2", status=2).stderr
    one, _ = shards_of(project, 2)
    assert "found one shard" in project.run("--only", "few", "--out", one, status=1).stderr
