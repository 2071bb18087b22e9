"""Many targets in one build, and what a build shows."""

import contextlib
import fcntl
import json
import os
import pty
import re
import struct
import termios

import pytest

import runtime
from builder._workers.job_queue import JobQueue
from builder._workers.machine import default_workers
from builder._workers.process import worker_key
from tests.support.commands import run_python, write_files
from tests.support.projects import Project, expand_text, spec
from tests.support.stored import stored_variants

TARGETS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_100f", "sm_120a"]
SPILLING = """
import cutlass
from cutlass import cute


@cute.kernel
def shuffle(out, size: cutlass.Constexpr):
    shared = cutlass.memory.SmemAllocator().allocate_tensor(cutlass.Int32, cute.make_layout(64))
    local = cute.make_rmem_tensor(size, cutlass.Int32)
    for index in range(size):
        local[index] = out[0] * index
    shared[cute.arch.thread_idx()[0]] = local[out[0] % size]
    cute.arch.barrier()
    out[0] = shared[1]


@cute.jit
def spill(out, value: cutlass.Constexpr, stream):
    shuffle(out, value).launch(grid=1, block=64, stream=stream)
"""


def test_six_targets_in_one_build_each_get_their_own_code(tmp_path):
    project = Project(tmp_path, {"a.yaml": spec(values=1, targets=TARGETS)})
    project.run("-j", 2, "--ptx", tmp_path / "ptx")
    variants = stored_variants(runtime.load(project.out)["fill"])
    assert [str(variant.target) for variant in variants] == TARGETS
    for variant in variants:
        image = variant.read_cubin()
        (flags,) = struct.unpack_from("<I", image, 48)
        assert (flags >> 8 if image[8] >= 8 else flags) & 0xFF == variant.target.sm
        (ptx,) = (tmp_path / "ptx").glob(f"*.{variant.target}.*")
        assert re.search(r"(?m)^\.target (\w+)", ptx.read_text())[1] == str(variant.target)
    assert len({variant.read_cubin() for variant in variants}) == 6


def test_a_worker_keeps_to_one_target_and_workers_spread_over_them(tmp_path):
    queue = JobQueue(expand_text(tmp_path, spec(targets=TARGETS[:2])).jobs)
    first = queue.take(None, [])
    second = queue.take(None, [worker_key(first)])
    assert worker_key(first) != worker_key(second)
    assert queue.take(worker_key(second), []).target == second.target
    assert queue.take(worker_key(second), []).target == first.target
    assert not queue


def test_the_table_the_plain_lines_and_the_spill_warning(tmp_path):
    spilling = spec("spill", "[1, 512]", "spilling.py:spill")
    project = Project(tmp_path, {"a.yaml": f"{spec()}---\n{spilling}", "spilling.py": SPILLING})
    result = project.run()
    assert "\r" not in result.stderr
    lines = result.stderr.splitlines()
    assert lines[:2] == [
        "4 variants: 0 in the cache, 4 to compile",
        "[1/4] built fill[value=1] for sm_90a",
    ]
    (warning,) = [line for line in lines if line.startswith("warning")]
    assert "spill: 1 variant(s) spill" in warning
    spilt = re.search(r"spill\[value=512\] for sm_90a, with (\d+) bytes", warning)[1]
    assert int(spilt) >= 512 * 4
    header, *rows, last = [re.split(" {2,}", line) for line in result.stdout.splitlines()]
    fill, spill = (dict(zip(header, row, strict=True)) for row in rows)
    assert (fill["variants"], fill["spills"], fill["shared memory"]) == ("2", "0", "0")
    assert (spill["spills"], spill["shared memory"]) == (f"0-{spilt}", "256")
    bundle = runtime.load(project.out)
    assert int(fill["bytes"]) == sum(
        len(variant.read_cubin()) for variant in stored_variants(bundle["fill"])
    )
    assert last == [f"{project.out}: {bundle.digest}"]
    again = project.run("--json")
    report = json.loads(again.stdout)
    assert warning in again.stderr
    assert report["digest"] == bundle.digest
    assert str(report["variants"][0]["registers"]) == fill["registers"]


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    shown = b""
    with Project(tmp_path, {"a.yaml": spec()}).started(stderr=theirs) as build:
        os.close(theirs)
        with contextlib.suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
        assert build.wait() == 0
        assert build.stdout.read().startswith("kernel")
    assert re.search(rb"\r +50%\|.*\| 1/2 .*fill\[value=1\]", shown)
    assert b"built" not in shown


@pytest.mark.parametrize(
    ("cpu", "memory", "workers"),
    [("max 100000", "max", 64), ("250000 100000", "max", 3), ("max 100000", 5 << 29, 2)],
)
def test_the_number_of_workers_follows_a_containers_limits(
    tmp_path, monkeypatch, cpu, memory, workers
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 20)
    write_files(tmp_path, {"cpu.max": cpu, "memory.max": str(memory)})
    assert default_workers(tmp_path) == workers


def test_the_benchmark_of_unchanged_builds_runs():
    result = run_python("-m", "benchmarks.build", "unchanged", "--count", 8)
    assert re.search(r"(?m)^8 .* no$", result.stdout)
