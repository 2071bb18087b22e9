"""A serving container without a container: a bare environment, read-only, and a user of no name."""

import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

NOBODY = 65532  # in no passwd file, as under Kubernetes
_FOR_THE_DRIVER = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")


def run(*command, status=0, env=None, **options):
    """Runs a tool with nothing of the checkout on its path. `status=None` accepts any."""
    inherited = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "PYTHONHOME")}
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env={**inherited, **{k: str(v) for k, v in (env or {}).items()}},
        **{"cwd": "/", "timeout": 550, **options},
    )
    assert status in (None, result.returncode), f"{command}\n{result.stdout}\n{result.stderr}"
    return result


def pip(python, *arguments, **options):
    """Our own pip, working on an environment that has none."""
    return run(sys.executable, "-m", "pip", "--python", python, *arguments, **options)


def bare_environment(folder, python=sys.executable):
    run(python, "-m", "venv", "--without-pip", folder)
    return Path(folder, "bin/python")


def _as_nobody():
    return {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


def _nobody_can_run(python):
    with contextlib.suppress(OSError):
        return not run(python, "-c", "import ctypes", status=None, **_as_nobody()).returncode
    return False


def _copy_interpreter(python, prefix):
    library = Path(sysconfig.get_path("stdlib"))
    unused = shutil.ignore_patterns("site-packages", "test", "idlelib", "config-*", "*.opt-?.pyc")
    shutil.copytree(library, prefix / "lib" / library.name, ignore=unused)
    for shared in library.parent.glob("*.so*"):
        if shared.is_file():
            shutil.copy(shared, prefix / "lib")
    (prefix / "bin").mkdir()
    return Path(shutil.copy(python, prefix / "bin"))


class Container:
    """Fill `root`, call `seal`, then `run`."""

    def __init__(self, root):
        self.root = root
        self.base_python = Path(sys.executable).resolve()
        self._libraries = []
        if not _nobody_can_run(self.base_python):  # It may lie in root's home.
            self.base_python = _copy_interpreter(self.base_python, root / "python")
            self._libraries.append(str(root / "python/lib"))

    def seal(self):
        run("chmod", "-R", "a+rX,a-w", self.root)

    def state(self):
        return {path: path.lstat().st_mtime_ns for path in self.root.rglob("*")}

    def run(self, *command, env=None, as_nobody=True):
        """With no HOME, an empty PATH and a working folder that cannot be written."""
        variables = {name: os.environ[name] for name in _FOR_THE_DRIVER if name in os.environ}
        variables |= {"PATH": "", "CUDA_DISABLE_JIT": "1", **(env or {})}
        if libraries := [*filter(None, [variables.get("LD_LIBRARY_PATH")]), *self._libraries]:
            variables["LD_LIBRARY_PATH"] = ":".join(map(str, libraries))
        return subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            timeout=300,
            cwd=self.root,
            env=variables,
            **(_as_nobody() if as_nobody else {}),
        )


@contextlib.contextmanager
def container():
    # Not under pytest's folder or TMPDIR, which other users may not enter.
    root = Path(tempfile.mkdtemp(prefix="cubinet-", dir="/tmp"))
    try:
        yield Container(root)
    finally:
        run("chmod", "-R", "u+w", root)
        shutil.rmtree(root)
