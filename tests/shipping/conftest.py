import fcntl
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.shipping.tools import SPECS, copy_of_the_tree, tool
from tests.support.commands import ROOT, run_builder
from tests.support.serving import run


@pytest.fixture(scope="session")
def make_once(run_folder):
    """`make_once(name, fill)` gives a folder that `fill` filled, in this worker or another."""

    def make(name, fill):
        folder = run_folder / f"shipping-{name}"
        with (run_folder / f"shipping-{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                fill(folder)
                (folder / "done").touch()
        return folder

    return make


@pytest.fixture(scope="session")
def bundle(build_once):
    return build_once("shipping", SPECS)


@pytest.fixture(scope="session")
def changed_bundle(make_once):
    """The same, but for `shift`: a variant gone, one new, and a narrower signature."""

    def fill(folder):
        spec = shutil.copytree(SPECS, folder / "specs") / "shift.yaml"
        text = spec.read_text().replace("[1, 2]", "[1, 7]").replace("n: {}", "n: {max: 999}")
        spec.write_text(text)
        run_builder("build", spec.parent, "--out", folder / "bundle")

    return make_once("changed", fill) / "bundle"


@pytest.fixture(scope="session")
def distributions(make_once):
    """Cubinet's sdist, and the wheel that is built from that sdist."""

    def fill(folder):
        source = copy_of_the_tree(folder / "source")
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)

    folder = make_once("distributions", fill)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def cubinet_wheel(distributions):
    return distributions[1]


@pytest.fixture(scope="session")
def portable_wheel(make_once):
    def fill(folder):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        run(ROOT / "scripts/build-wheel", folder, env={"PATH": path})

    return next(make_once("portable", fill).glob("*.whl"))


@pytest.fixture
def registry(tmp_path):
    """The address of a real registry on the loopback interface."""
    program = tool("docker-registry")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()
    config = tmp_path / "registry.yaml"
    config.write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {tmp_path}/registry}}}}\n"
        f"http: {{addr: '{host}:{port}'}}\n"
    )
    log = tmp_path / "registry.log"
    with log.open("w") as file:
        server = subprocess.Popen([program, "serve", config], stdout=file, stderr=file)
    try:
        # Its own word, since another process may have taken the port.
        while "listening on" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)
        yield f"{host}:{port}"
    finally:
        server.kill()
        server.wait()
