"""Says whether one variant takes every call that another takes. In doubt, it says no.

Plans are compared, never run: each program of the one must either have no way to refuse a call, or
be the same program as the other's.
"""

from collections.abc import Sequence
from typing import Any

from runtime._formats.device import shared_bytes_per_block
from runtime._formats.interpreter import MAX_GRID
from runtime._formats.plan import CLUSTER, COOPERATIVE, PREFERRED_CLUSTER, Plan, Program, Site
from runtime._formats.signature import Dim, Signature
from runtime._formats.targets import Target


def _contains(wide: Dim, narrow: Dim) -> bool:
    in_range = wide.min <= narrow.min and narrow.max <= wide.max
    return wide[:2] == narrow[:2] and in_range and narrow.multiple_of % wide.multiple_of == 0


def _same_arguments(wide: Signature, narrow: Signature) -> bool:
    if wide.rules != narrow.rules or len(wide.dims) != len(narrow.dims):
        return False
    extents = {term for rule in wide.tensors for term in rule.shape}
    # For a size-1 axis the runtime picks a stride from the dim's limits, so those must be equal.
    return all(
        _contains(ours, theirs) if ours.name in extents else ours == theirs
        for ours, theirs in zip(wide.dims, narrow.dims, strict=True)
    )


class _Outline:
    """A program without what cannot make it refuse: its wording, and launch shapes that fit."""

    def __init__(self, plan: Plan, program: Program, target: Target) -> None:
        self._plan, self._program = plan, program
        # Constants go by value and variables by name, since their registers differ between plans.
        self._names: list[int | str] = [*plan.signature.variables, *program.constants]
        self._names += [f"#{n}" for n in range(program.registers - len(self._names))]
        gpus = filter(target.runs_on, ((target.major, minor) for minor in range(10)))
        self._shared_bytes = min(map(shared_bytes_per_block, gpus))

    def _named(self, registers: Any) -> list[int | str]:
        return [self._names[n] for n in ([registers] if isinstance(registers, int) else registers)]

    def _has_fixed_block(self, site: Site) -> bool:
        """Whether the block and its shared memory are constants that every GPU has room for."""
        *block, shared = self._named([*site.block, site.shared_bytes])
        room = self._shared_bytes - self._plan.functions[site.function].static_shared_bytes
        return all(isinstance(n, int) for n in block) and isinstance(shared, int) and shared <= room

    def _constraints(self, site: Site) -> dict[int, list[int | str]]:
        named = {key: self._named(words) for key, *words in site.attributes}
        harmless = {CLUSTER: [1, 1, 1], PREFERRED_CLUSTER: [1, 1, 1], COOPERATIVE: [0]}
        return {
            key: named[key] for key in harmless if named.get(key, harmless[key]) != harmless[key]
        }

    def _launch(self, site: Site) -> list[Any]:
        function, constraints = self._plan.functions[site.function], self._constraints(site)
        outline: list[Any] = [self._named(site.grid), constraints, function.param_sizes]
        if COOPERATIVE in constraints or not self._has_fixed_block(site):
            outline += [self._named([*site.block, site.shared_bytes]), function._replace(name="")]
        return outline

    def steps(self) -> list[Any]:
        steps: list[Any] = []
        for name, kind, *operands in self._program.code:
            if name == "launch":
                operands = self._launch(self._program.sites[operands[0]])
            elif name == "encode":
                result, arguments = self._program.maps[operands[0]]
                operands = [self._named(result), *(self._named(each) for each in arguments)]
            elif name in ("branch", "require"):
                operands[0] = self._names[operands[0]]
            elif kind:
                operands = self._named(operands)
            steps.append((name, kind, operands))
        return steps

    def cannot_refuse(self, dims: Sequence[Dim]) -> bool:
        """Whether it only launches, on grids of constants and of dims that stay within limits."""
        greatest = {dim.name: dim.max for dim in dims if dim.min >= 0}

        def fits(site: Site) -> bool:
            sizes = [n if isinstance(n, int) else greatest.get(n) for n in self._named(site.grid)]
            in_limits = all(
                size is not None and size <= most
                for size, most in zip(sizes, MAX_GRID, strict=True)
            )
            return in_limits and self._has_fixed_block(site) and not self._constraints(site)

        only_launches = all(name in ("launch", "stop") for name, *_ in self._program.code)
        return only_launches and all(map(fits, self._program.sites))


def takes_all_calls(keeper: Plan, loser: Plan, target: Target) -> bool:
    """Both are for `target`, and the keeper has run, which vouches for its constant blocks."""
    if not _same_arguments(keeper.signature, loser.signature):
        return False
    if not set(keeper.signature.facts) <= set(loser.signature.facts):
        return False
    for programs in ((keeper.guard, loser.guard), (keeper.host, loser.host)):
        ours, theirs = _Outline(keeper, programs[0], target), _Outline(loser, programs[1], target)
        if not (ours.cannot_refuse(loser.signature.dims) or ours.steps() == theirs.steps()):
            return False
    return True
