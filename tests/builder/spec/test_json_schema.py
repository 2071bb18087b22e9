"""The JSON Schema for editors agrees with the parser."""

import json

import jsonschema
import pytest

from builder._spec.yaml_nodes import read_documents
from tests.support.commands import ROOT
from tests.support.docs import code_blocks
from tests.support.projects import run_here, spec, write_spec

COMMITTED = ROOT / "docs/spec.schema.json"
FOLDERS = ("specs", "examples", "tests", "builder", "benchmarks")
SPECS = sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.y*ml"))


def plain(node):
    """As an editor reads it: by YAML 1.2, with merge keys applied."""
    if isinstance(node.value, dict):
        return {key: plain(item) for key, item in node.value.items()}
    return list(map(plain, node.value)) if isinstance(node.value, list) else node.value


def complaints(text):
    validator = jsonschema.Draft7Validator(json.loads(COMMITTED.read_text()))
    documents = map(plain, read_documents(ROOT / "spec.yaml", text.encode()))
    return [error.message for document in documents for error in validator.iter_errors(document)]


def test_the_committed_schema_is_current_and_valid():
    printed = run_here("schema").stdout
    assert printed == COMMITTED.read_text(), "python -m builder schema > docs/spec.schema.json"
    jsonschema.Draft7Validator.check_schema(json.loads(printed))


@pytest.mark.parametrize("path", SPECS, ids=lambda path: str(path.relative_to(ROOT)))
def test_it_accepts_every_spec_in_the_repository(path):
    assert complaints(path.read_text()) == []


def test_it_accepts_the_docs_and_other_spellings():
    for text in [
        *code_blocks("docs/reference/spec.md", "yaml"),
        spec(targets="[sm90a, 10.0f, 8.0, 89]"),
    ]:
        assert complaints(text) == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("matrix", "matrx"),
        ("name: fill\n", ""),
        ("name: fill", "name: my kernel"),
        ("kernel.py:fill", "kernel.py"),
        ("sm_90a", "hopper"),
        ("sm_90a", "[]"),
        ("[1, 2]", "[]"),
        ("[1, 2]", "{from: 1}"),
        ("shape", "shap"),
        (", shape: [1]", ""),
        ("[1]}", "[1.5]}"),
        ("output: i32", "output: 32"),
        ("output: i32", "output: i32, input: i32"),
        ("output: i32", "output: i32, default: 1"),
        ("stream: stream", "stream: straem"),
        ("const: value", "const: {import: kernel}"),
        ("const: value", "const: {call: 'a:b', arg: 1}"),
        ("const: value", "struct: 'a:B'"),
        ("const: value", "tuple: {a: {scaler: i32}}"),
        ("args:", "dims: [m]\nargs:"),
        ("args:", "dims: {m: {divisible_by: 8}}\nargs:"),
        ("args:", "device: {sms: 132}\nargs:"),
        ("args:", "env: [A]\nargs:"),
    ],
)
def test_it_rejects_typical_mistakes_as_the_parser_does(tmp_path, old, new):
    text = spec().replace(old, new)
    assert complaints(text)
    assert run_here("check", write_spec(tmp_path, text)).status == 2
