"""Bundles as wheels, through the real tools, and `runtime.load_package`."""

import json
import sys
import zipfile
from pathlib import Path

import pytest

import runtime
from tests.shipping.tools import pack, packed_subset, vectors, with_table
from tests.support.commands import files_in, run_runtime, run_script
from tests.support.serving import bare_environment, pip, run

pytestmark = pytest.mark.filterwarnings("error")  # A stale tuning entry warns.
TARGETS = ("sm_80", "sm_90a", "sm_100,sm_100a")
WINS = [
    ("scale", target, {"dtype": "f32", "threads": threads}, size)
    for size, threads in ((4000, 128), (1, 256))
    for target in ("sm_90a", "sm_80")
]


@pytest.fixture
def unzip(tmp_path, monkeypatch):
    """Installs a wheel at the front of `sys.path`, as pip would but sooner."""

    def install(report, place="site"):
        with zipfile.ZipFile(report["path"]) as archive:
            archive.extractall(tmp_path / place)
        monkeypatch.syspath_prepend(tmp_path / place)

    return install


@pytest.fixture
def environment(tmp_path, monkeypatch):
    python = bare_environment(tmp_path / "venv")
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    monkeypatch.syspath_prepend(packages)
    return python, packages


def test_wheel_and_twine_accept_it(bundle, tmp_path):
    wheel = pack(bundle, "wheel", tmp_path, "--name", "My.Kernels", "--version", "1.04")["path"]
    assert Path(wheel).name == "my_kernels-1.4-py3-none-any.whl"
    assert "PASSED" in run(sys.executable, "-m", "twine", "check", "--strict", wheel).stdout
    run(sys.executable, "-m", "wheel", "unpack", wheel, "--dest", tmp_path)
    folder = tmp_path / "my_kernels-1.4/my_kernels.cubinet"
    assert files_in(folder) == files_in(bundle)
    run_runtime("verify", folder)


def test_pip_installs_upgrades_and_removes_it(bundle, changed_bundle, environment, tmp_path):
    python, packages = environment
    for source in (bundle, changed_bundle, bundle):
        pip(python, "install", "--no-index", pack(source, "wheel", tmp_path, "--name", "k")["path"])
        assert files_in(packages / "k.cubinet") == files_in(source)
        assert runtime.load_package("k").digest == runtime.load(source).digest
    listing = run_script(
        "import runpy, sys; sys.path.append(sys.argv.pop(1)); "
        "runpy.run_module('runtime', run_name='__main__')",
        packages,
        "inspect",
    )
    assert str(packages / "k.cubinet") in listing.stdout
    pip(python, "uninstall", "--yes", "k")
    with pytest.raises(runtime.BundleError, match="No bundle named 'k' is installed"):
        runtime.load_package("k")


def test_targets_install_side_by_side_and_load_as_one(bundle, environment, tmp_path):
    python, packages = environment
    tuned = with_table(bundle, tmp_path / "tuned", WINS)
    wheels = [pack(tuned, "wheel", tmp_path, "--name", "k", "--target", t)["path"] for t in TARGETS]
    names = []
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            names += archive.namelist()
    assert len(names) == len(set(names))
    pip(python, "install", "--no-index", *wheels)
    before = files_in(packages)
    loaded = runtime.load_package("k", digest=runtime.load(tuned).digest)
    for gpu in ({"target": "sm_80", "name": "Test A100"}, {"target": "sm_90", "name": "Test H100"}):
        why = loaded["scale"].explain(*vectors("f32", 3000), device=gpu)
        assert why.variant.params["threads"] == 128
    assert {v.target for v in runtime.load_package("k-sm-80")["scale"].variants} == {"sm_80"}
    assert files_in(packages) == before

    pip(python, "uninstall", "--yes", "k_sm_80")
    rest = packed_subset(tuned, tmp_path, "--target", ",".join(TARGETS[1:]))
    assert runtime.load_package("k").digest == runtime.load(rest).digest


