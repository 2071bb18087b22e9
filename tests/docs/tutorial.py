"""Follows docs/tutorial.md as a reader would.

`python -m tests.docs.tutorial FOLDER` does so, and leaves its bundle there for tests/gpu.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.commands import ROOT, write_files
from tests.support.docs import code_blocks, shell_environment

PAGE = "docs/tutorial.md"
# A block, and the file that the sentence before it ends with, if any.
_STEP = re.compile(r"(?ms)(?:`([\w/.]+)`:\n\n)?^```(\w+)\n(.*?)^```$")
# The reader starts with an empty cache. Wheels stay out of the environment that runs the test.
_PRELUDE = """
    export PYTHONPATH="$PYTHONPATH:$PWD/site" CUBINET_CACHE="$PWD/cache"
    pip() { python -m pip "$@" --no-index --target site; }
"""


def gpu_call():
    (text,) = (text for text in code_blocks(PAGE, "python") if "import torch" in text)
    return text


def matches(shown, printed):
    """`...` stands for the rest of its line, or, on a line of its own, for any number of lines."""
    lines = (
        r"(.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in shown.splitlines()
    )
    return bool(re.fullmatch("".join(lines), printed))


def _run(session, folder):
    for command, shown in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", session):
        result = subprocess.run(
            ["bash", "-ec", _PRELUDE + command],
            cwd=folder,
            env=shell_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}"
        assert matches(shown, result.stdout), f"{command}\n{result.stdout}"
        yield command


def _edit(path, difference):
    old, new = (line[1:] for line in difference.splitlines(keepends=True))
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def follow(folder):
    """Takes every step but the call on a GPU, and returns the commands that it ran."""
    commands = []
    for name, language, text in _STEP.findall((ROOT / PAGE).read_text()):
        if language == "console":
            commands += _run(text, folder)
        elif language == "diff":
            _edit(folder / name, text)
        elif name:
            write_files(folder, {name: text})
        else:
            assert text == gpu_call()
    return commands


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        follow(Path(scratch))
        shutil.copytree(f"{scratch}/artifacts", sys.argv[1], dirs_exist_ok=True)
