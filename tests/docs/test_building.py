"""The examples and tables of docs/reference/spec.md and docs/guides/building.md are true."""

import re
import shutil
import subprocess

import pytest

import runtime
from builder._spec import args, expansion, expressions, formulas, operators, parser
from builder._spec import yaml_nodes as nodes
from runtime._formats import signature as _signature
from runtime._formats.dtypes import DTYPES
from tests.support.commands import ROOT, files_in, run_builder
from tests.support.docs import code_blocks, shell_environment

SPEC = (ROOT / "docs/reference/spec.md").read_text()
KERNELS = {
    "rmsnorm": ("specs/rmsnorm/kernel.py", "dtype=bf16", "hidden=1024", "fused=true"),
    "groups": ("tests/kernels/probes/echo.py", "mode=FANCY"),
    "scale": ("builder/_starter/kernel.py",),
}


@pytest.mark.parametrize("text", code_blocks("docs/reference/spec.md", "yaml"), ids=KERNELS)
def test_each_example_spec_builds(tmp_path, text):
    name = re.search(r"(?m)^name: (\w+)", text)[1]
    source, *settings = KERNELS[name]
    shutil.copy(ROOT / source, tmp_path)
    (tmp_path / "spec.yaml").write_text(text)
    flags = [f"--variant={setting}" for setting in settings]
    result = run_builder("build", ".", "--target", "sm_90a", *flags, cwd=tmp_path)
    assert re.search(rf"(?m)^{name} +sm_90a +1 ", result.stdout)


def test_the_commands_run_in_order(tmp_path):
    script = "".join(code_blocks("docs/guides/building.md", "sh"))
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=shell_environment(), check=True)
    assert len(runtime.load(tmp_path / "merged")["scale"].variants) == 4
    assert files_in(tmp_path / "merged") == files_in(tmp_path / "artifacts")


def test_the_reference_has_every_key_function_and_dtype():
    keys = [key for kind, others in args.KIND_KEYS.items() for key in (kind, *others)]
    words = [*parser.KEYS, *parser.DIM_KEYS, *keys, *args.COMMON_KEYS, *formulas.FORMS]
    words += [*operators.FUNCTIONS, *DTYPES]
    assert [word for word in words if not re.search(rf"`{{?{word}[`:(]", SPEC)] == []


def test_the_limits_are_the_real_ones():
    table = SPEC.partition("## Limits")[2]
    assert [int(n.replace(",", "")) for n in re.findall(r"\| ([\d,]+) \|", table)] == [
        *(nodes.MAX_FILE_BYTES, nodes.MAX_NESTING, nodes.MAX_NODES),
        *(expressions.MAX_LENGTH, expressions.MAX_DEPTH, formulas.MAX_VALUE_SIZE),
        *(parser.MAX_LET_CHAIN, parser.MAX_LIST_ITEMS, parser.MAX_AXES),
        *(expansion.MAX_COMBINATIONS, expansion.MAX_VARIANTS),
        *(_signature.MAX_LEAVES, _signature.MAX_DIMS, _signature.MAX_RANK),
    ]
