"""What holds for every format, and the tar archive."""

import json
import os
import re
import shutil
import tarfile
import time

import pytest

import runtime
from builder._pack.sizes import parse_size
from tests.shipping.tools import SPECS, bundle_in, pack, refused, untar
from tests.support.commands import ROOT, files_in, run_builder, run_runtime
from tests.support.serving import run

FORMATS = [("wheel", "dist"), ("oci", "image"), ("oci", "image.tar"), ("tar", "kernels.tar.gz")]


@pytest.fixture(scope="module")
def two_builds(make_once):
    """Nothing is shared: not the specs' folder, its times, the cache or the number of workers."""

    def fill(folder):
        for jobs, name in enumerate(("one", "another place"), 1):
            specs = shutil.copytree(SPECS, folder / name / "specs")
            os.utime(specs / "kernel.py", (jobs * 10**6,) * 2)
            options = ("--only", "scale", "--cache", "cache", "-j", jobs)
            run_builder("build", "specs", *options, cwd=folder / name)

    folder = make_once("twice", fill)
    return folder / "one", folder / "another place"


@pytest.mark.parametrize(("form", "out"), FORMATS)
def test_two_builds_pack_to_the_same_bytes(two_builds, tmp_path, form, out):
    settings = (("a", 0o022, "UTC0"), ("b", 0o077, "JST-9"))
    for build, (name, umask, zone) in zip(two_builds, settings, strict=True):
        arguments = ("pack", "artifacts", "--format", form, "--out", tmp_path / name / out)
        run_builder(*arguments, cwd=build, umask=umask, env={"TZ": zone})
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b") != {}


def test_a_bundle_has_provenance_and_nothing_of_the_machine(two_builds):
    files = files_in(two_builds[0] / "artifacts")
    provenance = json.loads(files["manifest.json"])["provenance"]
    (toolchain,) = provenance["toolchains"]
    assert toolchain["builder"]["version"] == runtime.__version__
    assert re.fullmatch("[0-9a-f]{64}", toolchain["compiler"]["sha256"])
    for name in ("kernel.py", "scale.yaml"):
        digest = run("sha256sum", SPECS / name).stdout.split()[0]
        assert f"{digest} {name}" in provenance["sources"]
    traces = (two_builds[0].parent, ROOT, "site-packages", "/tmp/", time.strftime("%Y-%m-%d"))
    for name, content in files.items():
        assert not [trace for trace in traces if str(trace).encode() in content], name


def test_build_pack_and_inspect_print_one_digest(bundle, tmp_path):
    digest = runtime.load(bundle).digest
    assert digest in run_builder("build", SPECS, "--out", tmp_path / "again").stdout
    assert digest in run_runtime("inspect", bundle).stdout
    for form, out in FORMATS:
        assert (
            digest in run_builder("pack", bundle, "--format", form, "--out", tmp_path / out).stdout
        )


def test_a_pin_refuses_any_other_bundle(bundle, changed_bundle):
    digest = runtime.load(bundle).digest
    assert runtime.load(bundle, digest=digest).digest == digest
    with pytest.raises(runtime.BundleError, match=f"expected the digest {digest}, found sha256:"):
        runtime.load(changed_bundle, digest=digest)
    with pytest.raises(runtime.BundleError, match="not the pinned one"):
        runtime.load(bundle, digest="")


@pytest.mark.parametrize(
    ("name", "magic"),
    [
        ("k.tar", b"cubins/"),
        ("k.tgz", b"\x1f\x8b"),
        ("k.tar.xz", b"\xfd7zXZ"),
        ("k.tar.bz2", b"BZh"),
    ],
)
def test_tar_unpacks_to_the_bundle(bundle, tmp_path, name, magic):
    archive = tmp_path / name
    assert pack(bundle, "tar", archive)["bytes"] == archive.stat().st_size
    assert archive.read_bytes().startswith(magic)
    assert bundle_in(untar(archive, tmp_path / "out")) == files_in(bundle)
    with tarfile.open(archive) as opened:
        assert {(m.mode, m.uid, m.uname) for m in opened} == {(0o644, 0, ""), (0o755, 0, "")}
        assert opened.getnames()[-1] == "manifest.json"


def test_tar_into_a_folder_is_named_for_you(bundle, tmp_path):
    assert pack(bundle, "tar", f"{tmp_path}/new/", "--name", "k")["path"] == f"{tmp_path}/new/k.tar"
    assert pack(bundle, "tar", tmp_path)["path"] == f"{tmp_path}/cubinet_bundle.tar"


def test_strays_are_not_packed(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "cubins" / f"{'0' * 64}.cubin").write_text("of an earlier build")
    (copy / "notes.txt").write_text("private")
    pack(copy, "tar", tmp_path / "all.tar")
    assert bundle_in(untar(tmp_path / "all.tar", tmp_path / "all")) == files_in(bundle)


