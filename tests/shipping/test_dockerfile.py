"""Follows examples/Dockerfile with no Docker: each stage is a folder that holds its paths."""

import json
import re
import shutil
import subprocess

from tests.shipping.tools import copy_of_the_tree
from tests.support.commands import ROOT
from tests.support.sampling import narrow_default_build
from tests.support.serving import NOBODY, container, run

ARGUMENTS = {"TARGETS": "sm_90a", "KERNELS": "rmsnorm"}


def stages():
    text = (ROOT / "examples/Dockerfile").read_text().replace("\\\n", "")
    found = []
    for word, rest in re.findall(r"(?m)^([A-Z]+) (.*)$", text):
        if word == "FROM":
            found.append([])
        else:
            found[-1].append((word, rest))
    return found


def moved(text, root):
    return re.sub(r'(?<![^\s"])/(?=\w)', f"{root}/", text)


def follow(steps, root, context, earlier, path):
    """Gives what the stage says of its container: ENV, USER and CMD."""
    config = {"ENV": {}}
    for word, rest in steps:
        if word == "RUN":
            run("sh", "-c", moved(rest, root), env={**ARGUMENTS, "PATH": path})
        elif word == "COPY":
            *flags, source, target = rest.split()
            source = (earlier if flags == ["--from=build"] else context) / source.lstrip("/")
            (root / target[1:]).parent.mkdir(parents=True, exist_ok=True)
            run("cp", "-a", source, root / target[1:])
        elif word == "ENV":
            config["ENV"].update([rest.split("=")])
        elif word == "ARG":
            assert rest.partition("=")[0] in ARGUMENTS
        else:
            assert word in ("USER", "CMD")
            config[word] = moved(rest, root)
    return config


def size_of(folder):
    return int(run("du", "--summarize", "--bytes", folder).stdout.split()[0])


def test_both_stages(tmp_path):
    first, second = stages()
    context, build = copy_of_the_tree(tmp_path / "context"), tmp_path / "build"
    narrow_default_build(context / "specs")
    with container() as serving:
        (tmp_path / "bin").mkdir()
        # With a link, the environments would look for the standard library beside it.
        (tmp_path / "bin/python").write_text(f'#!/bin/sh\nexec "{serving.base_python}" "$@"\n')
        (tmp_path / "bin/python").chmod(0o755)
        path = f"{tmp_path}/bin:/usr/local/bin:/usr/bin:/bin"
        try:
            follow(first, build, context, None, path)
            config = follow(second, serving.root, context, build, path)
            assert size_of(serving.root / "opt") < size_of(build / "opt/build") / 10
        finally:
            shutil.rmtree(build, ignore_errors=True)

        installed = serving.root.glob("opt/serve/lib/*/site-packages/*.dist-info")
        names = {folder.name.partition("-")[0] for folder in installed} - {"cuda_pathfinder"}
        assert names == {"cubinet", "cubinet_kernels", "cuda_bindings"}
        assert config["USER"] == f"{NOBODY}:{NOBODY}"

        source = ROOT / "tests/support/memory_driver.c"
        flags = ["-O2", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1,-Bsymbolic"]
        subprocess.run(
            ["cc", *flags, "-o", serving.root / "libcuda.so.1", source, "-lm"], check=True
        )
        serving.seal()
        before, env = serving.state(), {**config["ENV"], "LD_LIBRARY_PATH": serving.root}
        result = serving.run(*json.loads(config["CMD"]), env=env)
        assert "rmsnorm matches the reference (native evaluator" in result.stdout, result.stderr
        assert serving.state() == before

        idle = serving.run(*json.loads(config["CMD"]), env={**env, "LAUNCHES_DO_NOTHING": "1"})
        assert idle.returncode == 1
        assert "values differ from the reference" in idle.stderr
