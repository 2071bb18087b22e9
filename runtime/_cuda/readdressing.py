"""Finds the steps of a plan that depend on addresses. A repeated call needs only those."""

from __future__ import annotations

from typing import Any

from .._formats.plan import TENSOR_MAP_WORDS, Plan, Program


def _registers(program: Program, step: tuple[Any, ...]) -> tuple[list[int], list[int]]:
    """Those that it writes, and those that it reads. A launch's parameters are not among them."""
    name, kind, *operands = step
    if kind:
        return operands[:1], operands[1:]
    if name == "encode":
        result, arguments = program.maps[operands[0]]
        reads = [n for each in arguments for n in (each if isinstance(each, tuple) else [each])]
        return list(range(result, result + TENSOR_MAP_WORDS)), reads
    if name == "launch":
        site = program.sites[operands[0]]
        attributes = [word for _, *words in site.attributes for word in words]
        return [], [*site.grid, *site.block, site.shared_bytes, *attributes]
    return [], operands[:1] if name in ("branch", "require") else []


def readdressing(plan: Plan) -> tuple[Program, set[int]] | None:
    """The steps, which run on the registers that an earlier call left, and the registers they set.

    None unless that is sure to give what the whole plan would.
    """
    host, moving = plan.host, set(range(len(plan.signature.tensors + plan.signature.pointers)))
    if any(
        moving.intersection(each) for s in plan.guard.code for each in _registers(plan.guard, s)
    ):
        return None
    code, settled, skippable_until, last_needed = [], set(moving), 0, -1
    for position, step in enumerate(host.code):
        writes, reads = _registers(host, step)
        if moves := not moving.isdisjoint(reads):
            if step[0] in ("branch", "launch") or position < skippable_until:
                return None
            code.append(step)
            settled.update(reads)
        if not settled.isdisjoint(writes):
            return None
        if moves or step[0] == "launch":
            last_needed = position
        if moves:
            moving.update(writes)
            settled.update(writes)
        elif step[0] == "launch":
            settled.update(f[2] for param in host.sites[step[2]].params for f in param.fields)
        elif step[0] in ("jump", "branch"):
            targets = step[2:] if step[0] == "jump" else step[3:]
            if min(targets) <= last_needed:  # That step could run again.
                return None
            skippable_until = max(skippable_until, *targets)
    return host._replace(constants=(), code=(*code, ("stop", "")), sites=()), moving
