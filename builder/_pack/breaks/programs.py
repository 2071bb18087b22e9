"""The conditions under which a plan's programs run to their end, and its launches fit a GPU."""

import functools
from collections.abc import Iterator, Sequence

from runtime._errors import Refusal
from runtime._formats import interpreter
from runtime._formats.device import Device
from runtime._formats.operations import FLOAT_FORMATS, INTEGER_BITS, OPERATIONS, bits_to_float
from runtime._formats.plan import CLUSTER, Function, Plan, Program, Site
from runtime._formats.schema import INT64_MAX, INT64_MIN

from . import floats, terms
from .terms import FALSE, ONE, TRUE, ZERO, Operator, Term, constant, equal, negation, within

_ARITHMETIC = {"add": terms.add, "sub": terms.subtract, "mul": terms.multiply}
_TESTS = ("feq", "flt", "fle")


def unsigned(value: Term, bits: int) -> Term:
    return terms.remainder(value, constant(1 << bits))


def _signed(value: Term, bits: int) -> Term:
    return terms.wrap_signed(value, constant(1 << bits))


def _nonzero(value: Term) -> Term:
    return negation(equal(value, ZERO))


def _as_arithmetic(name: str, bits: int, a: Term, b: Term = ZERO, c: Term = ZERO) -> Term | None:
    """An integer operation's result before it is wrapped, where terms can express it."""
    signs = _signed(a, bits), _signed(b, bits)
    if name in ("move", "sext", "select"):
        return {"move": a, "sext": signs[0]}.get(name) or terms.choice(_nonzero(a), b, c)
    if combine := _ARITHMETIC.get(name.removesuffix("_exact")):
        return combine(*signs)
    if name in ("eq", "ne"):
        return equal(a, b) if name == "eq" else negation(equal(a, b))
    if name == "slt" and b is ZERO and a.operator is _operation("xor", f"i{bits}"):
        return negation(equal(*(terms.at_most(ZERO, _signed(x, bits)) for x in a.operands)))
    if name in ("ule", "ult", "sle", "slt"):
        x, y = signs if name[0] == "s" else (a, b)
        return terms.at_most(x, y) if name[2] == "e" else negation(terms.at_most(y, x))
    if name in ("udiv", "urem", "sdiv", "srem"):
        x, y = signs if name[0] == "s" else (a, b)
        split = terms.divide if name.endswith("div") else terms.remainder
        if y.low < 0:
            return None
        negative = terms.subtract(ZERO, split(terms.subtract(ZERO, x), y))
        return (
            negative if x.high <= 0 else terms.choice(terms.at_most(ZERO, x), split(x, y), negative)
        )
    if name in ("shl", "lshr", "ashr") and not b.step:
        shift = terms.multiply if name == "shl" else terms.divide
        return shift(a if name == "lshr" else signs[0], constant(1 << b.low % bits))
    if name in ("and", "or", "xor"):
        a, b = (a, b) if a.step else (b, a)
        if max(a.high, b.high) <= 1:
            if name == "xor":
                return negation(equal(a, b))
            return terms.both(a, b) if name == "and" else terms.either(a, b)
        if name == "and" and not b.step and (b.low + 1).bit_count() == 1:
            return terms.remainder(a, constant(b.low + 1))
        unit = b.low & -b.low
        if name == "and" and not b.step and unit and (b.low + unit).bit_count() == 1:
            kept = terms.divide(terms.remainder(a, constant(b.low + unit)), constant(unit))
            return terms.multiply(kept, constant(unit))
    return None


def _as_range(name: str, kind: str, a: Term, b: Term) -> Term | None:
    """A comparison of a float scalar with a constant."""
    scalar, limit = (a, b) if a.step else (b, a)

    def compare(value: Term) -> Term | None:
        if not value.step:
            return _operation(name, kind)(*((limit, value) if limit is a else (value, limit)))
        if value.operator is terms.choice:  # between what is given and the default
            given, default = map(compare, value.operands[1:])
            return given and default and terms.choice(value.operands[0], given, default)
        if any(value.operator is _operation("fpext", each) for each in FLOAT_FORMATS):
            value = value.operands[0]
        return floats.comparison(name, value, bits_to_float(kind, limit.low), limit is a)

    return None if limit.step else compare(scalar)


@functools.cache
def _operation(name: str, kind: str) -> Operator:
    bits = INTEGER_BITS.get(kind)
    width = 1 if name in _TESTS else 64 if name == "sext" else bits or 64

    def compute(*operands: int) -> int:
        try:
            return OPERATIONS[name].apply(kind, *operands)
        except Refusal:  # `_faultless` is false here, so the value is of no account.
            return 0

    def operator(*operands: Term) -> Term:
        if not any(operand.step for operand in operands):
            return constant(compute(*(operand.low for operand in operands)))
        if bits and (result := _as_arithmetic(name, bits, *operands)):
            return unsigned(result, width)
        if name in _TESTS and (result := _as_range(name, kind, *operands)):
            return result
        if name == "fpext" and operands[0].operator is terms.choice:
            condition, *arms = operands[0].operands
            return terms.choice(condition, *map(operator, arms))
        high = (1 << width) - 1
        if name in ("and", "or", "xor"):
            high = min(high, (1 << max(x.high for x in operands).bit_length()) - 1)
        return terms.term(operator, operands, 0, high)

    return operator


