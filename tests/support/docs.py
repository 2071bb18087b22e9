"""Reads the examples out of the docs, so that tests can run them."""

import re

from tests.support.commands import ROOT


def code_blocks(page, language):
    """The fenced blocks of one language, from a page such as "docs/spec.md"."""
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text())