@pytest.mark.parametrize(("form", "out"), FORMATS)
def test_a_failed_pack_leaves_the_last_one(bundle, tmp_path, form, out):
    damaged = shutil.copytree(bundle, tmp_path / "damaged")
    cubin = max((damaged / "cubins").iterdir())
    cubin.write_bytes(cubin.read_bytes()[:-1])
    pack(bundle, form, tmp_path / "out" / out)
    before = files_in(tmp_path / "out"), sorted(tmp_path.rglob("*"))
    assert f"{cubin} is damaged" in refused(damaged, form, tmp_path / "out" / out, status=1)
    assert (files_in(tmp_path / "out"), sorted(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(("form", "out"), FORMATS[1:])
def test_a_pack_replaces_an_earlier_one(bundle, changed_bundle, tmp_path, form, out):
    pack(bundle, form, tmp_path / "a" / out)
    pack(changed_bundle, form, tmp_path / "a" / out)
    pack(changed_bundle, form, tmp_path / "b" / out)
    assert files_in(tmp_path / "a") == files_in(tmp_path / "b")


@pytest.mark.parametrize(
    ("form", "out"),
    [
        ("tar", "notes.txt"),
        ("tar", "theirs.tar"),
        ("tar", "notes.txt/k.tar"),
        ("oci", "."),
        ("oci", "notes.txt"),
        ("oci", "theirs.tar"),
        ("wheel", "notes.txt"),
        ("wheel", "theirs-1-py3-none-any.whl"),
    ],
)
def test_the_users_files_are_never_replaced(bundle, tmp_path, form, out):
    for name in ("notes.txt", "theirs-1-py3-none-any.whl"):
        (tmp_path / name).write_text("mine")
    with tarfile.open(tmp_path / "theirs.tar", "w") as archive:
        archive.add(tmp_path / "notes.txt", "manifest.json")
    before = files_in(tmp_path)
    assert "--out" in refused(bundle, form, tmp_path / out)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize(("form", "out"), FORMATS)
def test_max_size_fails_and_names_the_largest(bundle, tmp_path, form, out):
    size = pack(bundle, form, tmp_path / "first" / out)["bytes"]
    assert pack(bundle, form, tmp_path / "first" / out, "--max-size", size)["bytes"] == size
    error = refused(bundle, form, tmp_path / "second" / out, "--max-size", size - 1, status=1)
    assert f"expected at most {size - 1} bytes, got {size}" in error
    assert re.search(r"largest kernels.*\n.* kB  \w+ for sm_\d+", error)
    assert re.search(r"largest variants.*\n.* kB  \w+\[", error)
    assert os.listdir(tmp_path) == ["first"]


def test_sizes_have_decimal_and_binary_units():
    texts = ("5000", "1.5k", "100MB", "2 GiB", "1ki")
    assert list(map(parse_size, texts)) == [5000, 1500, 10**8, 2 << 30, 1024]


@pytest.mark.parametrize(
    ("form", "out", "options", "message"),
    [
        ("tar", "k.tar", ["--only", "scael"], "Did you mean 'scale'"),
        ("tar", "k.tar", ["--target", "sm_90"], "expected one of sm_80, sm_90a, sm_100, sm_100a"),
        ("tar", "k.tar", ["--only", "shift", "--target", "sm_80"], "one of sm_100, sm_100a"),
        ("tar", "k.tar", ["--max-size", "lots"], "such as 5000, 100MB or 2GiB"),
        ("tar", "k.tar", ["--max-size", "0"], "such as 5000"),
        ("tar", "k.tar", ["--version", "1"], "for wheels and images"),
        ("tar", "k.tar.zst", [], "got .zst"),
        ("oci", "image", ["--version", "1+x"], "expected an image tag"),
        ("oci", "image", ["--arch", "x86"], "amd64 or arm64"),
        ("wheel", "dist", ["--arch", "arm64"], "--arch is for --format oci"),
        ("wheel", "dist", ["--name", "../up"], "letters and digits"),
        ("wheel", "dist", ["--name", "Cubinet"], "would replace the package"),
        ("wheel", "dist", ["--version", "new"], "such as 1.4.0"),
        ("wheel", "k.whl", [], "pip would refuse"),
        ("wheel", "k-1-cp311-abi3-linux_x86_64.whl", [], "NAME-VERSION-py3-none-any.whl"),
        ("wheel", "k-1-py3-none-any.whl", ["--name", "other"], "other-1-py3-none-any.whl"),
        ("wheel", "k-1-py3-none-any.whl", ["--target", "sm_80"], "k_sm_80-1-py3-none-any.whl"),
    ],
)
def test_wrong_usage_writes_nothing(bundle, tmp_path, form, out, options, message):
    assert message in refused(bundle, form, tmp_path / out, *options)
    assert not os.listdir(tmp_path)


def test_a_folder_with_no_bundle_is_named(tmp_path):
    error = refused(tmp_path, "tar", tmp_path / "k.tar", status=1)
    assert f"Cannot open a bundle at {tmp_path}" in error


def test_one_shard_of_a_build_is_not_shipped(tmp_path):
    run_builder("build", SPECS / "shift.yaml", "--shard", "1/2", "--out", tmp_path / "shard")
    assert "cubinet merge" in refused(tmp_path / "shard", "tar", tmp_path / "k.tar", status=1)