def _faultless(name: str, kind: str, operands: Sequence[Term]) -> Term:
    if name.endswith("_exact"):
        exact = _ARITHMETIC[name.removesuffix("_exact")](*(_signed(x, 64) for x in operands))
        return within(exact, INT64_MIN, INT64_MAX)
    if name == "gcd":
        return negation(terms.every(equal(unsigned(x, 63), ZERO) for x in operands))
    if name in ("sdiv", "srem"):
        a, b = (_signed(x, INTEGER_BITS[kind]) for x in operands)
        least = constant(-(1 << INTEGER_BITS[kind] - 1))
        overflows = terms.both(equal(a, least), equal(b, constant(-1)))
        return terms.both(_nonzero(b), negation(overflows))
    return _nonzero(operands[1]) if name in ("udiv", "urem") else TRUE


def _fits(site: Site, room: int, max_cluster: int, registers: list[Term]) -> Iterator[Term]:
    """Follows `check_limits`. Only a cluster's size is checked even where the grid is empty."""
    words = next((words for key, *words in site.attributes if key == CLUSTER), [])
    grid, block, cluster = (
        [unsigned(registers[n], 32) for n in sources] for sources in (site.grid, site.block, words)
    )
    size = terms.product(cluster)
    yield negation(within(size, max_cluster + 1, interpreter.MAX_CLUSTER))
    limits = [
        *(within(n, 0, most) for n, most in zip(grid, interpreter.MAX_GRID, strict=True)),
        within(block[2], 0, interpreter.MAX_BLOCK[2]),
        within(terms.product(block), 1, interpreter.MAX_THREADS),
        within(registers[site.shared_bytes], 0, room),
        within(size, 1, interpreter.MAX_CLUSTER),
        *(equal(terms.remainder(n, part), ZERO) for n, part in zip(grid, cluster, strict=False)),
    ]
    empty = negation(terms.every(map(_nonzero, grid)))
    yield from (terms.either(empty, limit) for limit in limits)


def _loops(program: Program) -> bool:
    return any(
        min(operands[name == "branch" :]) <= position
        for position, (name, _, *operands) in enumerate(program.code)
        if name in ("jump", "branch")
    )


@functools.lru_cache(256)
def _whole_run(
    program: Program, functions: tuple[Function, ...], rooms: tuple[int, ...], max_cluster: int
) -> Operator:
    """For a program with a loop, which is only known to agree with its own copy."""

    def completes(*variables: int) -> int:
        try:
            for launch in interpreter.run(program, list(variables), functions):
                size = terms.product(map(constant, launch.cluster or ())).low
                if max_cluster < size <= interpreter.MAX_CLUSTER:
                    return 0
                if 0 not in launch.grid:
                    interpreter.check_limits(launch, rooms[int(launch.function)])
        except Refusal:
            return 0
        return 1

    return terms.opaque(completes, 1)


def _run(
    program: Program, variables: list[Term], rooms: Sequence[int], max_cluster: int
) -> Iterator[Term]:
    """Takes both ways of each branch, and joins them where they meet. It updates `variables`."""
    registers = variables + list(map(constant, program.constants))
    registers += [ZERO] * (program.registers - len(registers))
    arriving = {0: ONE}  # when each position is jumped to
    active = FALSE
    for position, (name, kind, *operands) in enumerate(program.code):
        active = terms.either(active, arriving.pop(position, FALSE))
        needs = []
        if kind:
            result, inputs = operands[0], [registers[n] for n in operands[1:]]
            needs = [_faultless(name, kind, inputs)]
            value = _operation(name, kind)(*inputs)
            registers[result] = terms.choice(active, value, registers[result])
        elif name == "require":
            needs = [_nonzero(registers[operands[0]])]
        elif name == "launch":
            site = program.sites[operands[0]]
            needs = list(_fits(site, rooms[site.function], max_cluster, registers))
        elif name != "encode":
            taken = _nonzero(registers[operands.pop(0)]) if name == "branch" else TRUE
            for target, way in zip(operands, (taken, negation(taken)), strict=False):
                arriving[target] = terms.either(
                    arriving.get(target, FALSE), terms.both(active, way)
                )
            active = FALSE
        yield from (terms.either(negation(active), need) for need in needs)
    variables[:] = registers[: len(variables)]


def program_conditions(plan: Plan, variables: list[Term], device: Device) -> Iterator[Term]:
    rooms = tuple(interpreter.shared_limit(device, function) for function in plan.functions)
    for program in (plan.guard, plan.host):
        if _loops(program):
            plain = program._replace(
                messages=tuple(m._replace(subject="", text="") for m in program.messages)
            )
            functions = tuple(
                Function(str(n), function.param_sizes, (), 0, 0, 0, None, 0, None)
                for n, function in enumerate(plan.functions)
            )
            yield _whole_run(plain, functions, rooms, device.max_cluster)(*variables)
        else:
            yield from _run(program, variables, rooms, device.max_cluster)
