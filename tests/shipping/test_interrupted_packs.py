"""A pack cleans up after one that was killed, and after nothing else."""

import signal
import tarfile
import zipfile

import pytest

from builder._pack.files import TIMESTAMP
from builder._pack.output import staging
from runtime._formats.store import content_hash
from tests.support.commands import ROOT, files_in, run_script
from tests.support.projects import run_here

STORED = ROOT / "tests/data/format-1/bundle"
KILLED = """
import itertools, os, runpy, signal, sys
name, healthy = sys.argv.pop(1), int(sys.argv.pop(1))
real, calls = getattr(os, name), itertools.count()
def call(*args):
    return os.kill(os.getpid(), signal.SIGKILL) if next(calls) == healthy else real(*args)
setattr(os, name, call)
runpy.run_module("builder", run_name="__main__")
"""


def packing(form, out):
    return ("pack", STORED, "--format", form, "--out", out)


@pytest.mark.parametrize(
    ("form", "out", "call", "healthy"),
    [
        ("oci", ".", "fsync", 0),
        ("oci", ".", "replace", 14),
        ("oci", "a/b", "fsync", 0),
        ("tar", "k.tar", "fsync", 0),
        ("wheel", "dist", "fsync", 0),
    ],
)
def test_the_next_pack_removes_what_a_killed_one_left(tmp_path, form, out, call, healthy):
    (killed := tmp_path / "killed").mkdir()
    run_script(KILLED, call, healthy, *packing(form, killed / out), status=-signal.SIGKILL)
    assert list(killed.glob(".*"))
    assert call != "replace" or list(killed.glob("blobs/*/*"))
    (killed / out).parent.mkdir(exist_ok=True)
    for folder in (killed, tmp_path / "clean"):
        assert run_here(*packing(form, folder / out)).status == 0
    assert not list(killed.glob(".*"))
    assert files_in(killed) == files_in(tmp_path / "clean")


def test_a_running_pack_and_the_users_hidden_folders_are_left(tmp_path):
    (tmp_path / ".download.partial").mkdir()
    with staging(tmp_path / "slow.tar") as staged:
        staged.write_text("half")
        assert run_here(*packing("tar", tmp_path / "k.tar")).status == 0
        assert staged.read_text() == "half"
    assert [path.name for path in tmp_path.glob(".*")] == [".download.partial"]


def test_files_that_only_look_like_a_pack_are_refused(tmp_path):
    assert run_here(*packing("oci", tmp_path / "image")).status == 0
    (tmp_path / "image/blobs/sha256" / content_hash(b"{}")).write_text("{}")
    with tarfile.open(tmp_path / "k.tar", "w") as archive:
        member = tarfile.TarInfo("manifest.json")
        member.mtime = TIMESTAMP
        archive.addfile(member)
    with zipfile.ZipFile(tmp_path / "k-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("k.cubinet/manifest.json", "in a wheel of the user's")
    before = files_in(tmp_path)
    for form, out in (("oci", "image"), ("tar", "k.tar"), ("wheel", "k-1-py3-none-any.whl")):
        assert "left as it is" in run_here(*packing(form, tmp_path / out)).stderr
    assert files_in(tmp_path) == before
