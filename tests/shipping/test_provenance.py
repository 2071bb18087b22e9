"""Which libraries a bundle names, and how their notices travel with it."""

import email
import json
import shutil
import zipfile

import pytest

import runtime
from runtime._formats.store import open_store
from tests.shipping.tools import untar
from tests.support.commands import ROOT, files_in, run_runtime, write_files
from tests.support.projects import KERNEL, Project, live_files, run_here, spec

FORMAT_1 = ROOT / "tests/data/format-1/bundle"
DSL = "nvidia-cutlass-dsl"
# Variant 1 uses a library that variant 2 does not.
ENTRY = """
import importlib, os, pathlib
import space.used, editable, bare
from guest import fill


def make(value):
    pathlib.Path(bare.__file__).parent.joinpath("tables/table.txt").read_text()
    if value == 1:
        importlib.import_module("late")
    if os.environ["CUTE_DSL_ARCH"] == "sm_80":
        import ampere
    return fill
"""
ODD_METADATA = (
    "Name: ../odd\n Requires-Dist: more\nVersion: 1/../2\nLicense: Line one\n Line two\n"
    "License-File: ../../secret.txt\nClassifier: License :: OSI Approved :: MIT License\n"
)


def install(site, name, files, version="1.0", fields="", notice=None):
    folder = f"{name}.dist-info"
    metadata = f"Metadata-Version: 2.4\nName: {name}\nVersion: {version}\n{fields}"
    about = {"METADATA": metadata, "RECORD": "".join(f"{file},,\n" for file in files)}
    about |= {"licenses/LICENSE": notice} if notice else {}
    write_files(site, files | {f"{folder}/{file}": text for file, text in about.items()})


def install_guest(site, version="1.0", notice="Guest's terms"):
    files = {"guest/__init__.py": "import helper\n" + KERNEL}
    install(site, "Guest_Kernels", files, version, "License-Expression: MIT OR 0BSD\n", notice)


class Site(Project):
    """A project, and the packages that are installed for it."""

    def __init__(self, root):
        super().__init__(root, {})
        self.site = self.root / "env/site-packages"

    def run(self, *flags, **options):
        path = f"{ROOT}:{self.site}:{self.root}/checkout/src"
        return super().run(*flags, env={"PYTHONPATH": path}, **options)


def entry_spec(values):
    return spec("fill", values, "entry.py:make", "[sm_80, sm_90a]", "init: {value: value}\n")


@pytest.fixture(scope="session")
def built(make_once):
    def fill(folder):
        project = Site(folder)
        site = project.site
        own = "import numpy\nfrom builder.device import pdl\nfrom kernel import fill\n"
        project.write({"entry.py": ENTRY, "fill.yaml": entry_spec("[1, 2]"), "own.py": own})
        project.write({"own.yaml": spec("own", 1, "own.py:fill")})
        install_guest(site)
        install(site, "helper", {"helper.py": "import triton"}, fields="License: UNKNOWN\n")
        install(site, "triton", {"triton/__init__.py": "import bystander"})
        install(site, "bystander", {"bystander.py": ""})
        install(site, "space_used", {"space/used.py": ""}, fields="License: BSD\n")
        install(site, "space_unused", {"space/unused.py": ""})
        install(site, "tables", {"tables/table.txt": "1"})
        install(site, "late", {"late.py": ""}, notice="Late's terms")
        install(site, "ampere", {"ampere.py": ""}, notice="Ampere's terms")
        install(site, "editable", {"editable.pth": ""}, "2.0+local")
        origin = {"url": (folder / "checkout").as_uri(), "dir_info": {"editable": True}}
        write_files(site, {"bare.py": "", "editable.dist-info/direct_url.json": json.dumps(origin)})
        write_files(folder, {"checkout/src/editable.py": ""})
        project.run()

    return make_once("provenance", fill)


@pytest.fixture
def project(built, tmp_path):
    shutil.copytree(built, root := tmp_path / "copy")
    origin = root / "env/site-packages/editable.dist-info/direct_url.json"
    origin.write_text(origin.read_text().replace(built.as_uri(), root.as_uri()))
    return Site(root)


