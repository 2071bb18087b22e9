"""Describes each kernel that a plan launches, and checks its launches against the cubin."""

from runtime._formats.device import shared_bytes_per_block
from runtime._formats.plan import CLUSTER, PDL, Function, Program, Site
from runtime._formats.targets import Target

from .._errors import VariantError
from .._lift.host import constant_in
from .._spec.jobs import Job
from .cubin import read_kernels
from .ptx import Ptx

_FIRST_WITH_CLUSTERS = 90  # and with PDL


def _check_attributes(kernel: str, sites: list[Site], target: Target) -> None:
    used = {attribute[0] for site in sites for attribute in site.attributes}
    for key, feature in ((PDL, "PDL"), (CLUSTER, "a cluster")):
        if key in used and target.sm < _FIRST_WITH_CLUSTERS:
            raise VariantError(
                f"the kernel {kernel:.80} is launched with {feature}, which needs sm_90 or later; "
                f"the target is {target}. Make the launch depend on `sm >= 90`."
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
        _check_attributes(kernel, sites, job.target)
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
