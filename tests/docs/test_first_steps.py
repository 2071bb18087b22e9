"""The tutorial and the README's first commands work as they are written, with no GPU."""

import re
import subprocess

import pytest

import runtime
from tests.docs import tutorial
from tests.docs.test_runtime import ON_THE_RECORDING_DRIVER
from tests.support.commands import ROOT, run_script
from tests.support.docs import code_blocks, shell_environment


def test_the_tutorial(tmp_path, driver_env):
    commands = tutorial.follow(tmp_path)
    assert commands == re.findall(r"(?m)^\$ (.*)", (ROOT / tutorial.PAGE).read_text())

    # This driver computes nothing, so it is tests/gpu/test_tutorial.py that compares the numbers.
    parts = [
        ON_THE_RECORDING_DRIVER,
        "torch.testing.assert_close = lambda actual, expected: None",
        tutorial.gpu_call(),
        "(launch,) = driver.launches()",
        "addresses = [int.from_bytes(param[:8], 'little') for param in launch.params]",
        "print(launch.grid, addresses == [tensor.data_ptr() for tensor in (gate, up, out)])",
    ]
    assert run_script("\n".join(parts), env=driver_env, cwd=tmp_path).stdout == "(8, 16, 1) True\n"


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("one 1\ntwo 2\n", True),
        ("one ...\n...\n", True),
        ("one 2\n...\n", False),
        ("one ...\n", False),
        ("...\nthree\n", False),
    ],
)
def test_wrong_output_in_the_tutorial_would_be_seen(shown, expected):
    assert tutorial.matches(shown, "one 1\ntwo 2\n") == expected


def test_the_first_commands_of_the_readme(tmp_path):
    session, _ = code_blocks("README.md", "console")  # test_capture.py runs the like of the other.
    install, *commands = (line.removeprefix("$ ") for line in session.splitlines())
    assert install == 'pip install ".[build]"'  # tests/shipping installs Cubinet.
    script = ["sh", "-ec", "\n".join(commands)]
    printed = subprocess.check_output(script, cwd=tmp_path, env=shell_environment(), text=True)
    assert len(runtime.load(tmp_path / "demo/bundle")["scale"].variants) == 4
    assert len(re.findall(r"\d+  launch ", printed)) == 4
