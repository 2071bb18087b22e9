"""Cubinet itself, installed outside the checkout."""

import hashlib
import importlib.metadata
import json
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import runtime
from tests.shipping.tools import DSL, borrow_dependencies, copy_of_the_tree, tool
from tests.support.commands import ROOT, files_in, run_builder
from tests.support.serving import bare_environment, pip, run

USE_THE_STARTER = """
import json, runtime
x, out = (runtime.Tensor(address << 32, "f32", (1000,)) for address in (1, 2))
runtime.load("artifacts")["scale"](x, out, alpha=2.0, stream=7)
print(json.dumps([runtime.__file__, runtime.evaluator()]))
"""


def members(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_is_abi3_and_whole(distributions):
    sdist, wheel = distributions
    assert f"cubinet-{runtime.__version__}-cp311-abi3-linux_" in wheel.name
    files = members(wheel)
    assert {name.partition("/")[0] for name in files} == {
        "builder",
        "cubinet",
        "runtime",
        f"cubinet-{runtime.__version__}.dist-info",
    }
    assert [name for name in files if ".so" in name] == ["runtime/_native.abi3.so"]
    for package in ("builder", "cubinet", "runtime", "specs"):
        for name in files_in(sdist.parent / "source" / package):
            if not name.startswith("native/"):
                assert f"{'builder/_specs' if package == 'specs' else package}/{name}" in files
    assert {"builder/py.typed", "runtime/py.typed", "builder/_starter/scale.yaml"} <= files.keys()
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc"))]
    run(sys.executable, "-m", "twine", "check", "--strict", sdist, wheel)


def test_no_file_of_the_dsl_is_shipped(cubinet_wheel, bundle):
    """A pack adds only metadata to the files of a bundle, as the tests of each format show."""
    shipped = members(cubinet_wheel) | files_in(bundle)
    sizes = {len(content) for content in shipped.values()} - {0}
    theirs = {
        hashlib.sha256(path.read_bytes()).digest()
        for path in DSL.parent.parent.rglob("*")
        if path.is_file() and path.stat().st_size in sizes
    }
    assert not [name for name in shipped if hashlib.sha256(shipped[name]).digest() in theirs]
    assert {Path(name).suffix for name in files_in(bundle)} == {
        ".json",
        ".cubin",
        ".txt",
    }  # notices


def test_a_plain_install_brings_only_cuda_bindings(cubinet_wheel, bundle, tmp_path):
    python = bare_environment(tmp_path / "venv")
    pip(python, "install", "--no-compile", cubinet_wheel)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    found = {d.name: d for d in importlib.metadata.distributions(path=[str(packages)])}
    assert found.keys() - {"cuda-pathfinder"} == {"cubinet", "cuda-bindings"}
    needs = [Requirement(text) for text in found["cubinet"].requires]
    for_build = {r.name for r in needs if r.marker and r.marker.evaluate({"extra": "build"})}
    assert for_build >= {"nvidia-cutlass-dsl", "PyYAML"}
    run(python, "-m", "runtime", "verify", bundle)
    command = python.with_name("cubinet")
    assert "build " in run(command, "--help").stdout
    run(command, "verify", bundle)
    for words in (["build", "specs"], ["check", "specs"], ["kernels"], ["schema"], ["pack", "-h"]):
        assert "Cubinet's `build` extra" in run(command, *words, status=1).stderr
    error = run(python, "-m", "builder", "build", ROOT / "specs", status=1, cwd=tmp_path).stderr
    assert "[build]" in error
    assert "Traceback" not in error


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_init_build_and_load_work(portable_wheel, tmp_path, driver_env, way):
    python = bare_environment(tmp_path / "venv")
    if way == "git":
        source = copy_of_the_tree(tmp_path / "source")
        git = (tool("git"), "-C", source, "-c", "user.name=Test", "-c", "user.email=t@example.com")
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Release"]):
            run(*git, *step)
        pip(python, "install", "--no-deps", f"git+{source.as_uri()}")
    else:
        pip(python, "install", "--no-deps", portable_wheel, env={"CC": tmp_path / "no-cc"})
    borrow_dependencies(python)
    work = tmp_path / "work"
    work.mkdir()
    run(python, "-m", "builder", "init", "mine", cwd=work)
    run(python, "-m", "builder", "build", "mine", cwd=work)
    file, evaluator = json.loads(
        run(python, "-c", USE_THE_STARTER, cwd=work, env=driver_env).stdout
    )
    assert Path(file).is_relative_to(tmp_path / "venv")
    assert evaluator == "native"


def test_an_install_with_no_compiler_fails_and_says_why(distributions, tmp_path):
    python = bare_environment(tmp_path / "venv")
    install = ("install", "--no-deps", "--no-cache-dir", distributions[0])
    result = pip(python, *install, env={"CC": tmp_path / "no-cc"}, status=1)
    assert "Install a C compiler" in result.stderr and not list(tmp_path.rglob("runtime"))


def test_the_script_makes_a_manylinux_wheel(portable_wheel):
    assert "cp311-abi3" in portable_wheel.name and "manylinux_2_17_" in portable_wheel.name
    assert [name for name in members(portable_wheel) if ".so" in name] == [
        "runtime/_native.abi3.so"
    ]


def test_the_runtime_works_under_another_name(cubinet_wheel, bundle, tmp_path, driver_env):
    with zipfile.ZipFile(cubinet_wheel) as archive:
        archive.extractall(tmp_path / "wheel")
    shutil.copytree(tmp_path / "wheel/runtime", tmp_path / "app/vendor/launcher")
    shutil.copytree(bundle, tmp_path / "k.cubinet")
    (tmp_path / "runtime.py").write_text("raise SystemExit('the application has its own')")
    script = """
from app.vendor import launcher
x, out = (launcher.Tensor(address << 32, "f32", (1000,)) for address in (1, 2))
for evaluator in ("native", "python"):
    bundle = launcher.load_package("k", evaluator=evaluator)
    bundle["scale"](x, out, stream=7)
import ctypes
print(ctypes.c_longlong.in_dll(ctypes.CDLL("libcuda.so.1"), "launch_count").value)
"""
    assert run(sys.executable, "-c", script, cwd=tmp_path, env=driver_env).stdout == "2\n"
    run(sys.executable, "-m", "app.vendor.launcher", "verify", bundle, cwd=tmp_path)


def test_an_installed_builder_packs_our_kernels(cubinet_wheel, tmp_path):
    python = bare_environment(tmp_path / "venv")
    pip(python, "install", "--no-deps", cubinet_wheel)
    borrow_dependencies(python)
    run(python, "-m", "builder", "kernels", "--only", "tile_copy", cwd=tmp_path)
    (wheel,) = tmp_path.glob("dist/cubinet_kernels-*.whl")
    pip(python, "install", "--no-index", wheel)
    script = "import runtime; print(*runtime.load_package('cubinet_kernels'))"
    assert run(python, "-c", script).stdout == "tile_copy\n"

    options = ("--only", "tile_copy", "--out", tmp_path / "from the checkout", "--json")
    report = json.loads(run_builder("kernels", *options).stdout)
    assert Path(report["path"]).read_bytes() == wheel.read_bytes()
