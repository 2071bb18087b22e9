"""The lists of commands and of environment variables agree with the source."""

import argparse
import re
import signal

import pytest

from builder._commands import COMMANDS as BUILDER
from builder._workers.process import INHERITED, worker_environment
from runtime._commands import COMMANDS as RUNTIME
from tests.support.commands import ROOT
from tests.support.docs import first_column, section
from tests.support.projects import expand_text, spec

COMMANDS, ENVIRONMENT = "docs/reference/commands.md", "docs/reference/environment.md"
GROUPS = {"builder": BUILDER, "runtime": RUNTIME}
OWNERS = {name: tool for tool, group in GROUPS.items() for name in group.summaries}


def test_every_command_is_listed_under_its_tool():
    rows = re.findall(r"(?m)^\| \[`(\w+)`\]\S* \| `(\w+)` \|", section(COMMANDS, "Commands"))
    assert sorted(rows) == sorted(OWNERS.items())


@pytest.mark.parametrize("name", OWNERS)
def test_a_commands_synopsis_has_exactly_its_options(name, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Loading a command takes SIGTERM.
    parser = argparse.ArgumentParser(add_help=False)
    GROUPS[OWNERS[name]].load(name).configure(parser)
    synopsis = section(COMMANDS, f"`{name}`").split("\n\n")[1]
    assert synopsis.split()[:2] == ["cubinet", name]
    options = {action.option_strings[-1] for action in parser._actions if action.option_strings}
    assert set(re.findall(r"--[\w-]+", synopsis)) == options


def found_in(pattern, *globs):
    paths = (path for glob in globs for path in ROOT.glob(glob))
    return {name for path in paths for name in re.findall(pattern, path.read_text())}


def test_the_variables_that_cubinet_reads():
    reading = r"(?:environ\.get\(|environ\[|getenv\()\"(\w+)\""
    sources = ("builder/**/*.py", "cubinet/*.py", "runtime/**/*.py", "runtime/native/*.c")
    assert set(first_column(ENVIRONMENT, "Read by Cubinet")) == found_in(reading, *sources)


def test_the_variables_that_workers_get(tmp_path):
    variables = worker_environment(expand_text(tmp_path, spec()).jobs[0], "scratch")
    assert set(first_column(ENVIRONMENT, "Set for the compiler")) == {*variables, *INHERITED}


def test_the_variables_that_the_scripts_and_the_tests_read():
    of_scripts = found_in(r"\$\{([A-Z_]+):-", "scripts/*")
    of_tests = found_in(r"environ\.get\(\"(CUBINET_\w+)\"", "tests/**/*.py")
    assert set(first_column(ENVIRONMENT, "Read by the scripts")) == of_scripts | of_tests
