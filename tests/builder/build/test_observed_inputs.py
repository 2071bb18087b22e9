"""Builds of kernels that look at their surroundings."""

import os
import random

import pytest

import runtime
from builder._errors import SpecError
from tests.support.commands import ROOT, write_files
from tests.support.projects import Project, expand_text, run_here, spec, wait_at_gate

SURVEYOR = """
    import importlib.resources, os, pathlib, zlib
    import kernel, knob
    try:
        from optional import AMOUNT
    except ImportError:
        AMOUNT = None

    here = pathlib.Path(__file__).parent
    seen = [
        AMOUNT,
        knob.AMOUNT,
        (here / "flag").exists(),
        sorted(path.name for path in here.glob("configs/*")),
        (here.parent / "sized").stat().st_size,
        (here.parent / "link").resolve().name,
        (importlib.resources.files("lib") / "data").read_text(),
    ]
    (here / "generated.py").write_text(f"AMOUNT = {zlib.crc32(repr(seen).encode()) >> 2}")
    import generated

    def make(value):
        late = int((here / "late").read_text()) if value == 2 else 0
        return kernel.adding(generated.AMOUNT + late)
"""
OPTIONAL_FILES = ("specs/flag", "specs/configs/a", "specs/knob.py", "site-packages/optional.py")
FILES = ("sized", "specs/late", "site-packages/lib/data", "site-packages/knob.py", "specs/unused")


def edit(root, chance):
    name = chance.choice([*OPTIONAL_FILES, *FILES, "link"])
    path, number = root / name, 10 ** chance.randrange(6)
    if name == "link":
        path.unlink()
        path.symlink_to(str(number))
    elif name in OPTIONAL_FILES and path.exists():
        path.unlink()
    else:
        write_files(root, {name: "AMOUNT = " * name.endswith(".py") + str(number)})
    return name


def test_after_random_edits_and_moves_an_incremental_build_equals_a_clean_one(tmp_path):
    text = spec(entry="surveyor.py:make", more="init: {value: value}")
    project = Project(tmp_path / "start", {"a.yaml": text, "surveyor.py": SURVEYOR})
    write_files(project.root, dict.fromkeys(FILES, "1"))
    write_files(project.root / "site-packages", {"knob.py": "AMOUNT = 0", "lib/__init__.py": ""})
    (project.root / "link").symlink_to("0")

    def build(*flags):
        return project.build(*flags, env={"PYTHONPATH": f"{ROOT}:{project.root}/site-packages"})

    chance, digests = random.Random(1), set()
    build()
    for step in range(6):
        project = Project(project.root.rename(tmp_path / f"moved-{step}"), {})
        assert build() == {}
        edited, clean = edit(project.root, chance), tmp_path / f"clean-{step}"
        build()
        build("--cache", f"{clean}-cache", "--out", clean)
        digests.add(digest := runtime.load(clean).digest)
        assert runtime.load(project.out).digest == digest, edited
    assert len(digests) > 3


def test_a_child_process_is_cached_only_with_declared_inputs(tmp_path):
    entry = """
        import pathlib, subprocess, kernel
        table = pathlib.Path(__file__).with_name("tables") / "a"
        fill = kernel.adding(int(subprocess.check_output(["cat", table])))
    """
    text = spec(values=1, entry="e.py:fill")
    project = Project(tmp_path, {"a.yaml": text, "e.py": entry, "tables/a": "1"})
    assert "not cached (1 variant), since it starts a child process" in project.run().stderr
    assert "under `inputs`" in project.build()["fill", 1]
    project.write({"a.yaml": text + "inputs: tables"})
    assert "not cached" not in project.run().stderr
    assert project.build() == {}
    project.write({"tables/a": "2", "tables/b": ""})
    assert project.build() == {("fill", 1): "tables/a changed, what tables matches changed"}


def test_a_variable_counts_when_the_spec_itself_calls_for_it(tmp_path):
    more = (
        "init: {amount: {call: 'builtins:len', args: [{call: 'os:getenv', args: [{text: USER}]}]}}"
    )
    project = Project(tmp_path, {"a.yaml": spec(values=1, entry="kernel.py:adding", more=more)})
    project.run(env={"USER": "a"})
    assert project.build(env={"USER": "a", "HOME": tmp_path}) == {}
    assert project.build(env={"USER": "bc"}) == {("fill", 1): "$USER changed"}


def test_a_declared_input_must_name_something(tmp_path):
    with pytest.raises(SpecError, match=r"inputs.*'tabels/\*' names nothing"):
        expand_text(tmp_path, spec(more="inputs: [kernel.py, tabels/*]"))


def test_a_file_that_is_replaced_while_it_is_in_use_fails_the_build(tmp_path):
    (gate := tmp_path / "gate").touch()
    entry = f"""
        import os, pathlib, time
        from kernel import fill
        pathlib.Path("{gate}.tmp").write_text(str(os.getpid()))
        os.rename("{gate}.tmp", "{gate}.pid")
        while os.path.exists("{gate}"):
            time.sleep(0.05)
    """
    project = Project(tmp_path, {"a.yaml": spec(values=1, entry="e.py:fill"), "e.py": entry})
    write_files(tmp_path, {"older.py": "from kernel import fill"})
    with project.started() as build:
        wait_at_gate(gate)
        os.replace(tmp_path / "older.py", project.specs / "e.py")
        gate.unlink()
        assert "e.py changed during the build" in build.stderr.read()
    assert project.build() == {("fill", 1): "it is not in the cache"}


