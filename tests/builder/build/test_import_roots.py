"""`import_roots` puts folders on a worker's search path, and builds follow what they hold."""

import shutil

import pytest

from tests.support.commands import files_in
from tests.support.projects import Project, live_files, run_here, spec


def with_roots(roots):
    return {"a.yaml": spec(entry="entry:fill", more=f"import_roots: {roots}")}


FILES = {
    **with_roots("[../near, ../far]"),
    "../near/entry.py": "import amount, kernel; fill = kernel.adding(amount.AMOUNT)",
    "../far/amount.py": "AMOUNT = 1",
}


def cubins(project):
    return {name for name in live_files(project.out) if name.startswith("cubins/")}


def test_the_cache_follows_edits_shadows_order_and_a_move(tmp_path):
    project = Project(tmp_path / "first", FILES)
    assert len(project.build()) == 2
    original = cubins(project)
    project = Project(shutil.move(project.root, tmp_path / "moved"), {})
    assert project.build() == {}
    project.write({"../near/amount.py": "AMOUNT = 10"})
    assert len(project.build()) == 2 and not cubins(project) & original
    project.write(with_roots("[../far, ../near]"))
    assert "its import roots changed" in project.build()["fill", 1]
    assert cubins(project) == original
    project.write({"../far/amount.py": "AMOUNT = 20"})
    assert "far/amount.py changed" in project.build()["fill", 1]


def test_shards_merge_only_if_their_roots_held_the_same(tmp_path):
    project = Project(tmp_path, FILES)
    project.run()
    first, second, merged = (tmp_path / name for name in ("first", "second", "merged"))
    project.run("--shard", "1/2", "--out", first)
    project.run("--shard", "2/2", "--out", second)
    assert run_here("merge", first, second, "--out", merged).status == 0
    assert files_in(merged) == files_in(project.out)
    project.write({"../far/amount.py": "AMOUNT = 20"})
    project.run("--shard", "2/2", "--out", second)
    refused = run_here("merge", first, second, "--out", merged)
    assert refused.status and "amount.py" in refused.stderr


@pytest.mark.parametrize(
    ("root", "advice"), [("../nowhere", "There is none at"), ("{}/near", "Write ../near,")]
)
def test_a_root_is_a_folder_relative_to_the_spec(tmp_path, root, advice):
    project = Project(tmp_path, FILES | with_roots(root.format(tmp_path)))
    refused = run_here("check", project.specs)
    assert refused.status and "import_roots" in refused.stderr and advice in refused.stderr
