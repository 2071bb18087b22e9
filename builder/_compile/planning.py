"""Turns what the compiler gave into a checked plan. It needs no DSL."""

from dataclasses import dataclass

from runtime._formats import schema
from runtime._formats.cubin import check_cubin
from runtime._formats.plan import Plan, read_plan

from .._check.compare import check_plan
from .._check.functions import describe_functions
from .._check.pdl import check_pdl
from .._check.ptx import Ptx
from .._errors import VariantError
from .._lift.guard import compile_guard
from .._lift.host import HostFunction, carveouts, lift
from .._lift.workspaces import appended_workspaces, claim_workspaces
from .._spec.jobs import Computed, Job
from .._spec.values import variables_in


@dataclass(frozen=True)
class Compiled:
    host: HostFunction
    cubin: bytes
    ptx: str
    python_names: dict[str, str]  # each kernel's qualified name, by its symbol


def _derived_sizes(job: Job) -> list[str]:
    """The computed scalars that depend on dims and the device alone."""
    return [
        step.name
        for step in job.recipe.guard
        if isinstance(step, Computed)
        and (names := variables_in(step.value))
        and not any(name.endswith(".value") for name in names)
    ]


def make_plan(job: Job, compiled: Compiled) -> Plan:
    host, signature, ptx = compiled.host, job.recipe.signature, Ptx(compiled.ptx)
    program, kernels = lift(host, signature, _derived_sizes(job))
    functions = describe_functions(
        job, program, kernels, compiled.cubin, ptx, carveouts(host.module)
    )
    check_pdl(job, program, kernels, ptx, compiled.python_names)
    coverage = check_plan(host, signature, program, functions)
    program, functions = claim_workspaces(program, functions, appended_workspaces(host.module))
    plan = Plan(signature, compile_guard(job.recipe), program, functions, coverage)
    try:
        check_cubin(compiled.cubin, job.target)
        read_plan(schema.to_data(plan))
    except schema.Malformed as error:
        raise VariantError(f"the result does not fit the bundle format: {error}.") from None
    return plan
