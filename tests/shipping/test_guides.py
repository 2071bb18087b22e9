"""Runs the examples of docs/guides/packaging.md and docs/guides/deployment.md."""

import json
import os
import re
import shlex
import shutil
import sys

import pytest
import yaml

import runtime
from tests.shipping.tools import SPECS, borrow_dependencies, tool
from tests.support.commands import ROOT
from tests.support.docs import code_blocks
from tests.support.serving import bare_environment, pip, run


@pytest.fixture
def shell(cubinet_wheel, registry, tmp_path):
    """Runs a block where Cubinet is installed, with our own registry for the example one."""
    python = bare_environment(tmp_path / "venv")
    pip(python, "install", "--no-deps", cubinet_wheel)
    borrow_dependencies(python)
    tool("umoci")
    prelude = f"""
        pip() {{ {shlex.quote(sys.executable)} -m pip --python {python} "$@" --no-index; }}
        skopeo() {{ {tool("skopeo")} "$@" --src-tls-verify=false --dest-tls-verify=false; }}
    """

    def run_block(text, **env):
        script = prelude + text.replace("registry.example.com", registry)
        path = f"{python.parent}:{os.environ['PATH']}"
        return run("bash", "-euc", script, cwd=tmp_path, env={"PATH": path, **env})

    return run_block


def test_packaging(shell, shipped_bundle, tmp_path):
    shutil.copytree(shipped_bundle, tmp_path / "artifacts")
    page, session = (ROOT / "docs/guides/packaging.md").read_text(), ""
    for language, text in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```$", page):
        if language == "python":
            session += text
            text = f"python -c {shlex.quote(session)}"
        shell(text)
    digests = {runtime.load(tmp_path / name).digest for name in ("kernels", "unpacked/rootfs")}
    assert digests == {runtime.load(shipped_bundle).digest}
    kept = runtime.load(tmp_path / "small")["rmsnorm"].variants
    assert {(v.target, v.params["dtype"], v.params["hidden"]) for v in kept} == {
        ("sm_90a", "bf16", 4096)
    }


def test_deployment(shell, tmp_path, driver_env):
    page = "docs/guides/deployment.md"
    shutil.copytree(
        SPECS, tmp_path / "specs", ignore=shutil.ignore_patterns("dispatch.yaml", "sh*")
    )
    (pipeline,), (manifest,), (start,) = (code_blocks(page, x) for x in ("sh", "yaml", "python"))
    shell(pipeline)
    report = json.loads((tmp_path / "pack.json").read_text())
    for key in ("digest", "image_digest"):
        manifest = manifest.replace(f"${{{key.upper()}}}", report[key])
    pod = yaml.safe_load(manifest)["spec"]["template"]["spec"]
    env = {item["name"]: item["value"] for item in pod["containers"][0]["env"]}
    assert env["KERNELS"] == pod["containers"][0]["volumeMounts"][0]["mountPath"]
    shell(f"skopeo copy docker://{pod['volumes'][0]['image']['reference']} oci:node:x")
    shell("umoci unpack --rootless --image node:x volume")
    env |= {"KERNELS": "volume/rootfs", **driver_env}
    started = shell(f"python -c {shlex.quote(start + 'print(bundle.digest)')}", **env)
    assert started.stdout.strip() == report["digest"]
