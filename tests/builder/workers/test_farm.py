"""Builds on a real Dask scheduler and workers, all on 127.0.0.1."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

from builder._inputs.toolchain import installed_compilers
from builder._workers.farm import upload as upload
from runtime._errors import UsageError
from tests.support.commands import ROOT, files_in, write_files
from tests.support.projects import (
    GATED,
    Project,
    expand_text,
    gated_spec,
    has_ended,
    spec,
    wait_at_gate,
    wait_for,
)

SCHEDULER = """
import asyncio
from distributed import Scheduler

async def serve():
    async with Scheduler(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0") as s:
        print(s.address, flush=True)
        await s.finished()

asyncio.run(serve())
"""
WORKER = """
import asyncio, sys
from distributed import Worker

async def serve():
    places = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", local_directory=".")
    async with Worker(sys.argv[1], nthreads=1, dashboard=False, memory_limit=0, **places) as w:
        print(w.address, flush=True)
        await w.finished()

asyncio.run(serve())
"""
ANOTHER_PYTHON = """
from distributed import versions
real = versions.get_system_info
versions.get_system_info = lambda: real() | {"python": "3.99.0.final.0"}
"""
NEVER_RETURNS = """
import threading
from builder._workers.farm import relay
relay.work = lambda *_: threading.Event().wait()
"""


class Farm(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.scheduler, self.address = self._start(SCHEDULER)

    def _start(self, script, *arguments, search=(ROOT,)):
        env = {"PYTHONPATH": ":".join(map(str, search)), "TMPDIR": str(self.folder)}
        process = subprocess.Popen(
            [sys.executable, "-c", script, *arguments],
            cwd=self.folder,
            env=os.environ | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self.enter_context(process)
        self.callback(process.kill)
        address = process.stdout.readline().strip()
        assert address.startswith("tcp://127.0.0.1:")
        return process, address

    def add_worker(self, *first, prelude=""):
        return self._start(prelude + WORKER, self.address, search=(*first, ROOT))


@pytest.fixture
def farm(tmp_path):
    with Farm(tmp_path / "farm") as farm:
        yield farm


def test_a_farm_gives_a_local_builds_bytes_with_a_worker_killed_and_no_shared_files(farm, tmp_path):
    gate, home = tmp_path / "gate", tmp_path / "client é"
    outside = {
        "pkg/__init__.py": "",
        "pkg/amount.txt": "5",
        "pkg/entry.py": f"""
            import pathlib, sys
            sys.path.insert(0, str(pathlib.Path(__file__).parents[1] / "common"))
            import inserted, searched, yaml
            from kernel import adding

            # On the farm, nothing may come from the client's own folders.
            on_farm = pathlib.Path("{gate}s").exists()
            for module in (inserted, searched, sys.modules["kernel"], sys.modules[__name__]):
                assert module.__file__.startswith("{home}") != on_farm
            fill = adding(int(pathlib.Path(__file__).with_name("amount.txt").read_text()))
        """,
        "common/inserted.py": "",
        "lib/searched.py": "",
    }
    write_files(home, outside)
    far = spec("far", 1, f"{home}/pkg/entry.py:fill", "[sm_80, sm_90a]")
    project = Project(
        home, {"a.yaml": gated_spec(gate, 2, [1, 2, 3]), "b.yaml": far, "gated.py": GATED}
    )
    env = {"PYTHONPATH": f"{ROOT}:{home}/lib"}
    project.run("--out", tmp_path / "local", "--cache", tmp_path / "local-cache", env=env)

    workers = [psutil.Process(farm.add_worker()[0].pid) for _ in range(2)]
    gate.touch()
    (tmp_path / "gates").touch()
    with project.started("--scheduler", farm.address, env=os.environ | env) as build:
        compiling = wait_at_gate(gate)
        workers.remove(victim := compiling.parent())
        victim.kill()
        wait_for(lambda: has_ended(compiling))
        gate.unlink()
        assert build.wait() == 0, build.stderr.read()
    assert files_in(project.out) == files_in(tmp_path / "local")
    assert not workers[0].children()
    assert project.build(env=env) == {}


def test_faults_stay_with_their_variant_and_other_sources_are_refused(farm, tmp_path):
    entry = """
        import os
        from kernel import fill

        def make(value):
            if value == 2:
                os._exit(3)
            if value == 3:
                import library
            if value == 4:
                import nowhere
            return fill
    """
    ours, theirs = (
        write_files(tmp_path / side / "site-packages", {"library.py": f"# {side}"}) for side in "ab"
    )
    text = spec(values=[1, 2, 3, 4, 5], entry="entry.py:make", more="init: {value: value}")
    project = Project(tmp_path, {"a.yaml": text, "entry.py": entry})
    worker, address = farm.add_worker(theirs)
    env = {"PYTHONPATH": f"{ROOT}:{ours}"}
    result = project.run("--scheduler", farm.address, "--json", status=1, env=env)
    crashed, other, missing = (f["message"] for f in json.loads(result.stdout)["failures"])
    assert crashed == f"on {address}, its worker crashed (exit status 3)."
    assert "other sources than this machine has: library.py" in other
    assert f'"{project.specs}/entry.py"' in missing
    assert "Install any other module" in missing
    project.write({"a.yaml": text.replace("2, 3, 4, 5", "6")})
    assert (
        "time limit" in project.run("--scheduler", farm.address, "--timeout", 0.3, status=1).stderr
    )
    assert worker.poll() is None
    assert not list(farm.folder.glob("**/cubinet-*/"))


def test_a_farm_is_sent_what_each_spec_imports_from_its_own_roots(farm, tmp_path):
    files = {}
    for name, amount in ("a", 1), ("b", 2):
        files[f"{name}.yaml"] = spec(name, 1, "library.entry:fill", more=f"import_roots: ../{name}")
        files[f"../{name}/amount.py"] = f"AMOUNT = {amount}"
        files[f"../{name}/library/entry.py"] = (
            "import amount, kernel; fill = kernel.adding(amount.AMOUNT)"
        )
    project = Project(tmp_path / "home", files)
    project.run("--out", tmp_path / "local", "--cache", tmp_path / "local-cache")
    farm.add_worker()
    assert "on this machine" not in project.run("--scheduler", farm.address).stderr
    assert files_in(project.out) == files_in(tmp_path / "local")
    assert len(list(project.out.glob("cubins/*"))) == 2


def test_workers_with_another_compiler_or_no_builder_are_refused(farm, tmp_path):
    project = Project(tmp_path, {"a.yaml": spec()})
    dsl = write_files(tmp_path / "other", {"cutlass/__init__.py": ""})
    _, other = farm.add_worker(prelude=f"import sys; sys.path.insert(0, {str(dsl)!r})")
    _, bare = farm.add_worker(prelude="import sys; sys.modules['builder'] = None")
    stderr = project.run("--scheduler", farm.address, status=1).stderr
    assert f"refusing the worker {other}: it has CuTe DSL" in stderr
    assert f"refusing the worker {bare}: it cannot import the builder" in stderr
    assert "Every worker of the farm was refused" in stderr
    assert not project.out.exists()
    farm.add_worker()
    assert len(project.build("--scheduler", farm.address)) == 2


@pytest.mark.skipif(installed_compilers() != [12, 13], reason="scripts/test-oldest has both")
def test_workers_use_the_compiler_that_the_client_chose(farm, tmp_path):
    project = Project(tmp_path, {"a.yaml": spec(values=1)})
    env = {"CUBINET_COMPILER": "cu12"}
    project.run("--out", tmp_path / "local", "--cache", tmp_path / "local-cache", env=env)
    farm.add_worker(prelude="import os; os.environ['CUBINET_COMPILER'] = 'cu13'")
    assert "warning" not in project.run("--scheduler", farm.address, env=env).stderr
    assert files_in(project.out) == files_in(tmp_path / "local")


def test_a_worker_on_another_python_is_sent_nothing_and_a_frozen_one_is_left(farm, tmp_path):
    (gate := tmp_path / "gate").touch()
    project = Project(tmp_path, {"a.yaml": gated_spec(gate, 1, 1), "gated.py": GATED})
    _, other = farm.add_worker(prelude=ANOTHER_PYTHON)
    stderr = project.run("--scheduler", farm.address, status=1).stderr
    assert f"refusing the worker {other}: it runs Python 3.99, and this machine runs" in stderr
    assert not list(farm.folder.glob("**/cubinet-*"))
    frozen, address = farm.add_worker(prelude=NEVER_RETURNS)
    stderr = project.run("--scheduler", farm.address, "--timeout", 0.1, status=1).stderr
    assert f"refusing the worker {address}: it gave no answer" in stderr
    assert frozen.poll() is None


def test_what_the_farm_cannot_mirror_is_compiled_here(farm, tmp_path):
    entry = """
        import pathlib, kernel
        fill = kernel.adding(int(pathlib.Path(__file__).with_name(".hidden").exists()))
    """
    files = {"a.yaml": spec(values=1, entry="e.py:fill"), "e.py": entry, ".hidden": ""}
    project = Project(tmp_path, files)
    _, address = farm.add_worker()
    stderr = project.run("--scheduler", farm.address).stderr
    assert f"on this machine, since .hidden differs on {address}" in stderr
    assert project.build() == {}


def test_a_build_waits_for_workers_can_be_interrupted_and_reports_a_lost_scheduler(farm, tmp_path):
    (gate := tmp_path / "gate").touch()
    project = Project(tmp_path, {"a.yaml": gated_spec(gate, 1, 1), "gated.py": GATED})
    stderr = project.run("--scheduler", farm.address, "--timeout", 0.1, status=1).stderr
    assert "no usable worker for 0.1 s" in stderr
    with project.started("--scheduler", farm.address) as build:
        assert any("has no workers" in line for line in build.stderr)
        farm.add_worker()
        compiling = wait_at_gate(gate)
        build.terminate()
        assert build.wait() == 130
    wait_for(lambda: has_ended(compiling), 100)
    env = os.environ | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "10s"}
    with project.started("--scheduler", farm.address, env=env) as build:
        wait_at_gate(gate)
        farm.scheduler.kill()
        stderr = build.stderr.read()
        assert build.wait() == 1
    assert "the connection was lost" in stderr
    assert "Traceback" not in stderr


def test_a_scheduler_that_is_not_there(tmp_path):
    project = Project(tmp_path, {"a.yaml": spec()})
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        env = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "1s"}
        assert "cannot reach" in project.run("--scheduler", address, status=1, env=env).stderr
    assert "expected an address" in project.run("--scheduler", "tcp://127.0.0.1:x", status=2).stderr


def test_a_upload_has_what_the_spec_leads_to_and_no_more(tmp_path, monkeypatch):
    sent = {
        "specs/data/table.bin": "",
        "near/named.py": "import neighbour, json",
        "near/neighbour.py": "def (",
    }
    withheld = ["near/unused.py", "specs/.env", "specs/cache/a", "specs/venv/pyvenv.cfg"]
    withheld += ["specs/out/manifest.json", "specs/out/cubins/a", "specs/__pycache__/a.pyc"]
    write_files(tmp_path, sent | dict.fromkeys(withheld, ""))
    more = "init: {f: [{call: '../near/named.py:f'}]}"
    jobs = expand_text(tmp_path / "specs", spec(more=more)).jobs
    files = upload.pack(jobs, tmp_path / "specs/cache").files
    expected = {*sent, "specs/kernel.py", "specs/spec.yaml"}
    assert {os.path.relpath(path, tmp_path) for path in files} == expected
    monkeypatch.setattr(upload, "MAX_UPLOAD_BYTES", 10)
    with pytest.raises(UsageError, match="a folder of its own"):
        upload.pack(jobs, tmp_path / "cache")
