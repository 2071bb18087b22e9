"""Small specs and kernels for the builder's tests, and ways to build and check them."""

import contextlib
import gc
import io
import json
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from builder._commands import main
from builder._spec.selection import Selection, select
from tests.support.commands import ROOT, files_in, run_builder, write_files

KERNEL = """
import cutlass
from cutlass import cute


@cute.kernel
def put(out, value: cutlass.Constexpr):
    out[0] = value


@cute.jit
def fill(out, value: cutlass.Constexpr, stream):
    put(out, value).launch(grid=1, block=1, stream=stream)


def adding(amount):
    @cute.jit
    def fill_more(out, value: cutlass.Constexpr, stream):
        put(out, value + amount).launch(grid=1, block=1, stream=stream)

    return fill_more
"""

# A variant stops here, with its worker's process ID on show, for as long as `gate` exists.
GATED = """
import os, pathlib, time
from kernel import fill


def make(value, gated, gate):
    if value == gated and os.path.exists(gate):
        pathlib.Path(gate + ".tmp").write_text(str(os.getpid()))
        os.rename(gate + ".tmp", gate + ".pid")
        while os.path.exists(gate):
            time.sleep(0.05)
    return fill
"""


def spec(name="fill", values="[1, 2]", entry="kernel.py:fill", targets="sm_90a", more=""):
    return (
        f"name: {name}\nentry: {entry}\ntargets: {targets}\nmatrix:\n  value: {values}\nargs:\n"
        "  out: {output: i32, shape: [1]}\n  value: {const: value}\n  stream: stream\n"
        + textwrap.dedent(more)
    )


def gated_spec(gate, gated, values):
    init = f"init: {{value: value, gated: {gated}, gate: {{text: '{gate}'}}}}\n"
    return spec(values=values, entry="gated.py:make", more=init)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def wait_at_gate(gate):
    """The process that has reached the gate."""
    marker = Path(f"{gate}.pid")
    wait_for(marker.exists)
    process = psutil.Process(int(marker.read_text()))
    marker.unlink()
    return process


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_here(*arguments, main=main):
    """The command line in this process, which is quicker. An escaping exception fails the test."""
    stdout, stderr = io.StringIO(), io.StringIO()
    handler, thresholds = signal.getsignal(signal.SIGTERM), gc.get_threshold()
    try:
        with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
            status = main(list(map(str, arguments)))
    except SystemExit as error:
        status = error.code
    finally:
        signal.signal(signal.SIGTERM, handler)
        gc.set_threshold(*thresholds)
    return Outcome(status, stdout.getvalue(), stderr.getvalue())


def write_spec(folder, content, name="spec.yaml"):
    write_files(folder, {"kernel.py": KERNEL})
    path = Path(folder, name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def expand_text(folder, content):
    (expansion,) = select([write_spec(folder, content)], Selection())
    return expansion


def live_files(bundle):
    """A bundle's bytes, without what earlier builds left beside it."""
    gc.collect()  # A bundle that this process has dropped counts as open until then.
    assert run_here("prune", bundle, "--keep", 0).status == 0
    return files_in(bundle)


class Project:
    """A folder of specs, with a cache and a bundle of its own beside it."""

    def __init__(self, root, files):
        self.root = Path(root)
        self.specs, self.out, self.cache = (self.root / n for n in ("specs", "out", "cache"))
        self.write({"kernel.py": KERNEL, **files})

    def write(self, files):
        write_files(self.specs, files)

    def arguments(self, *flags):
        """Later flags override these."""
        return ["build", self.specs, "--out", self.out, "--cache", self.cache, "-j", 1, *flags]

    def run(self, *flags, **options):
        return run_builder(*self.arguments(*flags), **options)

    def build(self, *flags, **options):
        """Why each variant was compiled, by (kernel, value)."""
        variants = json.loads(self.run("--json", *flags, **options).stdout)["variants"]
        return {
            (v["kernel"], v["params"].get("value")): v["reason"] for v in variants if v["reason"]
        }

    @contextlib.contextmanager
    def started(self, *flags, **options):
        command = [sys.executable, "-m", "builder", *map(str, self.arguments(*flags))]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT, **pipes | options) as process:
            try:
                yield process
            finally:
                process.kill()
