"""Runs the commands as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(*arguments, status=0, env=None, timeout=550, **options):
    """`status=None` accepts any exit status."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=timeout,
        env={**os.environ, "PYTHONPATH": str(ROOT), **{k: str(v) for k, v in (env or {}).items()}},
        **options,
    )
    assert status in (None, result.returncode), (
        f"{result.returncode}\n{result.stdout}\n{result.stderr}"
    )
    return result


def run_builder(*arguments, **options):
    result = run_python("-m", "builder", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_runtime(*arguments, **options):
    result = run_python("-m", "runtime", *arguments, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def run_script(source, *arguments, **options):
    return run_python("-c", textwrap.dedent(source), *arguments, **options)


def write_files(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
    return Path(folder)


def files_in(folder):
    paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}
