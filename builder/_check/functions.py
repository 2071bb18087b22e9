"""Describes each kernel that a plan launches, and checks its launches against the cubin."""

import re

from runtime._device import shared_bytes_per_block
from runtime._plan import ATTRIBUTES, CLUSTER, PDL, Function, Program, Site
from runtime._targets import Target

from .._errors import VariantError
from .._lift.host import constant_in
from .._spec.jobs import Job
from .cubin import read_kernels
from .ptx import Ptx

_FIRST_WITH_PDL = 90


def _waived(kernel: str, waiver: bool | tuple[str, ...]) -> bool:
    """The DSL's symbol is `kernel_cutlass_`, the function's name, and its arguments' types."""
    if isinstance(waiver, bool):
        return waiver
    return any(
        re.match(rf"kernel_cutlass_{re.escape(name)}_(?![a-z]+_)", kernel) for name in waiver
    )


def _check_attributes(kernel: str, sites: list[Site], ptx: Ptx, job: Job) -> None:
    used = {attribute[0] for site in sites for attribute in site.attributes}
    shown = f"the kernel {kernel:.80}"
    for key in used & {PDL, CLUSTER}:
        if job.target.sm < _FIRST_WITH_PDL:
            raise VariantError(
                f"{shown} is launched with {ATTRIBUTES[key][0].replace('pdl', 'PDL')}, which needs "
                f"sm_90 or later; the target is {job.target}. Make the launch depend on `sm >= 90`."
            )
    if PDL in used and not ptx.waits(kernel) and not _waived(kernel, job.recipe.pdl_without_wait):
        raise VariantError(
            f"{shown} is launched with PDL but has no griddepcontrol.wait, so it could read data "
            "that the kernel before it has not written yet. Call "
            "cute.arch.griddepcontrol_wait() before its first read, or launch without use_pdl. "
            "If this is meant, say `pdl_without_wait: true` in the spec."
        )


def _check_shared_memory(function: Function, target: Target) -> None:
    needed = function.static_shared_bytes + (function.dynamic_shared_bytes or 0)
    if needed > (limit := shared_bytes_per_block((target.major, target.minor))):
        raise VariantError(
            f"the kernel {function.name:.80} needs {needed} bytes of shared memory, and {target} "
            f"has {limit}. Use smaller tiles, or leave this variant out with `where`."
        )


def describe_functions(
    job: Job,
    program: Program,
    kernels: list[str],
    cubin: bytes,
    ptx: Ptx,
    carveouts: dict[str, int],
) -> tuple[Function, ...]:
    in_cubin, variables = read_kernels(cubin, job.target), len(job.recipe.signature.variables)
    functions = []
    for index, kernel in enumerate(kernels):
        if kernel not in in_cubin:
            raise VariantError(f"the host function launches {kernel:.80}, which the cubin lacks.")
        info, sites = in_cubin[kernel], [site for site in program.sites if site.function == index]
        for site in sites:
            if (sizes := tuple(len(param.template) for param in site.params)) != info.param_sizes:
                raise VariantError(
                    f"the plan passes parameters of {list(sizes)} bytes to {kernel:.80}, but the "
                    f"cubin takes {list(info.param_sizes)}."
                )
        _check_attributes(kernel, sites, ptx, job)
        shared = [constant_in(program, site.shared_bytes, variables) for site in sites]
        function = Function(
            name=kernel,
            block=(*ptx.directive(kernel, "reqntid"), 1, 1, 1)[:3],
            dynamic_shared_bytes=None if None in shared else max(filter(None, shared), default=0),
            min_blocks=max(ptx.directive(kernel, "minnctapersm"), default=0),
            carveout=carveouts.get(kernel),
            **info._asdict(),
        )
        _check_shared_memory(function, job.target)
        functions.append(function)
    return tuple(functions)
