"""The README and the runtime's pages say what the product does."""

import json
import re
from collections.abc import Mapping

import pytest

import runtime
from builder._spec.discovery import load_specs
from runtime._formats import index as _index
from runtime._formats.dtypes import DTYPES
from tests.support.commands import ROOT, run_script
from tests.support.docs import code_blocks, first_column, section

RUNTIME = "docs/reference/runtime.md"
ON_THE_RECORDING_DRIVER = """
import torch
from tests.support.arrays import empty, on_gpu
from runtime._arguments import torch_tensors
from tests.support.recording_driver import RecordingDriver
driver, randn = RecordingDriver(), torch.randn
torch.randn = lambda *shape, device, **options: on_gpu(randn(*shape, **options))
torch_tensors.allocate = lambda dtype, *layout: empty(*layout[:2], getattr(torch, dtype.array_name))
"""


@pytest.mark.parametrize(("page", "launches"), [("README.md", 1), (RUNTIME, 3)])
def test_the_examples_run(sampled_bundle, driver_env, tmp_path, page, launches):
    (tmp_path / "artifacts").symlink_to(sampled_bundle)
    parts = [ON_THE_RECORDING_DRIVER, *code_blocks(page, "python"), "print(len(driver.launches()))"]
    assert run_script("\n".join(parts), env=driver_env, cwd=tmp_path).stdout == f"{launches}\n"


def undocumented(names, text):
    """A name counts only if a span of code starts with it, as `load(` or `runtime.load` does."""
    spans = re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```$", "", text))
    shown = {re.match(r"(?:runtime\.)?(\w*)", span)[1] for span in spans}
    return [name for name in names if name not in shown]


def test_every_public_name_is_documented():
    text = (ROOT / RUNTIME).read_text() + section("docs/reference/errors.md", "Exceptions")
    assert undocumented(runtime.__all__, text) == []


@pytest.mark.parametrize("kind", [runtime.Bundle, runtime.Kernel, runtime.Variant])
def test_every_public_member_is_in_the_table_of_its_class(kind):
    table = re.search(rf"(?m)^\| `{kind.__name__}` .*\n(\|.*\n)+", (ROOT / RUNTIME).read_text())[0]
    first_cells = " ".join(row.split("|")[1] for row in table.splitlines())
    members = [name for name in dir(kind) if not (name.startswith("_") or hasattr(Mapping, name))]
    assert members and undocumented(members, first_cells) == []


def test_a_mere_mention_does_not_document_a_name():
    text = """Select a `Kernel` by its name, `cubinet record` it, and `runtime.load(path)` it.
```python
explain()
```
"""
    missing = ["select", "name", "record", "path", "explain", "kernel"]
    assert undocumented(["Kernel", "load", *missing], text) == missing


def test_the_bundle_format_lists_the_stored_keys(shipped_bundle):
    page = "docs/reference/bundle-format.md"
    manifest = json.loads((shipped_bundle / "manifest.json").read_text())
    assert sorted(first_column(page, "Manifest")) == sorted(manifest)
    assert first_column(page, "Index") == list(_index.Index._fields)
    entry_keys = [key for key in first_column(page, "Pages") if "." not in key]  # not features
    assert entry_keys == list(_index.Entry._fields)
    numbered = sorted(DTYPES, key=lambda name: DTYPES[name].number)
    assert f"`{' '.join(numbered)}`" in (ROOT / page).read_text()


def test_the_kernels_page_lists_every_axis_value():
    pages = (ROOT / "docs/reference").glob("*kernels.md")
    sections = [text for page in pages for text in page.read_text().split("\n### `")[1:]]
    listed = {
        text.partition("(")[0]: dict(re.findall(r"(?m)^\| `(\w+)` \| ([^|]+) \|", text))
        for text in sections
    }

    def shown(value):
        value = getattr(value, "name", value)
        return "×".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()  # noqa: RUF001

    assert listed == {
        spec.name: {axis.name: ", ".join(map(shown, axis.values)) for axis in spec.axes}
        for spec in load_specs([ROOT / "specs"])
        if "protocol" not in [axis.name for axis in spec.axes]  # Collectives have their own page.
    }
