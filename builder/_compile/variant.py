"""Builds one variant: compile, lift, check."""

import inspect
import shlex
import tempfile
from dataclasses import dataclass
from typing import Any

from cutlass import cute
from cutlass._mlir.dialects import llvm

from runtime import _schema as schema
from runtime._cubin import check_cubin
from runtime._plan import Plan, read_plan

from .._check.compare import check_plan
from .._check.functions import describe_functions
from .._check.ptx import Ptx
from .._errors import VariantError
from .._lift.guard import compile_guard
from .._lift.host import HostFunction, carveouts, lift
from .._lift.llvm_text import Module
from .._spec.jobs import Job
from .arguments import StandIns
from .objects import find_object, realise


@dataclass(frozen=True)
class Compiled:
    host: HostFunction
    cubin: bytes
    ptx: str


def _entry(job: Job) -> Any:
    recipe = job.recipe
    entry = find_object(recipe.entry, job.folder)
    if recipe.init is not None:
        arguments = realise(recipe.init, job.folder)
        try:
            inspect.signature(entry).bind(**arguments)
        except TypeError as error:
            takes = f"{recipe.entry}{inspect.signature(entry)}"
            raise VariantError(f"`init` does not fit {takes}: {error}.") from None
        entry = entry(**arguments)
    if inspect.isclass(entry):
        raise VariantError(
            f"{recipe.entry} is a class. Give its constructor's arguments under `init`; "
            "`init: {}` passes none."
        )
    if not callable(entry):
        raise VariantError(f"expected {recipe.entry} to give a @cute.jit function, got {entry!r}.")
    return entry


def compile_variant(job: Job) -> Compiled:
    recipe, entry = job.recipe, _entry(job)
    stand_ins = [StandIns(recipe.signature, job.folder, number) for number in (0, 1)]
    traced, shadow = (each.bind(entry, str(recipe.entry), recipe.bindings) for each in stand_ins)
    with tempfile.TemporaryDirectory() as folder:
        own = ["--gpu-arch", str(job.target), "--keep-cubin", "--keep-ptx", "--dump-dir", folder]
        options = shlex.join([*own, *job.options])
        result = cute.compile(entry, *traced.args, **traced.kwargs, options=options)
        cubin, ptx = result.__cubin__, result.__ptx__
    if not cubin or not ptx:
        raise VariantError(f"{recipe.entry} launches no kernel.")
    module = Module(llvm.translate_module_to_llvmir(result.ir_module.operation))
    parameters = [operand.type for operand in module.function(result.function_name).parameters]
    inputs = stand_ins[0].inputs(traced, parameters)
    if inputs != stand_ins[1].inputs(shadow, parameters):
        raise VariantError(
            "a struct computes with a run-time scalar when it is constructed, which would fix the "
            "result at build time. Compute it with `value:`, or in the @cute.jit function."
        )
    return Compiled(HostFunction(module, result.function_name, inputs), cubin, ptx)


def make_plan(job: Job, compiled: Compiled) -> Plan:
    host, signature = compiled.host, job.recipe.signature
    program, kernels = lift(host, signature)
    functions = describe_functions(
        job, program, kernels, compiled.cubin, Ptx(compiled.ptx), carveouts(host.module)
    )
    coverage = check_plan(host, signature, program, functions)
    plan = Plan(signature, compile_guard(job.recipe), program, functions, coverage)
    try:
        check_cubin(compiled.cubin, job.target)
        read_plan(schema.to_data(plan))
    except schema.Malformed as error:
        raise VariantError(f"the result does not fit the bundle format: {error}.") from None
    return plan
