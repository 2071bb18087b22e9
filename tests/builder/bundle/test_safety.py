"""Publishing and pruning keep the user's files and a server's, and publish only what opens."""

import errno
import gc
import json
import os
import shutil
from dataclasses import replace

import pytest

import runtime
from builder._bundle.contents import Contents, TableFiles, read_contents
from builder._bundle.prune import prune
from builder._bundle.publish import publish
from builder._errors import BuildError
from runtime._errors import UsageError
from runtime._formats.store import content_hash
from tests.support.commands import ROOT, files_in
from tests.support.projects import live_files, run_here
from tests.support.stored import stored_variants

STORED = ROOT / "tests/data/format-1/bundle"


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(STORED, tmp_path / "out")


def one_part(index=0):
    return Contents([read_contents(STORED).parts[index]])


def is_whole(bundle):
    variants = [variant for kernel in bundle.values() for variant in stored_variants(kernel)]
    return bool(variants) and all(v.plan and v.read_cubin() for v in variants)


@pytest.mark.parametrize(
    "theirs",
    [
        '{"files": []}',
        '{"format": 1, "kernels": {}}',
        json.dumps({"checksum": "a" * 63, "format": 1}, indent=1),
        "// mine",
    ],
)
def test_another_tools_manifest_is_refused_even_amid_our_files(out, theirs):
    (out / "manifest.json").write_text(theirs)
    before = files_in(out)
    with pytest.raises(UsageError, match="is not a bundle's"):
        publish(out, one_part)
    assert files_in(out) == before


def test_a_dangling_link_is_the_users(tmp_path):
    for name in ("manifest.json", "kernel.py"):
        (tmp_path / name).symlink_to("elsewhere")
    with pytest.raises(UsageError):
        publish(tmp_path, one_part)
    assert run_here("init", tmp_path).status == 2
    assert [path.is_symlink() for path in tmp_path.iterdir()] == [True, True]


def test_prune_cleans_a_stored_bundle_and_keeps_files_that_only_look_like_ours(out, tmp_path):
    cubin, data = next(out.glob("cubins/*")).read_bytes() + b"\0", b'{"entries": []}'
    mine = {f"cubins/{content_hash(cubin)}.cubin": cubin, f"cubins/{'0' * 64}.cubin": cubin}
    mine |= {f"{name}/{content_hash(data)}.json": data for name in ("index", "plans", "tuning")}
    mine["previous/1.json"] = b'{"format": 1, "kernels": {}}'
    for name, content in mine.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)
    publish(out, one_part)
    publish(tmp_path / "clean", one_part)
    assert live_files(out) == files_in(tmp_path / "clean") | mine


def test_prune_removes_what_a_build_wrote_before_it_died(tmp_path, monkeypatch):
    publish(tmp_path, one_part)
    before, rename = files_in(tmp_path), os.replace

    def die_after_a_new_cubin(*paths):
        if any(
            name.startswith("cubins/") and name[7] != "." and name not in before
            for name in files_in(tmp_path)
        ):
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(os, "replace", die_after_a_new_cubin)
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path, lambda: read_contents(STORED))
    assert live_files(tmp_path) == before


def test_a_server_keeps_its_files_with_no_hard_links(out, monkeypatch):
    def link(*paths):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", link)
    server = runtime.load(out)
    for index in (0, -1):
        publish(out, lambda index=index: one_part(index))
    gc.collect()
    assert prune(out, 0).kept_manifests == 1
    assert is_whole(server)
    del server
    gc.collect()
    assert prune(out, 0).kept_manifests == 0


def test_a_server_keeps_its_files_when_a_link_turns_or_its_folder_is_renamed(out, tmp_path):
    (link := tmp_path / "current").symlink_to(out)
    linked, renamed = runtime.load(link / "manifest.json"), runtime.load(out)
    publish(tmp_path / "next", one_part)
    link.unlink()
    link.symlink_to("next")
    assert is_whole(linked)
    out.rename(tmp_path / "old")
    (tmp_path / "next").rename(out)
    assert is_whole(renamed)


def with_source(name):
    (part,) = one_part().parts
    return Contents([replace(part, provenance=part.provenance._replace(sources={name: "0" * 64}))])


@pytest.mark.parametrize(
    "name", ["正規化\u3000新.py", "a\xa0b.py", "می\u200cشود.py", "\U0001fae9.py"]
)
def test_a_source_may_be_named_in_any_script(tmp_path, name):
    publish(tmp_path, lambda: with_source(name))
    assert is_whole(runtime.load(tmp_path))


def test_what_the_runtime_cannot_open_is_not_published(out):
    (part,) = one_part().parts
    junk = b"{}"
    entries = (part.entries[0]._replace(plan=content_hash(junk)),)
    table = TableFiles(content_hash(junk), {f"tuning/{content_hash(junk)}.json": lambda: junk})
    before = files_in(out)
    for contents, words in (
        (with_source("a\nb.py"), r"sources.a\nb.py: expected a line of text"),
        (Contents([replace(part, entries=entries, read=lambda *_: junk)]), part.kernel),
        (Contents([part], tuning=table), "the tuning table"),
    ):
        with pytest.raises(BuildError, match="The runtime could not open") as error:
            publish(out, lambda contents=contents: contents)
        assert words in str(error.value)
        assert files_in(out) == before


def test_a_server_keeps_its_files_after_a_deployment_by_copy(out, tmp_path):
    server = runtime.load(out)
    publish(tmp_path / "new", one_part)
    (out / "manifest.json").unlink()
    shutil.copytree(tmp_path / "new", out, dirs_exist_ok=True)
    with pytest.raises(BuildError, match="whose manifest is gone"):
        prune(out, 0)
    assert is_whole(server)
    server = runtime.load(out)
    assert live_files(out) == files_in(tmp_path / "new")
    assert is_whole(server)
