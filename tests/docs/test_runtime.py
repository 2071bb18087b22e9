"""The README and the runtime's pages say what the product does."""

import json
import re

import pytest

import runtime
from builder._spec.discovery import load_specs
from runtime._formats import index as _index
from runtime._formats.dtypes import DTYPES
from tests.support.commands import ROOT, run_script
from tests.support.docs import code_blocks

ON_THE_RECORDING_DRIVER = """
import torch
from tests.support.arrays import on_gpu
from tests.support.recording_driver import RecordingDriver
driver, randn = RecordingDriver(), torch.randn
torch.randn = lambda *shape, device, **options: on_gpu(randn(*shape, **options))
"""


@pytest.mark.parametrize(("page", "launches"), [("README.md", 1), ("docs/runtime.md", 3)])
def test_the_examples_run(sampled_bundle, driver_env, tmp_path, page, launches):
    (tmp_path / "artifacts").symlink_to(sampled_bundle)
    parts = [ON_THE_RECORDING_DRIVER, *code_blocks(page, "python"), "print(len(driver.launches()))"]
    assert run_script("\n".join(parts), env=driver_env, cwd=tmp_path).stdout == f"{launches}\n"


def first_column(page, title):
    section = re.search(rf"(?ms)^#+ {title}.*?(?=^#|\Z)", (ROOT / page).read_text())[0]
    return re.findall(r"(?m)^\| `([\w.]+)` \|", section)


def test_every_public_name_is_documented():
    text = (ROOT / "docs/runtime.md").read_text()
    classes = (runtime.Bundle, runtime.Kernel, runtime.Variant)
    members = [name for kind in classes for name in vars(kind) if not name.startswith("_")]
    assert [
        name for name in runtime.__all__ + members if not re.search(rf"(?i)\b{name}\b", text)
    ] == []


def test_the_bundle_format_lists_the_stored_keys(shipped_bundle):
    page = "docs/bundle-format.md"
    manifest = json.loads((shipped_bundle / "manifest.json").read_text())
    assert sorted(first_column(page, "Manifest")) == sorted(manifest)
    assert first_column(page, "Index") == list(_index.Index._fields)
    assert first_column(page, "Pages")[:7] == list(_index.Entry._fields)
    numbered = sorted(DTYPES, key=lambda name: DTYPES[name].number)
    assert f"`{' '.join(numbered)}`" in (ROOT / page).read_text()


def test_the_kernels_page_lists_every_axis_value():
    sections = (ROOT / "docs/kernels.md").read_text().split("\n### `")[1:]
    listed = {
        section.partition("(")[0]: dict(re.findall(r"(?m)^\| `(\w+)` \| ([^|]+) \|", section))
        for section in sections
    }

    def shown(value):
        value = getattr(value, "name", value)
        return "×".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()  # noqa: RUF001

    assert listed == {
        spec.name: {axis.name: ", ".join(map(shown, axis.values)) for axis in spec.axes}
        for spec in load_specs([ROOT / "specs"])
        if "protocol" not in [axis.name for axis in spec.axes]  # Collectives have their own page.
    }


def test_every_link_leads_somewhere():
    pages = [ROOT / "README.md", ROOT / "artifacts/README.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for path, _, anchor in (
            x.partition("#") for x in re.findall(r"\]\(([^): ]*[.#][^): ]+)\)", page.read_text())
        ):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, (page, anchor)
    linked = set(re.findall(r"docs/[\w-]+\.md", pages[0].read_text()))
    assert linked == {f"docs/{page.name}" for page in pages[2:]}