def test_postponed_annotations_and_an_odd_tmpdir(tmp_path):
    entry = """
        from __future__ import annotations
        import typing
        from cutlass import cute
        from kernel import put
        if typing.TYPE_CHECKING:
            import nowhere
            from cutlass import Constexpr

        @cute.jit
        def fill(out: cute.Tensor, value: Constexpr, stream):
            assert type(value) is int
            put(out, value).launch(grid=1, block=1, stream=stream)

        @cute.jit
        def lost(out: nowhere.Tensor, value, stream):
            pass
    """
    texts = {f"{name}.yaml": spec(name, 1, f"e.py:{name}") for name in ("fill", "lost")}
    project = Project(tmp_path, {"e.py": entry, **texts})
    (odd := tmp_path / "o'brien \"{a,b}\\").mkdir()
    stderr = project.run(status=1, env={"TMPDIR": odd}).stderr
    assert "an annotation of lost names 'nowhere'" in stderr
    assert project.build("--only", "fill") == {}


def test_an_unusable_home_points_to_the_cache_option(tmp_path, monkeypatch):
    project = Project(tmp_path, {"a.yaml": spec()})
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("CUBINET_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    status, _, stderr = run_here("build", project.specs, "--out", project.out)
    assert status == 1
    assert "/dev/null/.cache/cubinet: Not a directory" in stderr
    assert "--cache" in stderr


HEAD = "import os, pathlib, subprocess, kernel\nhere = pathlib.Path(__file__).parent\n"
TWO_TARGETS = spec(values=1, entry="e.py:fill", targets="[sm_80, sm_90a]")


def test_a_module_that_is_written_only_if_it_changed_builds_after_an_edit(tmp_path):
    entry = HEAD + (
        "text, made = (here / 'template').read_text(), here / 'made.py'\n"
        "if not made.exists() or made.read_text() != text:\n    made.write_text(text)\n"
        "import made\nfill = kernel.adding(made.AMOUNT)\n"
    )
    project, hashes = Project(tmp_path, {"a.yaml": TWO_TARGETS, "e.py": entry}), set()
    for amount in (1, 2):
        project.write({"template": f"AMOUNT = {amount}"})
        project.run()
        hashes.update(variant.hash for variant in runtime.load(project.out)["fill"].variants)
    assert len(hashes) == 4


def test_a_child_may_write_beside_the_spec_only_what_all_variants_share(tmp_path):
    entry = HEAD + (
        "def make(value):\n"
        "    subprocess.run(f'echo {value} > table', shell=True, cwd=here)\n"
        "    return kernel.adding(int((here / 'table').read_text()))\n"
    )
    text = spec(values="[1, 2, 3]", entry="e.py:make", more="inputs: []\n")
    project = Project(tmp_path, {"a.yaml": text + "init: {value: 5}", "e.py": entry})
    assert "not cached" not in project.run().stderr
    assert project.build() == {}
    project.write({"a.yaml": text + "init: {value: value}"})
    outcome = run_here(*project.arguments())
    assert outcome.status == 1 and "write to a temporary folder" in outcome.stderr


FLAGS = {
    "kind": "seen = (here / 'flag.py').exists()",
    "list": "seen = 'flag.py' in os.listdir(here)",
    "import": "try:\n    import flag as seen\nexcept ImportError:\n    seen = None",
    "file": "try:\n    seen = open(here / 'flag.py')\nexcept OSError:\n    seen = None",
}


@pytest.mark.parametrize("kind", FLAGS)
def test_merge_refuses_targets_from_before_and_after_a_file_appeared(tmp_path, kind):
    entry = f"{HEAD}{FLAGS[kind]}\nfill = kernel.adding(int(bool(seen)))\n"
    project = Project(tmp_path, {"a.yaml": TWO_TARGETS, "e.py": entry})
    first, second, target = (tmp_path / name for name in ("first", "second", "target"))
    project.run()
    project.run("--shard", "1/2", "--out", first)
    project.write({"flag.py": ""})
    project.run("--shard", "2/2", "--out", second)
    project.run("--shard", "1/1", "--target", "sm_90a", "--out", target)
    assert "does not belong" in run_here("merge", first, second, "--out", project.out).stderr
    assert "targets together" in run_here("merge", target, "--out", project.out).stderr


def test_a_file_that_appears_between_two_workers_fails_the_build(tmp_path):
    entry = HEAD + (
        "fill = kernel.adding(int((here / 'flag').exists()))\n"
        "subprocess.run(['touch', here / 'flag'])\n"
    )
    project = Project(tmp_path, {"a.yaml": TWO_TARGETS, "e.py": entry})
    assert "flag (kind) changed during the build" in run_here(*project.arguments()).stderr
    assert not (project.out / "manifest.json").exists()
