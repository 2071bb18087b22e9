"""One module holds the DSL's private names, and refuses a version that it does not know."""

import ast
import importlib.metadata
import re

import pytest

from builder._inputs import toolchain
from builder._inputs.hashes import FileHashes
from runtime import Error
from tests.support.commands import ROOT, run_script

PRIVATE_MODULE = re.compile(r"cutlass\.(base_dsl|cutlass_dsl|(.*\.)?_)")
PRIVATE_MEMBERS = {"_trait", "_get_dsl", "__cubin__", "__ptx__", "__c_pointers__", "ir_module"}


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from filter(PRIVATE_MODULE.match, (prefix + alias.name for alias in node.names))
        elif isinstance(node, ast.Attribute) and (
            node.attr in PRIVATE_MEMBERS or PRIVATE_MODULE.match(ast.unparse(node))
        ):
            yield node.attr


def test_only_the_adapter_uses_private_names():
    paths = [path for top in ("builder", "runtime", "specs") for path in (ROOT / top).rglob("*.py")]
    assert [path for path in paths if any(private_names(path))] == [ROOT / "runtime/_jit/dsl.py"]


@pytest.mark.parametrize("version", ["4.7.1", "4.90.0", "4.10.1", "5.9.0"])
def test_an_unknown_version_is_refused_before_any_worker_starts(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    with pytest.raises(
        Error, match=rf"expected version 4\.8 or 4\.9, found {version}.*pip install"
    ):
        toolchain.identify(FileHashes())


def test_the_adapter_refuses_it_too():
    script = "import cutlass; cutlass.__version__ = '5.0.0'; import runtime._jit.dsl"
    assert "expected version 4.8 or 4.9, found 5.0.0" in run_script(script, status=1).stderr
