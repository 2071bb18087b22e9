"""Lifts a compiled host function, given where each of its inputs comes from."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from runtime._formats.plan import Message, Program
from runtime._formats.signature import Signature, Term

from .._errors import VariantError
from .calls import HANDLE_PREFIX
from .control import Lifter
from .emit import emit_program, simplify
from .graph import Graph, Node
from .llvm_text import NAME, Module
from .llvm_types import Type, Unliftable
from .memory import STREAM, Value
from .overflow.refusals import refuse_overflows
from .overflow.variables import describe_variables
from .variables import variable_nodes

_MAX_DYNAMIC_SHARED, _CARVEOUT, _LARGE_CLUSTERS = 8, 9, 14

# A product of one or more constants and variables. None is the stream.
Input = tuple[Term, ...] | None


@dataclass(frozen=True)
class HostFunction:
    module: Module
    name: str
    inputs: list[Input]  # one for each scalar in its parameters, structs flattened


def lift(
    host: HostFunction, signature: Signature, derived: Collection[str] = ()
) -> tuple[Program, list[str]]:
    """The plan's program, and the kernels that it launches.

    `derived` names the scalars that the spec computes from sizes alone.
    """
    graph, variables = Graph(), variable_nodes(signature)
    function = host.module.function(host.name)

    def assemble(kind: Type, inputs: Iterator[Input]) -> Value:
        if not kind.is_scalar:
            return tuple(assemble(member, inputs) for member in kind.members)
        if (factors := next(inputs)) is None:
            return STREAM
        product: Node = graph.constant(1)
        for factor in factors:
            node = variables[factor] if isinstance(factor, str) else graph.constant(factor)
            product = graph.apply("mul", "i64", product, node)
        return graph.narrow(product, 64, kind.bits)

    inputs = iter(host.inputs)
    arguments = [assemble(parameter.type, inputs) for parameter in function.parameters]
    kernels: list[str] = []
    entry = Lifter(host.module, function, graph).lift(arguments)
    refuse_overflows(graph, simplify(entry), describe_variables(signature, variables, derived))
    program = emit_program(entry, len(variables), kernels)
    if not kernels:
        reasons = "; ".join(
            dict.fromkeys(_worded(m, program, len(variables)) for m in program.messages)
        )
        raise VariantError(f"the host function launches no kernel{reasons and ': '}{reasons}.")
    return program, kernels


def constant_in(program: Program, register: int, variables: int) -> int | None:
    index = register - variables
    return program.constants[index] if 0 <= index < len(program.constants) else None


def _worded(message: Message, program: Program, variables: int) -> str:
    text = message.text.rstrip(".")
    for register in message.values:
        text = text.replace("{}", str(constant_in(program, register, variables) or "?"), 1)
    return text


def carveouts(module: Module) -> dict[str, int]:
    """The carveouts that the compiler's load function sets. The runtime sets its other two."""
    found, kernel = {}, ""
    for line in module.body("cuda_load"):
        if match := re.search(rf"@_cudaLibraryGetKernel\(ptr @({NAME})", line):
            kernel = match[1].strip('"').removeprefix(HANDLE_PREFIX)
        elif match := re.search(r"@_cudaFuncSetAttribute\(ptr \S+, i32 (\d+), i32 (\S+)\)", line):
            if int(match[1]) == _CARVEOUT and match[2].lstrip("-").isdigit():
                found[kernel] = int(match[2])
            elif int(match[1]) not in (_MAX_DYNAMIC_SHARED, _LARGE_CLUSTERS):
                raise Unliftable(f"sets the function attribute {match[1]} when it is loaded")
    return found
