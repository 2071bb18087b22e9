"""The user chooses between the DSL's cu12 and cu13 compilers, and the driver does not."""

import importlib.metadata
import json
import re
import subprocess
import tomllib

import pytest

from builder._errors import BuildError
from builder._inputs import toolchain
from builder._inputs.hashes import FileHashes
from runtime._jit.versions import KNOWN_VERSIONS
from tests.support.commands import ROOT, run_script, write_files
from tests.support.projects import Project, spec

needs_both = pytest.mark.skipif(
    toolchain.installed_compilers() != [12, 13], reason="scripts/test-oldest has both"
)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds a compiler's file to a DSL that has none."""
    monkeypatch.setattr(toolchain, "dsl_folder", lambda: tmp_path)
    monkeypatch.delenv("CUBINET_COMPILER", raising=False)
    return lambda name: write_files(tmp_path, {f"_mlir/_mlir_libs/_cutlass_ir.{name}.so": name})


def test_the_default_is_the_newest_and_an_unused_compiler_is_not_in_the_key(install, monkeypatch):
    install("cu12")
    alone = toolchain.identify(FileHashes())
    install("cu13")
    assert (alone.cuda, toolchain.identify(FileHashes()).cuda) == (12, 13)
    monkeypatch.setenv("CUBINET_COMPILER", "cu12")
    assert toolchain.identify(FileHashes()) == alone


@pytest.mark.parametrize("name", ["cu13", "12"])
def test_a_compiler_that_is_not_installed_is_refused(install, monkeypatch, name):
    install("cu12")
    monkeypatch.setenv("CUBINET_COMPILER", name)
    with pytest.raises(BuildError, match=rf"CUBINET_COMPILER: .*\(cu12\), got '{name}'") as error:
        toolchain.identify(FileHashes())
    remedy = f"[cu13]=={importlib.metadata.version('nvidia-cutlass-dsl')}"
    assert (remedy in str(error.value)) == (name == "cu13")


def driver_of(folder, version):
    source = f"int cuDriverGetVersion(int *version) {{ *version = {version}; return 0; }}"
    folder.mkdir()
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return {"LD_LIBRARY_PATH": folder}


def compilers_of(project, env):
    """Why it was compiled, what the provenance says, and what the compiler itself wrote."""
    ptx = project.root / "ptx"
    why = project.build("--ptx", ptx, env=env)["fill", 1]
    (recorded,) = json.loads((project.out / "manifest.json").read_text())["provenance"][
        "toolchains"
    ]
    (path,) = ptx.iterdir()
    ptx_version = re.search(r"(?m)^\.version (\d+)\.", path.read_text())[1]
    path.unlink()
    return why, recorded["cuda"], {"8": 12, "9": 13}[ptx_version]


def test_a_driver_that_is_too_old_for_every_compiler_does_not_stop_a_build(tmp_path):
    project = Project(tmp_path, {"a.yaml": spec(values=1)})
    cuda = toolchain.chosen_compiler()
    assert compilers_of(project, driver_of(tmp_path / "driver", 11080))[1:] == (cuda, cuda)


@needs_both
def test_the_choice_wins_over_the_driver_and_is_in_the_key(tmp_path):
    project = Project(tmp_path, {"a.yaml": spec(values=1)})
    old, new = driver_of(tmp_path / "old", 12080), driver_of(tmp_path / "new", 13000)
    assert compilers_of(project, old | {"CUBINET_COMPILER": ""})[1:] == (13, 13)
    chosen = compilers_of(project, new | {"CUBINET_COMPILER": "cu12"})
    assert chosen == ("the compiler changed", 12, 12)
    assert project.build(env=new | {"CUBINET_COMPILER": "cu13"}) == {}


def test_a_worker_that_already_has_another_compiler_stops():
    script = """
        import cutlass
        from builder._workers.compiler import load_compiler
        load_compiler(cutlass.CUDA_VERSION.major + 1)
    """
    assert re.search(r"expected cu\d+, but cu\d+ was loaded", run_script(script, status=1).stderr)


def test_the_requirements_the_adapter_and_ci_agree_on_the_range():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = " ".join(extras["optional-dependencies"]["build"])
    script = (ROOT / "scripts/test-oldest").read_text()
    major, minor = KNOWN_VERSIONS[-1].split(".")
    assert f"nvidia-cutlass-dsl>={KNOWN_VERSIONS[0]},<{major}.{int(minor) + 1} " in needs
    assert f"nvidia-cutlass-dsl[cu13]=={KNOWN_VERSIONS[0]}.0" in script
    assert "llvmlite=={}.0".format(re.search(r"llvmlite>=([\d.]+)", needs)[1]) in script
