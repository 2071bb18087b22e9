"""The `cubinet` command."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

import runtime
from builder._commands import COMMANDS as BUILDER
from runtime._commands import COMMANDS as RUNTIME
from tests.support.commands import ROOT, run_builder, run_python, write_files
from tests.support.projects import Project, spec


def cubinet(*arguments, **options):
    result = run_python(Path(sys.executable).with_name("cubinet"), *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def test_it_has_every_command_of_both_tools():
    names = [*BUILDER.summaries, *RUNTIME.summaries]
    modules = {
        path.stem for path in ROOT.glob("*/_commands/*.py") if "def run(" in path.read_text()
    }
    assert set(names) == modules and len(names) == len(modules)
    assert re.findall(r"(?m)^    (\w+) ", cubinet("--help").stdout) == names
    for name in names:
        assert cubinet(name, "--help").stdout.startswith(f"usage: cubinet {name} ")
    assert cubinet("--version").stdout == f"cubinet {runtime.__version__}\n"
    assert "invalid choice" in cubinet("biuld", status=2).stderr


KERNELS = {
    "mine.py": """
        import builder
        from builder.device import pdl
        from kernel import adding
        from runtime import MINE

        assert pdl.wait
        fill = adding(MINE + builder.MINE)
    """,
    "mine.yaml": spec("mine", 1, "mine.py:fill"),
    "plain.py": "from kernel import adding\nfill = adding(30)\n",
    "plain.yaml": spec("plain", 1, "plain.py:fill"),
}


def machine_code(cubin):
    """Two specs never share a cubin, since its symbols start with the spec's name."""
    sections = ELFFile(io.BytesIO(cubin.read_bytes())).iter_sections()
    return b"".join(section.data() for section in sections if section.name.startswith(".text."))


@pytest.mark.parametrize("where", ["beside the spec", "on PYTHONPATH"])
def test_kernels_import_the_applications_own_modules(application, tmp_path, where):
    project, env = Project(tmp_path, KERNELS), {"PYTHONPATH": application}
    if where == "beside the spec":
        for path in list(application.iterdir()):
            path.rename(project.specs / path.name)
        application, env = project.specs, {"PYTHONPATH": ""}

    def build():
        report = json.loads(cubinet(*project.arguments("--json"), env=env, cwd=application).stdout)
        return [variant["kernel"] for variant in report["variants"] if not variant["cached"]]

    def programs():
        report = json.loads(cubinet("inspect", project.out, "--json", env=env).stdout)
        cubins = (v["cubin"] for kernel in report["kernels"] for v in kernel["variants"])
        return {machine_code(next(project.out.glob(f"cubins/**/{name}*"))) for name in cubins}

    assert build() == ["mine", "plain"] and build() == []
    assert len(programs()) == 1
    source = next(path for path in application.rglob("*.py") if "MINE = 10" in path.read_text())
    source.write_text("MINE = 11\n")
    assert build() == ["mine"] and len(programs()) == 2
    assert run_python("-m", "cubinet", "verify", project.out, cwd=application).stdout


def test_kernels_get_cubinets_packages_where_the_application_has_none(tmp_path):
    kernel = """
        import builder.device.pdl, runtime
        from builder import device
        from kernel import fill
        assert builder.device.pdl is device.pdl and runtime.load
    """
    Project(tmp_path, {"a.py": kernel, "a.yaml": spec(values=1, entry="a.py:fill")}).run()


def test_inputs_to_tune_import_the_applications_own_modules(application, probe_bundle):
    inputs = "import builder, cubinet, runtime\nraise OSError(runtime.MINE + builder.MINE)"
    write_files(application, {"inputs.py": inputs})
    result = cubinet("tune", probe_bundle, "--inputs", "inputs.py:f", cwd=application, status=1)
    assert "inputs.py:2: OSError: 30" in result.stderr


def test_advice_repeats_the_name_that_was_typed(tmp_path):
    assert "Next: cubinet build " in cubinet("init", tmp_path / "a").stdout
    assert "Next: python -m builder build " in run_builder("init", tmp_path / "b").stdout
