"""docs/reference/plan-format.md says what the runtime does."""

import json
import re

import pytest

from runtime._errors import Refusal
from runtime._formats import interpreter as _interpreter
from runtime._formats import plan as _plan
from runtime._formats import signature as _signature
from runtime._formats.operations import OPERATIONS
from tests.support.commands import ROOT
from tests.support.docs import code_blocks

PAGE = "docs/reference/plan-format.md"


def section(title):
    return re.search(rf"(?ms)^#+ {title}\n(.*?)^#", (ROOT / PAGE).read_text())[1]


def first_column(title):
    cells = re.findall(r"(?m)^\| (`[^|]*)\|", section(title))
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_the_example_program_runs():
    (text,) = code_blocks(PAGE, "json")
    program = _plan._program(json.loads(text))
    assert _interpreter.run(program, [24]) == []
    with pytest.raises(Refusal, match="expected a multiple of 8, got 20"):
        _interpreter.run(program, [20])


def test_the_tables_are_complete():
    assert first_column("The plan format") == set(_plan.Plan._fields)
    assert first_column("Signature") | {"when"} == set(_signature.Signature._fields)
    assert first_column("Operations") == set(OPERATIONS)
    assert first_column("Control") == set(_plan.CONTROL)
    attributes = {int(k): name for k, name in re.findall(r"(\d+) \| `(\w+)`", section("Control"))}
    assert attributes == {key: name for key, (name, _) in _plan.ATTRIBUTES.items()}


def test_the_limits_are_the_real_ones():
    assert [int(n) for n in re.findall(r"\| (\d+) \|", section("Limits"))] == [
        *(_plan.MAX_REGISTERS, _plan.MAX_INSTRUCTIONS, _plan.MAX_PARAMS, _plan.MAX_PARAM_BYTES),
        *(_signature.MAX_LEAVES, _signature.MAX_RANK, _signature.MAX_DIMS),
        *(_interpreter.STEP_LIMIT, _interpreter.MAX_LAUNCHES, _interpreter.MAX_CALL_PARAM_BYTES),
    ]
