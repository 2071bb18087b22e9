"""The parent's side of one worker process. Its environment is part of the builder's identity."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Hashable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from .._inputs.sources import OWN_ROOT
from .._inputs.toolchain import chosen_compiler
from .._spec.jobs import Job
from .outcome import Failure, Product, Reply

# All else is withheld, since native code could read it behind the cache's back.
INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE"),
    *("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE", "PYTHONNOUSERSITE"),
)
_OUTPUT_TO_SHOW = 3000
# The worker must run this very builder, wherever it was started from.
_START = """
import gc, sys
gc.disable()  # until the imports are done
sys.path.insert(0, sys.argv[3])
import runtime, builder
del sys.path[0]
import builder._inputs.sources  # notes the search path before a library can change it
from builder._workers.compiler import load_compiler
load_compiler(int(sys.argv[6]))
from builder._compile.worker import serve
serve(int(sys.argv[1]), sys.argv[2], int(sys.argv[4]), sys.argv[5])
"""


def worker_key(job: Job) -> Hashable:
    """Jobs with equal keys can share a process. Mixing targets in one corrupts cubins."""
    facts = (*job.device.items(), *job.active_clusters.items())
    settings = (tuple(job.env.items()), facts, job.inputs, job.import_roots)
    modules = frozenset(reference.module for reference in job.references)
    # A captured variant is built in a copy of the process, so it leaves nothing for the next.
    family = (*job.captured.device.items(), job.captured.clusters) if job.captured else job.kernel
    return job.target, job.folder, family, settings, modules


def worker_environment(job: Job, scratch: str, search: Sequence[str] = ()) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in INHERITED if name in os.environ}
    if search:
        inherited["PYTHONPATH"] = ":".join(filter(None, [*search, inherited.get("PYTHONPATH")]))
    return {
        **inherited,
        **dict.fromkeys(("QUACK_ARCH", "FLASH_ATTENTION_ARCH"), str(job.target.sm)),
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NO_COLOR"), "1"),
        "PYTHONHASHSEED": "0",
        "TMPDIR": scratch,
        **job.env,
        **dict.fromkeys(("CUTE_DSL_ARCH", "CUTE_EXPERIMENTAL_DSL_ARCH"), str(job.target)),
        "CUDA_VISIBLE_DEVICES": "",  # A GPU on the build machine must not change the result.
    }


class WorkerProcess:
    def __init__(
        self, first: Job, memo: Path | None, search: Sequence[str] = (), cuda: int | None = None
    ) -> None:
        """For a farm's client, `search` has folders to import from, ahead of this machine's own,
        and `cuda` is its choice of compiler."""
        cuda = cuda or chosen_compiler()
        self.key = worker_key(first)
        self.usable = True
        self._scratch = tempfile.mkdtemp(prefix="cubinet-")
        self._output = Path(self._scratch, "output")
        ours, theirs = socket.socketpair()
        # -B: a build leaves nothing beside the user's sources.
        # -u: what a kernel prints just before a crash is what explains it.
        command = [sys.executable, "-BPu", "-c", _START, theirs.fileno(), memo or "", OWN_ROOT]
        command += [time.time_ns(), self._scratch, cuda]
        with theirs, self._output.open("ab") as output:
            self._process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env=worker_environment(first, self._scratch, search),
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())

    def build(self, job: Job, timeout: float) -> Product | Failure:
        self.usable = False
        try:
            self._connection.send(job)
            if not self._connection.poll(timeout):
                return self._failure(
                    f"it was stopped at the time limit of {timeout:g} s. Raise it with --timeout."
                )
            reply: Reply = self._connection.recv()
        except (EOFError, OSError):
            return self._failure(f"its worker crashed ({self._ending()}).")
        self.usable = not reply.needs_restart
        if isinstance(reply.outcome, Failure):
            return self._failure(reply.outcome.message)
        os.truncate(self._output, 0)
        return reply.outcome

    def _ending(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self._kill_group()
        status = self._process.wait()
        names = {-int(each): each.name for each in signal.Signals}
        return names.get(status, f"exit status {status}")

    def _failure(self, message: str) -> Failure:
        with self._output.open("rb") as output:
            output.seek(max(self._output.stat().st_size - _OUTPUT_TO_SHOW, 0))
            printed = output.read().decode(errors="replace").strip()
        return Failure(f"{message}\nIts last output:\n{printed}" if printed else message)

    def kill(self) -> None:
        """Safe from any thread. It also ends whatever the kernel's code has started."""
        if self._process.returncode is None:
            self._kill_group()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._connection.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
