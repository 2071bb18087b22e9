"""Refuses a kernel that may start early, by PDL, and never waits for the one before it."""

from collections.abc import Mapping, Sequence

from runtime._formats.plan import PDL, Program

from .._errors import VariantError
from .._spec.jobs import Job
from .ptx import Ptx


def _spellings(qualified: str) -> list[str]:
    """A method `Stage.kernel` also answers to `kernel`."""
    name = qualified.rpartition("<locals>.")[2]
    return [name, name.rpartition(".")[2]]


def check_pdl(
    job: Job, program: Program, kernels: Sequence[str], ptx: Ptx, python_names: Mapping[str, str]
) -> None:
    waiver = job.recipe.pdl_without_wait
    if waiver is True:
        return
    early = {site.function for site in program.sites if any(a[0] == PDL for a in site.attributes)}
    for kernel in (kernels[index] for index in sorted(early)):
        names = _spellings(python_names.get(kernel, kernel))
        if not ptx.waits(kernel) and not set(names) & set(waiver or ()):
            raise VariantError(
                f"the kernel {names[0]:.80} is launched with PDL but has no griddepcontrol.wait, "
                "so it could read data that the kernel before it has not written yet. Call "
                "cute.arch.griddepcontrol_wait() before its first read, or launch without "
                f"use_pdl. If this is meant, say `pdl_without_wait: [{{text: {names[0]:.80}}}]` "
                "in the spec, or `pdl_without_wait: true` for all of its kernels."
            )
