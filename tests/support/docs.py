"""Reads the examples out of the docs, so that tests can run them."""

import os
import re
import sys

from tests.support.commands import ROOT


def code_blocks(page, language):
    """The fenced blocks of one language, from a page such as "docs/reference/spec.md"."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())


def section(page, title):
    """What lies under the heading that starts with `title`, up to the next heading."""
    return re.search(rf"(?ms)^#+ {re.escape(title)}.*?(?=^#+ |\Z)", (ROOT / page).read_text())[0]


def first_column(page, title):
    """The words that are set as code in the first column of a section's tables."""
    cells = re.findall(r"(?m)^\| ([^|]*)\|", section(page, title))
    return re.findall(r"`([\w.]+)`", " ".join(cells))


def shell_environment():
    """For a shell in which `python` and `cubinet` are those under test."""
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    return os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
