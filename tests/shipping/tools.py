"""What the tests of shipping share."""

import importlib.util
import json
import os
import shutil
import sysconfig
import tarfile
from pathlib import Path

import pytest

import runtime
from builder._bundle.contents import Contents, TableFiles, read_contents
from builder._bundle.publish import publish
from builder._pack.sbom import SBOM
from runtime._formats.store import content_hash, file_name
from tests.support.commands import ROOT, files_in, run_builder

SPECS = ROOT / "tests/shipping/specs"
DSL = Path(importlib.util.find_spec("cutlass").origin).parent
GPU_NAME = "Test H100"


def tool(name):
    """CI installs these, so there a missing one must not pass unseen."""
    if path := shutil.which(name):
        return path
    give_up = pytest.fail if os.environ.get("CUBINET_REQUIRE_TOOLS") else pytest.skip
    return give_up(f"{name} is not installed; Debian has a package of that name")


def pack(bundle, form, out, *options):
    result = run_builder("pack", bundle, "--format", form, "--out", out, "--json", *options)
    return json.loads(result.stdout)


def refused(bundle, form, out, *options, status=2):
    result = run_builder("pack", bundle, "--format", form, "--out", out, *options, status=status)
    return result.stderr


def untar(archive, folder):
    with tarfile.open(archive) as opened:
        for member in opened:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(opened.extractfile(member).read())
    return folder


def bundle_in(unpacked):
    """The files of an archive or an image, but for the CycloneDX list that `pack` adds."""
    files = files_in(unpacked)
    del files[SBOM]
    return files


def packed_subset(bundle, folder, *options):
    """The folder of a subset, by way of an archive."""
    return untar(pack(bundle, "tar", folder / "subset.tar", *options)["path"], folder / "subset")


def vectors(dtype, size):
    return [runtime.Tensor(address << 32, dtype, (size,)) for address in (1, 2)]


def with_table(bundle, folder, wins):
    """A copy that ships a table. Each win is (kernel, target, axis values, size)."""
    loaded, entries = runtime.load(bundle), []
    for kernel, target, axes, size in wins:
        (variant,) = (v for v in loaded[kernel].select(**axes).variants if v.target == target)
        entries.append(
            {
                "kernel": kernel,
                "gpu": GPU_NAME if target == "sm_90a" else "Test A100",
                "variant": variant.hash,
                "sizes": {"x.shape[0]": size},
                "microseconds": {variant.hash: 2.5},
            }
        )
    table = json.dumps({"format": 1, "entries": entries}, indent=1).encode()
    return with_table_file(bundle, folder, table)


def with_table_file(bundle, folder, content):
    """A copy that ships these very bytes, as a release that wrote format 1 did at any size."""
    digest = content_hash(content)
    table = TableFiles(digest, {file_name("tuning", digest): lambda: content})
    publish(folder, lambda: Contents(read_contents(bundle).parts, table))
    return folder


def copy_of_the_tree(folder):
    """What `docker build` would be sent. Building in the checkout would disturb other tests."""
    patterns = (ROOT / ".dockerignore").read_text().split()
    anywhere = shutil.ignore_patterns(*(p[3:] for p in patterns if p.startswith("**/")))
    at_the_top = shutil.ignore_patterns(*patterns, ".*", "tests")

    def ignored(parent, names):
        return anywhere(parent, names) | (at_the_top(parent, names) if parent == ROOT else set())

    shutil.copytree(ROOT, folder, ignore=lambda parent, names: ignored(ROOT / parent, names))
    return folder


def borrow_dependencies(python):
    """Ours come last on its path, which saves installing the DSL for each test."""
    (packages,) = python.parent.parent.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{DSL.parent}\n")