def test_joined_wheels_launch(bundle, tmp_path, unzip, driver, evaluator):
    for target in TARGETS:
        unzip(pack(bundle, "wheel", tmp_path, "--name", "k", "--target", target), place=target)
    loaded = runtime.load_package("K", evaluator=evaluator, digest=runtime.load(bundle).digest)
    loaded["scale"](*vectors("f32", 1000), stream=7)
    assert [(launch.grid, launch.stream) for launch in driver.launches()] == [((4, 1, 1), 7)]


def test_wheels_with_different_tables_keep_both(bundle, tmp_path, unzip):
    for win in WINS[:2]:
        tuned = with_table(bundle, tmp_path / win[1], [win])
        unzip(pack(tuned, "wheel", tmp_path, "--name", "k", "--target", win[1]))
    scale = runtime.load_package("k")["scale"]
    for gpu in ({"target": "sm_80", "name": "Test A100"}, {"target": "sm_90", "name": "Test H100"}):
        assert scale.explain(*vectors("f32", 8), device=gpu).variant.params["threads"] == 128


def test_two_builds_of_one_target_are_refused(bundle, changed_bundle, tmp_path, unzip):
    unzip(pack(bundle, "wheel", tmp_path, "--name", "k"))
    unzip(pack(changed_bundle, "wheel", tmp_path, "--name", "k", "--target", "sm_100"))
    with pytest.raises(runtime.BundleError, match=r"of shift for sm_100.*pip uninstall k_sm_100"):
        runtime.load_package("k")


def test_the_first_on_the_path_hides_its_like(bundle, changed_bundle, tmp_path, unzip):
    unzip(pack(bundle, "wheel", tmp_path), place="system")
    unzip(pack(changed_bundle, "wheel", tmp_path), place="user")
    assert runtime.load_package("cubinet-bundle").digest == runtime.load(changed_bundle).digest
    with pytest.raises(runtime.BundleError, match="not the pinned one"):
        runtime.load_package("cubinet_bundle", digest=runtime.load(bundle).digest)
    with pytest.raises(runtime.BundleError, match="Did you mean 'cubinet_bundle'"):
        runtime.load_package("cubinet_bundel")
    with pytest.raises(runtime.BundleError, match=r"`runtime\.load` opens folders"):
        runtime.load_package(bundle)


def test_a_damaged_file_is_refused_before_the_driver_starts(bundle, tmp_path, unzip, driver):
    for target in TARGETS:
        unzip(pack(bundle, "wheel", tmp_path, "--name", "k", "--target", target))
    for cubin in tmp_path.glob("site/k-sm_90a.cubinet/cubins/*"):
        cubin.write_bytes(cubin.read_bytes() + b"\0")
    with pytest.raises(runtime.BundleError, match=r"k-sm_90a\.cubinet/cubins/.* is damaged"):
        runtime.load_package("k")["scale"].preload()
    assert driver.names() == []


def test_a_file_name_gives_the_name_and_the_version(bundle, tmp_path, unzip):
    out = tmp_path / "mine_sm_80-2.0-py3-none-any.whl"
    report = pack(bundle, "wheel", out, "--target", "sm_80")
    assert (report["path"], report["name"], report["version"]) == (str(out), "mine", "2.0")
    unzip(pack(bundle, "wheel", out, "--target", "sm_80"))
    assert list(runtime.load_package("mine")) == ["scale"]


def test_loading_imports_neither_the_wheel_nor_importlib_metadata(bundle, tmp_path, unzip):
    unzip(pack(bundle, "wheel", tmp_path, "--name", "k"))
    script = """
        import atexit, json, sys
        sys.path.append(sys.argv[1])
        import runtime
        runtime.load_package("k")
        files = [getattr(module, "__file__", None) or "" for module in sys.modules.values()]
        from_wheel = [file for file in files if file.startswith(sys.argv[1])]
        print(json.dumps([from_wheel, "importlib.metadata" in sys.modules]))
    """
    assert json.loads(run_script(script, tmp_path / "site").stdout) == [[], False]
