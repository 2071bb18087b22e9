"""Computes an extent that a spec gives as an expression, with the guard that would check it."""

from collections.abc import Mapping

from .._errors import Refusal
from .._formats.interpreter import run
from .._formats.operations import signed, unsigned
from .._formats.plan import Plan


def derived_extent(plan: Plan, dim: str, known: Mapping[str, int]) -> tuple[int, list[str]] | None:
    """Its value and the variables that it rests on; None unless the known ones settle it.

    A guard has no branch, and the refusal of a wrong extent names the register of the right one.
    """
    guard, names = plan.guard, plan.signature.variables
    for end, (operation, _, *operands) in enumerate(guard.code):  # noqa: B007
        if operation == "require":
            message = guard.messages[operands[1]]
            if message.subject == dim and len(message.values) == 2:
                break
    else:
        return None
    needed, code = {message.values[0]}, [("move", "i64", 0, message.values[0]), ("stop", "")]
    for step in reversed(guard.code[:end]):
        _, kind, *operands = step
        if kind and operands[0] in needed:
            needed = needed - {operands[0]} | set(operands[1:])
            code.insert(0, step)
    sources = [names[register] for register in sorted(needed) if register < len(names)]
    if not known.keys() >= set(sources):
        return None
    variables = [unsigned(known.get(name, 0), 64) for name in names]
    try:
        run(guard._replace(code=tuple(code)), variables)
    except Refusal:  # It overflows or divides by zero, which the guard will say again.
        return 0, sources
    return max(signed(variables[0]), 0), sources
