"""Bundles as OCI images, through skopeo, a real registry and umoci."""

import dataclasses
import json
import tarfile

import pytest

import runtime
from builder._bundle.contents import Contents, read_contents
from builder._bundle.publish import publish
from tests.shipping.tools import bundle_in, pack, refused, tool, vectors, with_table
from tests.support.commands import files_in, run_runtime
from tests.support.serving import run


def skopeo(*arguments):
    return run(tool("skopeo"), *arguments).stdout


def unpack(image, folder):
    run(tool("umoci"), "unpack", "--rootless", "--image", image, folder)
    return folder / "rootfs"


def blob(layout, descriptor):
    return layout / "blobs/sha256" / descriptor["digest"].removeprefix("sha256:")


def layers(layout):
    (image,) = json.loads((layout / "index.json").read_text())["manifests"]
    return json.loads(blob(layout, image).read_text())["layers"]


def test_it_survives_a_registry(bundle, registry, tmp_path):
    wins = [("scale", "sm_80", {"dtype": "f32", "threads": 128}, 1)]
    tuned = with_table(bundle, tmp_path / "tuned", wins)
    report = pack(tuned, "oci", tmp_path / "image", "--version", "1.4")
    remote = f"docker://{registry}/kernels"
    skopeo("copy", "--dest-tls-verify=false", f"oci:{tmp_path}/image:1.4", f"{remote}:1.4")
    pinned = f"{remote}@{report['image_digest']}"
    labels = json.loads(skopeo("inspect", "--tls-verify=false", pinned))["Labels"]
    skopeo("copy", "--src-tls-verify=false", pinned, f"oci:{tmp_path}/pulled:x")
    folder = unpack(f"{tmp_path}/pulled:x", tmp_path / "unpacked")
    assert bundle_in(folder) == files_in(tuned)
    run_runtime("verify", folder)
    loaded = runtime.load(folder, digest=labels["cubinet.bundle.digest"])
    assert loaded["scale"].explain(*vectors("f32", 8), device="sm_90").launches


def test_umoci_unpacks_it_as_it_is_written(bundle, tmp_path):
    pack(bundle, "oci", tmp_path / "image")
    folder = unpack(f"{tmp_path}/image:latest", tmp_path / "unpacked")
    assert bundle_in(folder) == files_in(bundle)
    for path in folder.rglob("*"):
        assert path.stat().st_mode & 0o7777 == (0o755 if path.is_dir() else 0o644)


def test_two_architectures_share_their_layers(bundle, registry, tmp_path):
    report = pack(bundle, "oci", tmp_path / "image.tar", "--arch", "amd64,arm64")
    remote = f"docker://{registry}/kernels"
    skopeo("copy", "--all", "--dest-tls-verify=false", f"oci-archive:{report['path']}", remote)
    for cpu in ("amd64", "arm64"):
        source, out = f"{remote}@{report['image_digest']}", f"oci:{tmp_path}/{cpu}:x"
        skopeo("--override-arch", cpu, "copy", "--src-tls-verify=false", source, out)
        assert json.loads(skopeo("inspect", out))["Architecture"] == cpu
    assert layers(tmp_path / "amd64") == layers(tmp_path / "arm64")
    assert bundle_in(unpack(f"{tmp_path}/arm64:x", tmp_path / "unpacked")) == files_in(bundle)


def test_changing_one_kernel_changes_one_layer_and_the_manifests(bundle, changed_bundle, tmp_path):
    pack(bundle, "oci", tmp_path / "old")
    pack(changed_bundle, "oci", tmp_path / "new")
    pairs = zip(layers(tmp_path / "old"), layers(tmp_path / "new"), strict=True)
    names = [*runtime.load(bundle), "manifest"]
    changed = [name for name, (old, new) in zip(names, pairs, strict=True) if old != new]
    assert changed == ["shift", "manifest"]
    with tarfile.open(blob(tmp_path / "new", layers(tmp_path / "new")[-1])) as last:
        assert last.getnames() == ["sbom.cdx.json", "manifest.json"]


def test_many_kernels_stay_within_dockers_layer_limit(bundle, tmp_path):
    part = read_contents(bundle).parts[0]
    parts = [
        dataclasses.replace(
            part, kernel=f"k{n}", interface=part.interface._replace(spec=f"{n}.yaml")
        )
        for n in range(200)
    ]
    for name, chosen in (("old", parts[1:]), ("new", parts)):
        publish(tmp_path / name, lambda chosen=chosen: Contents(chosen))
        pack(tmp_path / name, "oci", tmp_path / f"{name}-image")
    old, new = layers(tmp_path / "old-image"), layers(tmp_path / "new-image")
    assert len(new) <= 101
    assert sum(layer not in old for layer in new) == 2
    unpacked = unpack(f"{tmp_path}/new-image:latest", tmp_path / "unpacked")
    assert bundle_in(unpacked) == files_in(tmp_path / "new")


@pytest.mark.parametrize("addition", ["tag", "file"])
def test_a_layout_that_the_user_added_to_is_kept(bundle, tmp_path, addition):
    pack(bundle, "oci", tmp_path)
    if addition == "tag":
        run(tool("umoci"), "tag", "--image", f"{tmp_path}:latest", "stable")
    else:
        (tmp_path / "README").write_text("mine")
    before = files_in(tmp_path)
    assert "is left as it is" in refused(bundle, "oci", tmp_path)
    assert files_in(tmp_path) == before
