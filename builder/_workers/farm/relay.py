"""What runs inside a Dask worker. It only relays: kernels are compiled in worker processes."""

import dataclasses
import pickle
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

from ..._errors import BuildError
from ..._inputs.hashes import FileHashes
from ..._inputs.toolchain import identify, installed_compilers
from ..._spec.jobs import Job
from ..outcome import Failure, Product
from ..process import WorkerProcess, worker_key
from .upload import Upload

_IDLE_SECONDS = 300.0  # A client that was killed never says that it has finished.

_lock = threading.Lock()
_areas: dict[str, "_BuildArea"] = {}


class _BuildArea:
    """One build's files and processes on this Dask worker."""

    def __init__(self, build: str, home: Path, wanted: str) -> None:
        self._build = build
        self._memo = home / "cubinet-hashes.json"
        hashes = FileHashes(self._memo)
        # The client chooses among this machine's compilers.
        self.installed = [identify(hashes, cuda) for cuda in installed_compilers()]
        self.cuda = next((each.cuda for each in self.installed if repr(each) == wanted), None)
        hashes.save()
        self._root = Path(tempfile.mkdtemp(prefix="cubinet-", dir=home)).resolve()
        self._lock = threading.Lock()
        self._searches: dict[str, list[str]] = {}  # by upload
        self._idle: list[WorkerProcess] = []
        self._busy: set[WorkerProcess] = set()
        self._timer: threading.Timer | None = None
        self._closed = False
        self._restart_timer()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._busy and not self._closed:
            self._timer = threading.Timer(_IDLE_SECONDS, finish, [self._build])
            self._timer.daemon = True
            self._timer.start()

    def has(self, digest: str, upload: Upload | None) -> bool:
        with self._lock:
            if upload and digest not in self._searches and not self._closed:
                root = self._root / digest[:16]
                for name, content in upload.files.items():
                    path = Path(f"{root}{name}")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                self._searches[digest] = [f"{root}{folder}" for folder in upload.search]
            return digest in self._searches

    def _take(self, job: Job, search: list[str]) -> WorkerProcess:
        worker = next((each for each in self._idle if each.key == worker_key(job)), None)
        if worker:
            self._idle.remove(worker)
        elif self._idle:  # There are never more processes than Dask has threads.
            self._idle.pop(0).close()
        worker = worker or WorkerProcess(job, self._memo, search, self.cuda)
        self._busy.add(worker)
        self._restart_timer()
        return worker

    def build(self, job: Job, digest: str, timeout: float) -> Product | Failure:
        root = self._root / digest[:16]
        job = dataclasses.replace(job, folder=Path(f"{root}{job.folder}"))
        with self._lock:
            if self._closed:
                return Failure("the build has ended.")
            worker = self._take(job, self._searches[digest])
        try:
            outcome = worker.build(job, timeout)
        finally:
            with self._lock:
                self._busy.remove(worker)
                if worker.usable and not self._closed:
                    self._idle.append(worker)
                else:
                    worker.close()
                self._restart_timer()
        if isinstance(outcome, Failure):
            return Failure(outcome.message.replace(str(root), ""))
        return outcome

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._restart_timer()
            for worker in self._busy:
                worker.kill()
            while self._idle:
                self._idle.pop().close()
            shutil.rmtree(self._root, ignore_errors=True)


def work(home: str, build: str, toolchain: str, order: bytes) -> tuple[str, Any]:
    """Gives ("done", a pickled outcome), ("refused", why) or ("needs sources", None).

    `order` stays pickled until the builders are known to be the same, so this signature is the
    whole protocol between versions.
    """
    try:
        with _lock:
            area = _areas[build] = _areas.get(build) or _BuildArea(build, Path(home), toolchain)
        if area.cuda is None:
            return "refused", f"it has {'; and '.join(map(str, area.installed))}"
        job, digest, upload, timeout = pickle.loads(order)
        if not area.has(digest, upload):
            return "needs sources", None
        return "done", pickle.dumps(area.build(job, digest, timeout))
    except (BuildError, OSError) as error:
        return "refused", str(error)


def finish(build: str) -> None:
    with _lock:
        area = _areas.pop(build, None)
    if area:
        area.close()
