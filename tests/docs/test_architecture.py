"""docs/architecture.md shows the layers that import-linter enforces."""

import re
import tomllib

import pytest

from tests.support.commands import ROOT
from tests.support.docs import section


@pytest.mark.parametrize("package", ["builder", "runtime"])
def test_the_layers_are_the_contracts(package):
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    contracts = settings["tool"]["importlinter"]["contracts"]
    (layers,) = (each["layers"] for each in contracts if each.get("containers") == [package])
    rows = re.findall(r"(?m)^\| (`[^|]*)\|", section("docs/architecture.md", f"The {package}"))
    assert ["__main__", *(" | ".join(re.findall(r"`(\w+)`", row)) for row in rows)] == layers
