"""A variant fails alone, and whatever ends a build leaves the old bundle or a whole new one."""

import contextlib
import errno
import gc
import itertools
import json
import os
import re
import resource
import shlex
import shutil
import signal

import psutil
import pytest

import runtime
from builder._build.cache import Cache
from builder._bundle.contents import read_contents
from builder._bundle.prune import prune
from builder._bundle.publish import publish
from builder._workers.pool import run_locally
from builder._workers.process import WorkerProcess
from runtime._formats.family import bundle_files
from runtime._formats.store import open_store
from tests.support.commands import files_in, run_python
from tests.support.projects import (
    GATED,
    Project,
    expand_text,
    gated_spec,
    has_ended,
    live_files,
    spec,
    wait_at_gate,
    wait_for,
)

FAULTY = """
import ctypes, os, resource
from cutlass import cute
from kernel import fill


@cute.jit
def mistyped(out, value, stream):
    out.no_such_attribute


def make(value):
    if value == "it's raising":
        raise ValueError("no tile of that size")
    if value == "crash":
        print("about to crash")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if value == "exit":
        os._exit(3)
    return mistyped if value == "trace" else fill
"""


def whole_digest(folder):
    """Reads and checks every file, as a server would."""
    store = open_store(folder)
    for place in bundle_files(store).values():
        store.read(*place)
    return store.digest


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its cache has the values 1 to 8, and its bundle only the first."""
    project = Project(tmp_path_factory.mktemp("faults"), {"a.yaml": spec(values=[*range(1, 9)])})
    project.run("--out", project.root / "full")
    project.write({"a.yaml": spec(values=1)})
    project.run()
    return project


@pytest.fixture
def project(original, tmp_path):
    shutil.copytree(original.root, tmp_path / "a project")
    return Project(tmp_path / "a project", {})


def test_variants_that_raise_or_crash_fail_alone_and_can_be_reproduced(original, project):
    def write(values):
        text = spec("faulty", values, "faulty.py:make", more="init: {value: value}")
        project.write({"b.yaml": text.replace("const: value", "const: 1"), "faulty.py": FAULTY})

    write("[first, it's raising, crash, exit, trace, last]")
    result = run_python("-m", "builder", *project.arguments("--json"), status=1)
    failures = json.loads(result.stdout)["failures"]
    expected = {
        "it's raising": ["ValueError: no tile of that size", 'faulty.py", line 13'],
        "crash": ["SIGSEGV", "about to crash"],
        "exit": ["exit status 3"],
        "trace": ["no_such_attribute"],
    }
    assert [f["variant"] for f in failures] == [f"faulty[value={v}] for sm_90a" for v in expected]
    for failure, words in zip(failures, expected.values(), strict=True):
        assert all(word in failure["message"] and word in result.stderr for word in words)
        assert f"To reproduce: {failure['reproduce']}\n" in result.stderr
    assert "4 of 7 variants failed" in result.stderr
    assert files_in(project.out) == files_in(original.out)

    for failure in failures[:2]:
        again = run_python(*shlex.split(failure["reproduce"])[1:], status=1, cwd=project.root)
        assert (
            f"{failure['variant']} failed:\n  {failure['message'].splitlines()[0]}" in again.stderr
        )
        assert "1 of 1 variants failed" in again.stderr
    write("[first, last]")
    assert project.build() == {}


def test_a_hang_is_stopped_at_the_time_limit_with_all_that_it_started(tmp_path):
    """The limit is short only for the job that hangs, so that a slow machine cannot fail this."""

    gate = tmp_path / "gate"
    gate.touch()
    hanging = GATED.replace("os.getpid()", "subprocess.Popen(['sleep', '600']).pid")
    (tmp_path / "gated.py").write_text(f"import subprocess\n{hanging}")
    fine, hangs = expand_text(tmp_path, gated_spec(gate, 2, [1, 2])).jobs
    with contextlib.closing(WorkerProcess(fine, None)) as worker:
        assert worker.build(fine, 500).cubin
        assert "time limit of 0.5 s" in worker.build(hangs, 0.5).message
        child = wait_at_gate(gate)
        assert not worker.usable
    wait_for(lambda: has_ended(child))
    outcomes = [outcome.message for _, outcome in run_locally([hangs, hangs], 1, 0.2, None)]
    assert ["time limit" in message for message in outcomes] == [True, True]


def test_a_timed_out_variant_is_named_with_its_limit_and_the_rest_are_kept(original, project):
    (gate := project.root / "gate").touch()
    project.write({"gated.py": GATED, "b.yaml": gated_spec(gate, 2, 2).replace("fill", "slow")})
    stderr = project.run("--timeout", 0.5, status=1).stderr
    assert "slow[value=2] for sm_90a failed:\n  it was stopped at the time limit of 0.5 s" in stderr
    assert re.search(r" --timeout 0\.5 .* --only slow --target sm_90a --variant value=2\n", stderr)
    assert "1 of 2 variants failed" in stderr
    assert files_in(project.out) == files_in(original.out)


@pytest.mark.parametrize(
    ("how", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_a_build_that_is_stopped_keeps_the_bundle_and_its_work_and_leaves_no_worker(
    original, project, how, status
):
    def hear_interrupts():  # A shell's background jobs inherit "ignore".
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    (gate := project.root / "gate").touch()
    project.write({"gated.py": GATED, "a.yaml": gated_spec(gate, 2, [1, 2])})
    env = os.environ | {"TMPDIR": str(project.root)}
    with project.started(preexec_fn=hear_interrupts, env=env) as build:
        assert any(line.startswith("[1/2] built") for line in build.stderr)
        worker = wait_at_gate(gate)
        build.send_signal(how)
        assert build.wait(60) == status
        assert "Traceback" not in build.stderr.read()
    wait_for(lambda: has_ended(worker))
    assert how == signal.SIGKILL or not list(project.root.glob("cubinet-*"))
    assert files_in(project.out) == files_in(original.out)
    project.write({"a.yaml": gated_spec(gate, 2, [1])})
    assert project.build() == {}


def test_a_signal_that_lands_on_a_thread_of_the_pool_stops_the_build(project):
    (gate := project.root / "gate").touch()
    project.write({"gated.py": GATED, "a.yaml": gated_spec(gate, 2, [2])})
    with project.started() as build:
        wait_at_gate(gate)
        others = {thread.id for thread in psutil.Process(build.pid).threads()} - {build.pid}
        os.kill(max(others), signal.SIGTERM)  # Linux prefers the thread that is named.
        assert build.wait(60) == 130


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
def test_a_fault_at_any_write_leaves_the_old_bundle_or_the_new(
    original, project, monkeypatch, error
):
    new, old = read_contents(project.root / "full"), whole_digest(project.out)
    seen = set()
    for healthy in itertools.count():
        calls = itertools.count()

        def fsync(descriptor, calls=calls, healthy=healthy):
            if next(calls) == healthy:
                raise error

        folder = shutil.copytree(project.out, project.root / f"out-{healthy}")
        monkeypatch.setattr(os, "fsync", fsync)
        try:
            publish(folder, lambda: new)
            break
        except type(error):
            seen.add(whole_digest(folder))
            gc.collect()  # That closes it, so that only `keep` protects it below.
            assert not list(folder.rglob("*.partial"))
        publish(folder, lambda: new)
        assert prune(folder, 1).kept_manifests == 1
        assert files_in(original.out).keys() <= files_in(folder).keys()
    assert healthy > 8
    assert seen == {old, new.digest}


def test_a_disk_that_refuses_writes_gives_a_message_and_the_old_bundle(original, project):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    project.write({"a.yaml": spec(values=[1, 2, 3])})
    stderr = project.run(status=1, preexec_fn=limit).stderr
    assert f"error: {project.out}/cubins/" in stderr
    assert "No bundle was changed" in stderr
    assert files_in(project.out) == files_in(original.out)
    project.write({"a.yaml": spec(values=9)})
    assert "error: " in project.run(status=1, preexec_fn=limit).stderr
    assert files_in(project.out) == files_in(original.out)


def test_eight_racing_builds_show_readers_only_whole_bundles(project):
    racers = [Project(project.root / str(n), {"a.yaml": spec(values=[1, n])}) for n in range(2, 10)]
    racers[0].write({"a.yaml": spec(values=[2, 9])})  # Two of them compile the same variant.
    shared = ["--out", project.out, "--cache", project.cache]
    allowed, seen = {whole_digest(project.out)}, set()
    with contextlib.ExitStack() as stack:
        builds = [stack.enter_context(racer.started(*shared)) for racer in racers]

        def all_ended():
            seen.add(whole_digest(project.out))
            if seen - allowed:
                for victim in builds[2:4]:
                    victim.kill()
                prune(project.out, 1)
            return all(build.poll() is not None for build in builds)

        wait_for(all_ended)
        assert all(build.returncode == 0 for build in builds[:2] + builds[4:])
    for racer in racers:
        assert racer.build("--cache", project.cache) == {}
    digests = {whole_digest(racer.out): racer for racer in racers}
    assert seen <= allowed | digests.keys()
    assert live_files(project.out) == files_in(digests[whole_digest(project.out)].out)


def test_racing_builds_of_different_kernels_all_end_up_in_the_bundle(project):
    (job,) = expand_text(project.specs, spec(values=1)).jobs
    ((_, product),) = run_locally([job], 1, 500, None)
    (project.specs / "spec.yaml").unlink()
    names, cache = [f"k{n}" for n in range(8)], Cache(project.cache)
    for name in names:
        cache.add(expand_text(project.root / "scratch", spec(name, 1)).jobs[0], product)
    project.write({"b.yaml": "---\n".join(spec(name, 1) for name in names)})
    with contextlib.ExitStack() as stack:
        builds = [stack.enter_context(project.started("--only", name)) for name in names]
        assert [build.wait() for build in builds] == [0] * 8
    assert list(runtime.load(project.out)) == ["fill", *names]
