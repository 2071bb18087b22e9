"""Proves that one variant takes every call that another takes. In doubt, it says no.

A plan that branches only to refuse is evaluated on symbols. Each way in which it could refuse a
call is a demand. A demand is met if the ranges of the dims rule the refusal out, or if the other
variant makes the very same one.
"""

import contextlib
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from runtime._device import shared_bytes_per_block
from runtime._errors import Refusal
from runtime._interpreter import MAX_GRID
from runtime._operations import INTEGER_BITS, OPERATIONS
from runtime._plan import (
    CLUSTER,
    COOPERATIVE,
    PREFERRED_CLUSTER,
    TENSOR_MAP_WORDS,
    Function,
    MapSite,
    Plan,
    Program,
    Site,
)
from runtime._schema import INT64_MAX, UINT64_MAX
from runtime._signature import Dim, Signature
from runtime._targets import Target

Range = tuple[int, int]  # of a register, read as unsigned
_DIVISIONS = ("udiv", "urem", "sdiv", "srem")
_EXACT = ("add_exact", "sub_exact", "mul_exact", "gcd")
# Each holds where no operand has its sign bit set, and the result fits.
_RANGES: dict[str, Callable[..., Range]] = {
    "move": lambda a: a,
    "sext": lambda a: a,
    **dict.fromkeys(("add", "add_exact"), lambda a, b: (a[0] + b[0], a[1] + b[1])),
    **dict.fromkeys(("sub", "sub_exact"), lambda a, b: (a[0] - b[1], a[1] - b[0])),
    **dict.fromkeys(("mul", "mul_exact"), lambda a, b: (a[0] * b[0], a[1] * b[1])),
    **dict.fromkeys(("udiv", "sdiv"), lambda a, b: (a[0] // max(b[1], 1), a[1] // max(b[0], 1))),
    **dict.fromkeys(("urem", "srem"), lambda a, b: (0, min(a[1], b[1]))),
    **dict.fromkeys(("lshr", "ashr"), lambda a, b: (a[0] >> b[1], a[1] >> b[0])),
    "shl": lambda a, b: (a[0] << b[0], a[1] << b[1]),
    "and": lambda a, b: (0, min(a[1], b[1])),
    **dict.fromkeys(("ult", "slt"), lambda a, b: (int(a[1] < b[0]), int(a[0] < b[1]))),
    **dict.fromkeys(("ule", "sle"), lambda a, b: (int(a[1] <= b[0]), int(a[0] <= b[1]))),
}


class Term(NamedTuple):
    number: int  # equal for equal expressions
    low: int
    high: int

    @property
    def is_constant(self) -> bool:
        return self.low == self.high


class Unprovable(Exception):
    pass


def _range_of(name: str, kind: str, operands: Sequence[Term]) -> Range | None:
    """None where the result may wrap, or nothing is known."""
    if kind not in INTEGER_BITS:
        return None
    bits = INTEGER_BITS[kind]
    if name == "select":
        low, high = min(x.low for x in operands[1:]), max(x.high for x in operands[1:])
    elif (
        name not in _RANGES
        or any(operand.high >> bits - 1 for operand in operands)
        or (name in ("shl", "lshr", "ashr") and operands[1].high >= bits)
    ):
        return None
    else:
        low, high = _RANGES[name](*(operand[1:] for operand in operands))
    limit = INT64_MAX if name in _EXACT else (1 << bits) - 1
    return (low, high) if 0 <= low <= high <= limit else None


class _Demands:
    """Collects the demands of plans, for the calls that one signature allows."""

    def __init__(self, calls: Signature, target: Target) -> None:
        self._dims = {dim.name: dim for dim in calls.dims}
        self._numbers: dict[Hashable, int] = {}
        self._found: set[Hashable] = set()
        devices = [(target.major, minor) for minor in range(10)]
        self._shared_bytes = min(map(shared_bytes_per_block, filter(target.runs_on, devices)))

    def of(self, plan: Plan) -> set[Hashable]:
        self._found = set()
        variables = [self._variable(name) for name in plan.signature.variables]
        for program in (plan.guard, plan.host):
            variables = self._run(program, variables, plan.functions)
        return self._found

    def _term(self, key: Hashable, low: int = 0, high: int = UINT64_MAX) -> Term:
        number = self._numbers.setdefault(low if low == high else key, len(self._numbers))
        return Term(number, low, high)

    def _constant(self, value: int) -> Term:
        return self._term(value, value, value)

    def _variable(self, name: str) -> Term:
        dim = self._dims.get(name)
        return self._term(name, dim.min, dim.max) if dim and dim.min >= 0 else self._term(name)

    def _compute(self, name: str, kind: str, operands: list[Term]) -> Term:
        if all(operand.is_constant for operand in operands):
            with contextlib.suppress(Refusal):
                return self._constant(OPERATIONS[name].apply(kind, *(x.low for x in operands)))
        key, known = (name, kind, *operands), _range_of(name, kind, operands)
        if name in _DIVISIONS:
            divisor = operands[1]
            if not (divisor.low > 0 and divisor.high >> INTEGER_BITS[kind] - 1 == 0):
                self._found.add(key)
        elif name in _EXACT and known is None:
            self._found.add(key)
        bits = 64 if name == "sext" else INTEGER_BITS.get(kind, 64)
        return self._term(key, *(known or (0, (1 << bits) - 1)))

    def _run(
        self, program: Program, variables: list[Term], functions: Sequence[Function]
    ) -> list[Term]:
        zeros = [0] * (program.registers - len(variables) - len(program.constants))
        registers = variables + [self._constant(value) for value in (*program.constants, *zeros)]
        position = 0
        while True:
            name, kind, *operands = program.code[position]
            position += 1
            if kind:
                inputs = [registers[operand] for operand in operands[1:]]
                registers[operands[0]] = self._compute(name, kind, inputs)
            elif name == "require":
                self._require(registers[operands[0]], True)
            elif name == "encode":
                self._encode(program.maps[operands[0]], registers)
            elif name == "launch":
                site = program.sites[operands[0]]
                self._launch(site, functions[site.function], registers)
            elif name == "stop":
                return registers[: len(variables)]
            else:
                target = operands[0] if name == "jump" else self._way(program, operands, registers)
                if target < position:
                    raise Unprovable
                position = target

    def _require(self, condition: Term, wanted: bool) -> None:
        if not (condition.low > 0 if wanted else condition.high == 0):
            self._found.add(("require", condition, wanted))

    def _way(self, program: Program, branch: Sequence[int], registers: list[Term]) -> int:
        """Where a branch goes in every call that is taken."""
        condition, if_set, if_clear = branch
        for shunned, chosen in ((if_set, if_clear), (if_clear, if_set)):
            name, _, *operands = program.code[shunned]
            if name == "require" and registers[operands[0]].high == 0:
                self._require(registers[condition], chosen == if_set)
                return chosen
        raise Unprovable

    def _encode(self, site: MapSite, registers: list[Term]) -> None:
        fields = {
            field: tuple(registers[n] for n in (value if isinstance(value, tuple) else (value,)))
            for field, value in site.arguments._asdict().items()
        }
        whole = tuple(fields.items())
        if all(term.is_constant for term in fields["box"]):
            del fields["box"]  # The driver took it when the variant was timed.
        self._found.add(tuple(fields.items()))
        for word in range(TENSOR_MAP_WORDS):
            registers[site.result + word] = self._term((whole, word))

    def _launch(self, site: Site, function: Function, registers: list[Term]) -> None:
        def terms(sources: Sequence[int]) -> tuple[Term, ...]:
            return tuple(registers[source] for source in sources)

        grid, block, shared = terms(site.grid), terms(site.block), registers[site.shared_bytes]
        attributes = {words[0]: terms(words[1:]) for words in site.attributes}
        # An empty grid is never checked, so a demand holds only beside the axes that may be 0.
        gate = tuple(axis for axis in grid if axis.low == 0 or axis.high >> 32)
        demands: list[Hashable] = [
            (limit, axis) for axis, limit in zip(grid, MAX_GRID, strict=True) if axis.high > limit
        ]
        if not all(axis.is_constant for axis in block):
            demands.append(("block", block, function.registers, function.block))
        if shared.high + function.static_shared_bytes > self._shared_bytes:
            demands.append(("shared", shared, function.static_shared_bytes))
        for key in (CLUSTER, PREFERRED_CLUSTER):
            cluster = attributes.get(key, ())
            if math.prod(part.high for part in cluster) != 1 or not all(x.low for x in cluster):
                demands.append((key, cluster, grid))
        if any(word.high for word in attributes.get(COOPERATIVE, ())):
            demands.append(("cooperative", grid, block, shared, function._replace(name="")))
        self._found.update((gate, demand) for demand in demands)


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


def takes_all_calls(keeper: Plan, loser: Plan, target: Target) -> bool:
    """Both are for `target`, and the keeper has run, which vouches for its constant blocks."""
    if not _same_arguments(keeper.signature, loser.signature):
        return False
    if not set(keeper.signature.facts) <= set(loser.signature.facts):
        return False
    demands = _Demands(loser.signature, target)
    try:
        needed = demands.of(keeper)
        return not needed or needed <= demands.of(loser)
    except Unprovable:
        return False
