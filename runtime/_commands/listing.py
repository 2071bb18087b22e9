"""Signatures and plans as text for people."""

from collections.abc import Iterator, Sequence

from .._formats.operations import FLOAT_FORMATS, OPERATIONS, bits_to_float, signed
from .._formats.plan import ATTRIBUTES, TENSOR_MAP_WORDS, Function, Instruction, Plan, Program, Site
from .._formats.signature import MAX_NARROW_SPAN, Signature

_CONVERSIONS = ("sitofp", "uitofp", "fptrunc")  # Their operand is not of their type.
_BYTES_TO_SHOW = 32


def _bracketed(terms: Sequence[object]) -> str:
    return f"[{', '.join(map(str, terms))}]"


def _limits(low: float | None, high: float | None, multiple: int) -> list[str]:
    parts = {"min": low, "max": high, "multiple of": multiple if multiple > 1 else None}
    return [f"{word} {value}" for word, value in parts.items() if value is not None]


def signature_lines(signature: Signature, kinds: dict[str, str]) -> list[str]:
    lines = {}
    for tensor in signature.tensors:
        layout = "compact" if tensor.strides is None else f"strides {_bracketed(tensor.strides)}"
        form = f"{kinds[tensor.name]} {tensor.dtype}{_bracketed(tensor.shape)}"
        lines[tensor.name] = [form, layout, f"align {tensor.align}", *["large"] * tensor.large]
    for pointer in signature.pointers:
        lines[pointer.name] = [f"pointer to {pointer.dtype}", f"align {pointer.align}"]
    computed = {scalar.name for scalar in signature.computed}
    for scalar in signature.scalars:
        default = "computed" if scalar.name in computed else scalar.default
        lines[scalar.name] = [
            f"scalar {scalar.dtype}",
            *[f"default {default}"] * (default is not None),
            *_limits(scalar.min, scalar.max, scalar.multiple_of),
        ]
    result = [f"{leaf}: {', '.join(lines[leaf])}" for leaf in kinds if leaf in lines]
    for dim in signature.dims:
        high = None if dim.max == MAX_NARROW_SPAN or dim.max >> 61 else dim.max
        limits = ", ".join(_limits(dim.min, high, dim.multiple_of))
        result.append(f"dim {dim.name}: {dim.bits} bits, {limits}")
    return result + [f"when: {signature.when}"] * bool(signature.when)


class _Listing:
    def __init__(self, program: Program, variables: list[str], functions: Sequence[Function]):
        self._program, self._functions = program, functions
        self._names = dict(enumerate(variables))
        for number, site in enumerate(program.maps):
            self._names |= {site.result + n: f"map{number}[{n}]" for n in range(TENSOR_MAP_WORDS)}
        results = {operands[0] for name, _, *operands in program.code if name in OPERATIONS}
        constants = enumerate(program.constants, len(variables))
        self._constants = {index: value for index, value in constants if index not in results}

    def _name(self, register: int, kind: str = "i64") -> str:
        if (bits := self._constants.get(register)) is None:
            return self._names.get(register, f"r{register}")
        if kind in FLOAT_FORMATS:
            return repr(bits_to_float(kind, bits))
        value = signed(bits, 32 if kind == "i32" else 64)
        return str(value) if abs(value) < 1 << 32 else hex(bits)

    def _group(self, registers: Sequence[int]) -> str:
        names = ", ".join(map(self._name, registers))
        return names if len(registers) == 1 else f"({names})"

    def _launch(self, site: Site) -> Iterator[str]:
        yield f"launch {self._functions[site.function].name}"
        settings = [("grid", site.grid), ("block", site.block), ("shared", (site.shared_bytes,))]
        settings += [(ATTRIBUTES[words[0]][0], words[1:]) for words in site.attributes]
        yield "  " + ", ".join(f"{name} {self._group(words)}" for name, words in settings)
        workspace = self._functions[site.function].workspace
        for number, (template, fields) in enumerate(site.params):
            parts = [f"[{at}:{at + size}] = {self._name(source)}" for at, size, source in fields]
            if workspace and workspace.param == number:
                parts = [f"a workspace of {workspace.size} bytes"]
            elif any(template) or not fields:
                more = "..." * (len(template) > _BYTES_TO_SHOW)
                parts.append(f"constant {template[:_BYTES_TO_SHOW].hex()}{more}")
            yield f"  param {number} ({len(template)} bytes): {', '.join(parts)}"

    def _instruction(self, instruction: Instruction) -> Iterator[str]:
        name, kind, *operands = instruction
        if kind:
            read_as = "i64" if name in _CONVERSIONS else kind
            inputs = ", ".join(self._name(register, read_as) for register in operands[1:])
            yield f"{self._name(operands[0])} = {name}.{kind} {inputs}"
        elif name == "jump":
            yield f"go to {operands[0]}"
        elif name == "branch":
            yield f"if {self._name(operands[0])} go to {operands[1]}, else to {operands[2]}"
        elif name == "require":
            _, text, values = self._program.messages[operands[1]]
            for register in values:
                text = text.replace("{}", f"{{{self._name(register)}}}", 1)
            yield f'require {self._name(operands[0])}, else refuse "{text}"'
        elif name == "encode":
            yield f"map{operands[0]} = encode a tensor map"
            for key, value in self._program.maps[operands[0]].arguments._asdict().items():
                yield f"  {key} {self._group(value if isinstance(value, tuple) else (value,))}"
        elif name == "launch":
            yield from self._launch(self._program.sites[operands[0]])
        else:
            yield name

    def lines(self) -> Iterator[str]:
        for position, instruction in enumerate(self._program.code):
            first, *rest = self._instruction(instruction)
            yield f"{position:5}  {first}"
            yield from (f"       {line}" for line in rest)


def plan_lines(plan: Plan) -> list[str]:
    lines = []
    for title, program in (("guard", plan.guard), ("host", plan.host)):
        lines += [f"{title}:", *_Listing(program, plan.signature.variables, plan.functions).lines()]
    return lines