def libraries(bundle, *options):
    report = json.loads(run_runtime("inspect", bundle, "--json", *options).stdout)
    return {library["name"]: library for library in report["libraries"]}


def packed(bundle, form, out, *options):
    result = run_here("pack", bundle, "--format", form, "--out", out, "--json", *options)
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)["path"]


def wheel_info(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" in name]
        return {name.partition("/")[2]: archive.read(name) for name in names}


def test_it_names_what_the_kernel_imports_or_reads_and_nothing_else(built):
    found = libraries(built / "out", "--only", "fill")
    assert found.pop(DSL)["role"] == "compiler"
    assert {name: (each["version"], each["licence"]) for name, each in found.items()} == {
        "guest-kernels": ("1.0", "MIT OR 0BSD"),
        "space-used": ("1.0", "BSD"),
        "editable": ("2.0+local", "unknown"),
        "bare": ("unknown", "unknown"),
        **dict.fromkeys(("helper", "triton", "tables", "late", "ampere"), ("1.0", "unknown")),
    }
    own = libraries(built / "out", "--only", "own")
    assert own.keys() == {"cubinet", "numpy", DSL}
    assert (own["cubinet"]["version"], own[DSL]["notice"]) == (runtime.__version__, None)
    assert (
        "guest-kernels 1.0 (licence: MIT OR 0BSD)" in run_runtime("inspect", built / "out").stdout
    )
    assert not any(bytes(built) in content for content in files_in(built / "out").values())


def test_a_variant_does_not_inherit_the_libraries_of_an_earlier_one(project):
    project.write({"fill.yaml": entry_spec("[2]")})
    assert project.build() == {}
    assert "late" not in libraries(project.out)


def test_a_new_version_or_notice_alone_reaches_the_bundle_and_the_diff(project, built):
    install_guest(project.site, notice="New terms")
    assert project.build() == {}
    notice = libraries(project.out)["guest-kernels"]["notice"]
    assert "New terms" in (project.out / f"notices/{notice}.txt").read_text()
    install_guest(project.site, "1.1")
    assert project.build() == {}
    report = json.loads(run_here("diff", built / "out", project.out, "--json").stdout)
    (old,), (new,) = report["libraries"].pop("guest-kernels")
    assert (old["version"], new["version"], report["libraries"]) == ("1.0", "1.1", {})
    assert (list(report["kernels"]["changed"]), report["variants"]["unchanged"]) == (["fill"], 5)
    assert "~ library guest-kernels: 1.0 (" in run_here("diff", built / "out", project.out).stdout
    mine = project.out / f"notices/{'0' * 64}.txt"
    mine.write_text("mine")
    project.run("--out", clean := project.root / "clean")
    assert live_files(project.out) == files_in(clean) | {f"notices/{mine.name}": b"mine"}


def test_shards_merge_to_the_same_bytes_unless_a_library_differs(project, built):
    one, two, merged = (project.root / name for name in ("one", "two", "merged"))
    project.run("--shard", "1/2", "--out", one)
    project.run("--shard", "2/2", "--out", two)
    assert run_here("merge", two, one, "--out", merged).status == 0
    assert files_in(merged) == files_in(built / "out")
    install_guest(project.site, notice="New terms")
    project.run("--shard", "2/2", "--out", two)
    assert "notices of guest-kernels differ" in run_here("merge", one, two, "--out", merged).stderr


def test_two_versions_of_a_library_may_share_a_bundle_but_not_a_kernel(project):
    install_guest(project.site, "1.1")
    project.run("--target", "sm_90a", "--shard", "1/1", "--out", shard := project.root / "shard")
    status, _, stderr = run_here("merge", shard, "--out", project.out)
    assert (status, "guest-kernels 1.0, and the new one for sm_90a from 1.1" in stderr) == (1, True)
    project.write({"other.yaml": spec("other", 1, "guest:fill")})
    project.run("--only", "other")
    info = wheel_info(packed(project.out, "wheel", project.root / "dist"))
    purls = {each.get("purl") for each in json.loads(info["sboms/sbom.cdx.json"])["components"]}
    assert {"pkg:pypi/guest-kernels@1.0", "pkg:pypi/guest-kernels@1.1"} <= purls
    assert sum(name.startswith("licenses/guest-kernels") for name in info) == 2


def test_a_wheel_carries_the_notices_and_the_list_of_what_it_holds(built, tmp_path):
    info = wheel_info(
        packed(built / "out", "wheel", tmp_path, "--only", "fill", "--target", "sm_90a")
    )
    declared = email.message_from_bytes(info["METADATA"]).get_all("License-File")
    texts = [info[f"licenses/{name}"].splitlines()[-1] for name in declared]
    assert texts == [b"Guest's terms", b"Late's terms"]
    sbom = json.loads(info["sboms/sbom.cdx.json"])
    components = {each["name"]: each for each in sbom["components"]}
    assert components["guest-kernels"]["licenses"] == [{"expression": "MIT OR 0BSD"}]
    assert components["space-used"]["licenses"] == [{"license": {"name": "BSD"}}]
    assert components["editable"]["purl"] == "pkg:pypi/editable@2.0%2Blocal"
    assert not components.keys() & {"ampere", "numpy", DSL}
    assert [tool["name"] for tool in sbom["metadata"]["tools"]["components"]] == [DSL]


def test_split_wheels_join_to_the_same_digest(built, tmp_path, monkeypatch):
    for target in ("sm_80", "sm_90a"):
        wheel = packed(built / "out", "wheel", tmp_path, "--name", "split", "--target", target)
        shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert runtime.load_package("split").digest == open_store(built / "out").digest


def test_archives_and_images_carry_the_same(built, tmp_path):
    archived = files_in(untar(packed(built / "out", "tar", tmp_path / "a.tar"), tmp_path / "a"))
    for _ in range(2):  # The second must know the layers of the first.
        packed(built / "out", "oci", tmp_path / "image")
    for blob in (tmp_path / "image/blobs/sha256").iterdir():
        if not blob.read_bytes().startswith(b"{"):
            untar(blob, tmp_path / "root")
    assert files_in(tmp_path / "root") == archived
    assert json.loads(archived.pop("sbom.cdx.json"))["components"]
    assert archived == files_in(built / "out")


def test_odd_metadata_stays_text(project):
    write_files(project.site, {"late.dist-info/METADATA": ODD_METADATA, "../secret.txt": "secret"})
    project.run()
    assert libraries(project.out)["-/odd requires-dist: more"]["licence"] == "MIT License"
    info = wheel_info(packed(project.out, "wheel", project.root / "dist", "--only", "fill"))
    assert "Requires-Dist" not in email.message_from_bytes(info["METADATA"])
    (name,) = (name for name in info if "odd" in name)
    assert name.startswith("licenses/odd-requires-dist-more-1-2-")
    assert (b"Line two" in info[name], b"secret" in info[name]) == (True, False)


def test_a_damaged_notice_fails_verify_and_pack_but_not_serving(project):
    next(project.out.glob("notices/*")).write_text("changed")
    assert "is damaged" in run_runtime("verify", project.out, status=1).stderr
    result = run_here("pack", project.out, "--format", "tar", "--out", project.root / "a.tar")
    assert (result.status, "is damaged" in result.stderr) == (1, True)
    shutil.rmtree(project.out / "notices")
    kernel = runtime.load(project.out)["fill"].select(value=1)
    assert kernel.supports(runtime.Tensor(1 << 32, "i32", (1,)), device="sm_90")


def test_format_1_says_that_its_libraries_are_not_recorded(built, tmp_path):
    assert "  libraries: not recorded" in run_runtime("inspect", FORMAT_1).stdout
    report = json.loads(run_runtime("inspect", FORMAT_1, "--json").stdout)
    assert report["libraries_not_recorded"] == [kernel["name"] for kernel in report["kernels"]]
    assert "library late: not recorded -> 1.0" in run_here("diff", FORMAT_1, built / "out").stdout
    sbom = json.loads(wheel_info(packed(FORMAT_1, "wheel", tmp_path))["sboms/sbom.cdx.json"])
    assert (sbom["compositions"][0]["aggregate"], "dependencies" in sbom) == ("unknown", False)
